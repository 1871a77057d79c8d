{{- if .Values.controller.managed }}
{{- $prefix := .Values.namePrefix }}
# The manager tells the hub of this cluster's kernels.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $prefix }}cluster-claims-role
  labels: {{- include "kmm.labels" . | nindent 4 }}
rules:
  - apiGroups: [cluster.open-cluster-management.io]
    resources: [clusterclaims]
    verbs: [list, watch, create]
  - apiGroups: [cluster.open-cluster-management.io]
    resources: [clusterclaims]
    resourceNames:
      - kernel-versions.kmm.node.kubernetes.io
      - node-architectures.kmm.node.kubernetes.io
    verbs: [patch]
  - apiGroups: [cluster.open-cluster-management.io]
    resources: [clusterclaims]
    resourceNames: [upcoming-kernels.kmm.node.kubernetes.io]
    verbs: [patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $prefix }}cluster-claims-rolebinding
  labels: {{- include "kmm.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $prefix }}cluster-claims-role}
subjects:
  - {kind: ServiceAccount, name: {{ $prefix }}controller, namespace: {{ .Release.Namespace | quote }}}
---
# The label lets the work agent of Open Cluster Management apply the hub's Modules.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $prefix }}work-agent-role
  labels:
    open-cluster-management.io/aggregate-to-work: "true"
    {{- include "kmm.labels" . | nindent 4 }}
rules:
  - apiGroups: [kmm.sigs.x-k8s.io]
    resources: [modules]
    verbs: [get, list, watch, create, update, patch, delete]
{{- end }}
