{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Values.namePrefix }}controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kmm.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kmm.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- with compact (list (include "kmm.metricsPort" .) (include "kmm.probePort" .)) }}
  ingress:
    - ports:
        {{- range . }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
  {{- end }}
  egress:
    # The API server is no Pod, so it can be told only by its port. Some clusters give it a name.
    - ports:
        {{- range .Values.networkPolicy.apiServerPorts | default (list 443 6443) }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Values.namePrefix }}builds
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kmm.labels" . | nindent 4 }}
spec:
  podSelector:
    matchExpressions:
      - {key: kmm.node.kubernetes.io/resource-type, operator: Exists}
  policyTypes: [Egress]
  # A Dockerfile may fetch from anywhere.
  egress: [{}]
{{- end }}
