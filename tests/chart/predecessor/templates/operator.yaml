{{- $selector := "{control-plane: controller, app.kubernetes.io/component: kmm, app.kubernetes.io/name: kmm, app.kubernetes.io/part-of: kmm}" }}
{{- $webhook := printf "{service: {name: kmm-operator-webhook-service, namespace: %s}}" .Release.Namespace }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: preflightvalidations.kmm.sigs.x-k8s.io}
spec:
  group: kmm.sigs.x-k8s.io
  scope: Cluster
  names: {kind: PreflightValidation, plural: preflightvalidations}
  conversion:
    strategy: Webhook
    webhook: {conversionReviewVersions: [v1], clientConfig: {{ $webhook }}}
  versions:
    {{- range list "v1beta1" "v1beta2" }}
    - name: {{ . }}
      served: true
      storage: {{ eq . "v1beta2" }}
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
    {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kmm-operator-controller}
spec:
  selector: {matchLabels: {{ $selector }}}
  template:
    metadata: {labels: {{ $selector }}}
    spec:
      containers: [{name: manager, image: example.com/predecessor:1}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: kmm-operator-manager-rolebinding}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kmm-operator-manager-role}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: kmm-operator-validating-webhook-configuration}
webhooks:
  - name: modules.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {{ $webhook }}
    rules:
      - {apiGroups: [kmm.sigs.x-k8s.io], apiVersions: ["*"], resources: [modules], operations: [UPDATE]}
