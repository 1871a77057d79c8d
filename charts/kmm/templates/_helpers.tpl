{{- define "kmm.labels" -}}
{{ toYaml (merge (dict "app.kubernetes.io/managed-by" .Release.Service) (.Values.labels | default dict)) }}
{{- end }}

{{/* The same as the Go operator's: a Deployment's selector cannot change. */}}
{{- define "kmm.selector" -}}
{{ toYaml (merge (dict "control-plane" "controller") (.Values.labels | default dict)) }}
{{- end }}

{{/* The manager's settings: ours, or else those of a ConfigMap that somebody else keeps. */}}
{{- define "kmm.config" -}}
{{- if .Values.controller.config }}
{{- toYaml .Values.controller.config }}
{{- else }}
{{- $found := lookup "v1" "ConfigMap" .Release.Namespace .Values.controller.managerConfig }}
{{- /* One that Helm keeps with our settings is about to be deleted. */}}
{{- if not (dig "metadata" "annotations" "kmm.node.kubernetes.io/from-values" "" $found) }}
{{- dig "data" "controller_config.yaml" "" $found }}
{{- end }}
{{- end }}
{{- end }}

{{/* Empty when metrics are turned off. */}}
{{- define "kmm.metricsPort" -}}
{{- $address := include "kmm.config" . | fromYaml | dig "metrics" "bindAddress" ":8443" | toString }}
{{- if ne $address "0" }}{{ splitList ":" $address | last }}{{ end }}
{{- end }}
