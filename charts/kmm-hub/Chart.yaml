apiVersion: v2
name: kmm-hub
description: Builds kernel modules on an Open Cluster Management hub, and rolls them out to its clusters
type: application
version: 0.2.0
appVersion: 0.2.0
# ValidatingAdmissionPolicy is stable from 1.30.
kubeVersion: ">=1.30.0-0"
annotations:
  # The Deployment is that of the chart kmm (templates/shared is a link), with this program.
  kmm.sigs.x-k8s.io/program: kmm.hub
