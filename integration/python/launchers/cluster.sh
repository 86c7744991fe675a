#!/bin/bash
# cluster.sh SLURM COMMAND...: runs a command on `head`, beside the Slurm nodes `node1` and `node2`.
#
# SLURM is a folder with Debian's packages unpacked. The cluster has its own network, mounts and
# processes, reaches nothing else, and ends with the command. It needs root.
set -euo pipefail

if [ $$ != 1 ]; then
  state=$(mktemp -d -t allrail-slurm-XXXXXX)
  trap 'kill -KILL $(jobs -p) 2>/dev/null || true; wait; rm -rf --one-file-system "$state"' EXIT
  env -i PATH="$PATH:/usr/sbin:/sbin" HOME="$state" TMPDIR="$state" ALLRAIL_RECORDS=off \
    unshare --net --mount --pid --uts --ipc --fork --kill-child --mount-proc "$0" "$state" "$@" &
  wait $!
  exit
fi

state=$1
slurm=$2
shift 2
mkdir "$state/log"

replace() {
  cat >"$state/$(basename "$1")"
  mount --bind "$state/$(basename "$1")" "$1"
}
await() {
  until "$@" >"$state/log/await" 2>&1; do
    ((SECONDS < 120)) || { echo "Slurm did not come up: $*"; tail -n 20 "$state"/log/*; exit 1; } >&2
    sleep 0.1
  done
}
is_idle() { [ "$(sinfo --noheader --format='%D %t')" = "2 idle" ]; }

# Slurm has the paths of its programs and libraries built in.
mount -t overlay overlay -o "lowerdir=$slurm/usr:/usr" /usr
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mount -t sysfs sysfs /sys
printf '%s\n' "127.0.0.1 localhost" "192.0.2.9 head" 192.0.2.{"1 node1","2 node2"} | replace /etc/hosts
printf '%s: files\n' passwd group hosts | replace /etc/nsswitch.conf

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=head
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n.pid
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
# No cgroup is used or mounted, but slurmd would look for them unless it is told a version.
echo CgroupPlugin=cgroup/v1 >"$state/cgroup.conf"

hostname head
ip link set lo up
ip link add switch type bridge
ip address add 192.0.2.9/24 dev switch
ip link set switch up
slurmctld -D >"$state/log/head" 2>&1 &
for number in 1 2; do
  node=node$number
  mkdir "$state/$node"
  ip netns add $node
  ip link add $node up master switch type veth peer name cable netns $node
  ip -n $node address add 192.0.2.$number/24 dev cable
  for device in lo cable; do ip -n $node link set $device up; done
  ip netns exec $node unshare --uts sh -c "hostname $node && exec slurmd -D" >"$state/log/$node" 2>&1 &
done
await is_idle

# Not with exec: process 1 has to collect orphans.
"$@"
