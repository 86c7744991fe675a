#!/bin/bash
# node.sh NUMBER: boots a node in namespaces of its own, or boots it again after it was killed.
# Its process 1 is in $STATE/node-NUMBER/pid, and its cable is the device node-NUMBER.
set -euo pipefail
. "$(dirname "$(readlink -f "$0")")/common.sh"
number=$1
name=node-$number
mkdir -p "$STATE/$name"/{log,cni}
cd "$STATE/$name"

if [ $$ != 1 ]; then
  (
    for parent in /sys/fs/cgroup/*; do
      mkdir -p "$parent/$name"
      [ ! -e "$parent/cpuset.cpus" ] || for file in cpus mems; do
        cat "$parent/cpuset.$file" >"$parent/$name/cpuset.$file"
      done
      echo $BASHPID >"$parent/$name/cgroup.procs"
    done
    exec unshare --net --mount --pid --cgroup --uts --ipc --fork --mount-proc "$here/node.sh" "$number"
  ) >>log/boot.log 2>&1 </dev/null &
  await grep -x unshare /proc/$!/comm
  await pgrep --parent $!
  pgrep --parent $! >pid
  ip link delete "$name" 2>/dev/null || true
  ip link add "$name" master lan up type veth peer eth0 address "02:00:00:00:01:0$number" netns "$(<pid)"
  await "$here/on.sh" "$number" ctr version
  exit
fi

hostname "$name"
for folder in /var/lib /var/log; do
  mkdir -p "root$folder"
  mount --bind "root$folder" $folder
done
mount_system_folders
# The kubelet would set these for the whole machine, so it gets files that already have its values.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp -p /run)
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

ip link set lo up
await ip link set eth0 up
ip address add "10.243.0.1$number/24" dev eth0
ip route add default via $control_ip
for other in "${nodes[@]}"; do
  [ "$other" = "$number" ] || ip route add "10.244.$other.0/24" via "10.243.0.1$other"
done
ip link add cni0 address "02:00:00:00:02:0$number" type bridge
sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1

sed "s|@NUMBER@|$number|" ../bridge.conflist >cni/bridge.conflist
sed "s|@FOLDER@|$PWD|" ../containerd.toml >containerd.toml
start containerd --config containerd.toml
await ctr version
ctr -n k8s.io images import ../pause.tar
start kubelet --kubeconfig="$KUBECONFIG" --config=../kubelet.yaml --node-ip="10.243.0.1$number"
start kube-proxy --kubeconfig="$KUBECONFIG" --proxy-mode=iptables --cluster-cidr=10.244.0.0/16 \
  --conntrack-max-per-core=0
wait
