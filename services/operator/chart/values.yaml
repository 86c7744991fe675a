# Built from the Dockerfile beside this chart. The operator and the jobs' coordinators run from it.
image: allrail:0.1.0
# Such as [{name: registry}]. A job's namespace needs Secrets of these names too, for its coordinator.
imagePullSecrets: []

# One replica is the leader, and the others stand by.
replicas: 1

# With a namespace, the operator sees only the jobs there, and has no rights anywhere else.
watchNamespace: ""

resources:
  requests: {cpu: 50m, memory: 64Mi}
nodeSelector: {}
tolerations: []
