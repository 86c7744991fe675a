#!/bin/bash
# cluster.sh COMMAND...: runs a command beside a Kubernetes of three nodes, which ends with it.
#
# The cluster has its own network, mounts, processes and cgroups, and reaches nothing else. It needs root.
# NODE_GRACE is the time after which a silent node counts as lost. Kubernetes' own default is 50s.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
state=$(mktemp -d -t allrail-k8s-XXXXXX)
groups=()
cluster=

finish() {
  [ -z "$cluster" ] || kill -KILL "$cluster" 2>/dev/null || true
  for group in "${groups[@]}"; do
    for _ in $(seq 100); do
      find "$group" -depth -type d -exec rmdir {} + 2>/dev/null && break
      sleep 0.2
    done
  done
  rm -rf --one-file-system "$state"
}
trap finish EXIT

[ ! -e /sys/fs/cgroup/cgroup.controllers ] || { echo "cluster.sh needs cgroup v1" >&2; exit 1; }
# Below the caller's own, so that its limits cover the pods.
for controller in cpu cpuacct cpuset memory devices freezer blkio pids systemd; do
  own=$(awk -F: -v c=$controller '$2 ~ "(^|[,=])" c "($|,)" { print $3 }' /proc/self/cgroup)
  parent=$(realpath "/sys/fs/cgroup/$controller$own")
  group=$parent/$(basename "$state")
  [ ! -d "$group" ] || continue
  mkdir "$group"
  groups+=("$group")
  if [ $controller = cpuset ]; then
    for file in cpus mems; do cat "$parent/cpuset.$file" >"$group/cpuset.$file"; done
  fi
done

(
  for group in "${groups[@]}"; do echo $BASHPID >"$group/cgroup.procs"; done
  exec env -i PATH="$PATH:/usr/sbin:/sbin" HOME="$state" STATE="$state" NODE_GRACE="${NODE_GRACE:-}" \
    unshare --net --mount --pid --cgroup --uts --ipc --fork --kill-child --mount-proc \
    "$here/control.sh" "$@"
) &
cluster=$!
wait $cluster && status=0 || status=$?
cluster=
exit $status
