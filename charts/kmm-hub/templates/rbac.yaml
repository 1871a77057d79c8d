{{- $prefix := .Values.namePrefix }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $prefix }}manager-role
  labels: {{- include "kmm.labels" . | nindent 4 }}
rules:
  - apiGroups: [hub.kmm.sigs.x-k8s.io]
    resources: [managedclustermodules]
    verbs: [list, watch, patch]
  - apiGroups: [hub.kmm.sigs.x-k8s.io]
    resources: [managedclustermodules/status]
    verbs: [patch]
  # Some clusters ask for this before an owner reference may block its owner's deletion.
  - apiGroups: [hub.kmm.sigs.x-k8s.io]
    resources: [managedclustermodules/finalizers]
    verbs: [update]
  - apiGroups: [cluster.open-cluster-management.io]
    resources: [managedclusters]
    verbs: [list, watch]
  - apiGroups: [work.open-cluster-management.io]
    resources: [manifestworks]
    verbs: [list, watch, create, patch, delete]
  # To notice that the node of a build has gone down.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # The Events of a cluster-scoped object go into the namespace default.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
# Images are made, and earlier specs are kept, in the hub's own namespace only.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $prefix }}images-role
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kmm.labels" . | nindent 4 }}
rules:
  - apiGroups: [kmm.sigs.x-k8s.io]
    resources: [moduleimagesconfigs]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [kmm.sigs.x-k8s.io]
    resources: [moduleimagesconfigs/status]
    verbs: [patch]
  - apiGroups: [kmm.sigs.x-k8s.io]
    resources: [moduleimagesconfigs/finalizers]
    verbs: [update]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  # By name only: the hub's own config, and what a build or a signing refers to.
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $prefix }}images-rolebinding
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kmm.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $prefix }}images-role}
subjects:
  - {kind: ServiceAccount, name: {{ $prefix }}controller, namespace: {{ .Release.Namespace | quote }}}
