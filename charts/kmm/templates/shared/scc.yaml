{{- if (.Values.openshift).scc }}
{{- $name := printf "%sprivileged-scc" .Values.namePrefix }}
{{- $isHub := not (empty (index .Chart.Annotations "kmm.sigs.x-k8s.io/program")) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "kmm.labels" . | nindent 4 }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
# OpenShift admits a Pod by the constraints of its creator, and by those of its ServiceAccount.
# The hub makes Pods only in its own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ ternary "RoleBinding" "ClusterRoleBinding" $isHub }}
metadata:
  name: {{ $name }}
  {{- if $isHub }}
  namespace: {{ .Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "kmm.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Values.namePrefix }}controller, namespace: {{ .Release.Namespace | quote }}}
  {{- range .Values.openshift.serviceAccounts }}
  - {kind: ServiceAccount, name: {{ base . | quote }}, namespace: {{ dir . | quote }}}
  {{- end }}
{{- end }}
