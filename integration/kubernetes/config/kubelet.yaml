apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
oomScoreAdj: 0
resolvConf: ""
clusterDNS: [10.243.0.1]
clusterDomain: cluster.local
nodeLeaseDurationSeconds: 12
volumePluginDir: /run/flex
# The tests read whole logs, and an image that was collected could not be pulled again.
containerLogMaxSize: 1Gi
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
