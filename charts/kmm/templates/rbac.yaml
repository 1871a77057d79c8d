{{- $prefix := .Values.namePrefix }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $prefix }}manager-role
  labels: {{- include "kmm.labels" . | nindent 4 }}
rules:
  - apiGroups: [kmm.sigs.x-k8s.io]
    resources: [modules]
    verbs: [get, list, watch, patch]
  - apiGroups: [kmm.sigs.x-k8s.io]
    resources: [nodemodulesconfigs, moduleimagesconfigs]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [kmm.sigs.x-k8s.io]
    resources: [preflightvalidations]
    verbs: [list, watch]
  - apiGroups: [kmm.sigs.x-k8s.io]
    resources:
      - modules/status
      - nodemodulesconfigs/status
      - moduleimagesconfigs/status
      - preflightvalidations/status
    verbs: [patch]
  # Some clusters ask for this before an owner reference may block its owner's deletion.
  - apiGroups: [kmm.sigs.x-k8s.io]
    resources:
      - modules/finalizers
      - nodemodulesconfigs/finalizers
      - moduleimagesconfigs/finalizers
      - preflightvalidations/finalizers
    verbs: [update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # By name only: the manager's own config, and what a build or a signing refers to.
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [get]
  # The Secret that hands a proxy's password to builders. RBAC cannot limit create to one name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kmm-build-proxy]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, delete]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
