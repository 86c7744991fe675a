{{- $kind := ternary "ClusterRole" "Role" (empty .Values.watchNamespace) }}
{{- $name := print "allrail-operator-" .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: allrail-operator
  namespace: {{ quote .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ quote $name }}
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
rules:
  - {apiGroups: [allrail.dev], resources: [collectivejobs], verbs: [get, list, watch]}
  - {apiGroups: [allrail.dev], resources: [collectivejobs/status], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  # Server-side apply needs both create and patch. The garbage collector deletes these objects.
  - {apiGroups: [""], resources: [services, secrets, persistentvolumeclaims, configmaps, serviceaccounts], verbs: [get, create, patch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, create, patch]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: [get, create, patch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  # For jobs in Kueue's queues. The last two rules have no effect in a Role.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, create, patch, delete]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads/status], verbs: [patch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [resourceflavors, workloadpriorityclasses], verbs: [get]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ quote $name }}
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: allrail-operator, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: allrail-operator-lease
  namespace: {{ quote .Release.Namespace }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [allrail-operator], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: allrail-operator-lease
  namespace: {{ quote .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: allrail-operator-lease}
subjects:
  - {kind: ServiceAccount, name: allrail-operator, namespace: {{ quote .Release.Namespace }}}
