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

{{/* The port of a bind address, given along with its default. Empty when that is turned off. */}}
{{- define "kmm.port" -}}
{{- $address := toString (index . 0) }}
{{- if has $address (list "" "<nil>") }}{{ index . 1 }}
{{- else if ne $address "0" }}{{ splitList ":" $address | last }}
{{- end }}
{{- end }}

{{- define "kmm.probePort" -}}
{{ include "kmm.port" (list (include "kmm.config" . | fromYaml).healthProbeBindAddress 8081) }}
{{- end }}

{{- define "kmm.metricsPort" -}}
{{ include "kmm.port" (list ((include "kmm.config" . | fromYaml).metrics).bindAddress 8443) }}
{{- end }}

{{- define "kmm.monitoringLabels" -}}
{{ toYaml (merge (dict) (.Values.monitoring.labels | default dict) (include "kmm.labels" . | fromYaml)) }}
{{- end }}

{{/* The keys that the values name, and those of the Modules that are in the cluster now. */}}
{{- define "kmm.startupTaints" -}}
{{- $keys := .Values.controller.startupTaints | default list }}
{{- if .Capabilities.APIVersions.Has "kmm.sigs.x-k8s.io/v1beta1/Module" }}
{{- range (lookup "kmm.sigs.x-k8s.io/v1beta1" "Module" "" "").items }}
{{- $keys = append $keys (dig "spec" "startupTaint" "" .) }}
{{- end }}
{{- end }}
{{- without $keys "" "node.kubernetes.io/unschedulable" | uniq | sortAlpha | toYaml }}
{{- end }}
