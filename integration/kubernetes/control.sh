#!/bin/bash
# control.sh COMMAND...: process 1 of the cluster that cluster.sh makes. All else ends when it does.
# It runs the control plane, and has the switch to which the nodes are cabled.
set -euo pipefail
. "$(dirname "$(readlink -f "$0")")/common.sh"
pushd "$STATE" >/dev/null
mkdir log

hostname control
mount_system_folders
ip link set lo up
ip link add lan address 02:00:00:00:00:01 up type bridge
ip address add $control_ip/24 dev lan
for number in "${nodes[@]}"; do ip route add "10.244.$number.0/24" via "10.243.0.1$number"; done

# One certificate is the API server's and the administrator's. Pods have their service accounts.
new_key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2)
openssl req -x509 "${new_key[@]}" -keyout ca.key -out ca.crt -subj /CN=ca 2>/dev/null
openssl req -x509 "${new_key[@]}" -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
  -subj /O=system:masters/CN=admin -addext basicConstraints=CA:FALSE \
  -addext "subjectAltName=IP:$control_ip,IP:10.96.0.1,DNS:kubernetes.default.svc" 2>/dev/null
openssl genrsa -out accounts.key 2048 2>/dev/null
cp "$here"/config/* .
chmod 600 kubeconfig
export KUBECONFIG=$STATE/kubeconfig
config=--kubeconfig=$KUBECONFIG

start etcd --data-dir /run/etcd --listen-peer-urls http://127.0.0.1:2380 \
  --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=$control_ip --advertise-address=$control_ip \
  --service-cluster-ip-range=10.96.0.0/24 --authorization-mode=RBAC --cert-dir=certs \
  --tls-cert-file=tls.crt --tls-private-key-file=tls.key --client-ca-file=ca.crt \
  --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
  --service-account-issuer=https://kubernetes.default.svc --kubelet-preferred-address-types=InternalIP \
  --kubelet-client-certificate=tls.crt --kubelet-client-key=tls.key \
  --feature-gates=SizeBasedListCostEstimate=false
mkdir -p pause/bin
cp /usr/bin/busybox pause/bin
"$here/image.sh" pause localhost/pause:1 '["busybox", "sh", "-c", "trap exit TERM; busybox sleep 1d & wait"]' >pause.tar
await kubectl get --raw /readyz
start kube-controller-manager "$config" --leader-elect=false --secure-port=0 --root-ca-file=ca.crt \
  --service-account-private-key-file=accounts.key --flex-volume-plugin-dir=/run/flex \
  --node-monitor-grace-period="${NODE_GRACE:-20s}" --horizontal-pod-autoscaler-sync-period=2s
start kube-scheduler "$config" --leader-elect=false --secure-port=0
start coredns -conf Corefile
for number in "${nodes[@]}"; do "$here/node.sh" "$number"; done
for number in "${nodes[@]}"; do await kubectl wait --for=condition=Ready "node/node-$number" --timeout=2s; done
await kubectl get serviceaccount default

popd >/dev/null
"$@"
