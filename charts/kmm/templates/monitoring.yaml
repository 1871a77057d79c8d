{{- $job := printf "%scontroller-metrics-service" .Values.namePrefix }}
{{- if .Values.monitoring.serviceMonitor }}
{{- $metrics := (include "kmm.config" . | fromYaml).metrics | default dict }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Values.namePrefix }}controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kmm.monitoringLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kmm.selector" . | nindent 6 }}
  endpoints:
    - port: https
      # A series' namespace is its Module's, not the manager's.
      honorLabels: true
      {{- if ne (toString $metrics.secureServing) "false" }}
      scheme: https
      # The manager signs its own certificate when it starts.
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
      {{- if ne (toString $metrics.enableAuthnAuthz) "false" }}
      bearerTokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
      {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Values.namePrefix }}alerts
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kmm.monitoringLabels" . | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "$JOB" $job | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Values.namePrefix }}dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kmm.monitoringLabels" . | fromYaml | mergeOverwrite (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  kmm.json: {{ .Files.Get "files/dashboard.json" | replace "$JOB" $job | quote }}
{{- end }}
