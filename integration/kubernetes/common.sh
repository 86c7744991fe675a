# What the control plane and the nodes share. STATE is the cluster's folder.
here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
control_ip=10.243.0.1
nodes=(1 2 3)

await() {
  until "$@" >log/await.log 2>&1; do
    ((SECONDS < 180)) || { echo "the cluster did not come up: $*"; tail -n 20 log/*; exit 1; } >&2
    sleep 0.3
  done
}

start() { "$@" >>"log/$1.log" 2>&1 & }

# Shows this namespace only its own devices and cgroups, and an empty /run.
mount_system_folders() {
  local hierarchy hierarchies
  hierarchies=$(cut -d: -f2 /proc/self/cgroup | grep -Ew 'cpu|cpuacct|cpuset|memory|devices|freezer|blkio|pids|systemd')
  mount -t tmpfs tmpfs /run
  mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for hierarchy in $hierarchies; do
    mkdir "/sys/fs/cgroup/${hierarchy#name=}"
    mount -t cgroup -o "${hierarchy/#name=/none,name=}" cgroup "/sys/fs/cgroup/${hierarchy#name=}"
  done
}
