# Starts the name of everything but the CRDs.
namePrefix: kmm-operator-

# On everything but the CRDs, and in the Deployment's selector, which cannot change once installed.
labels:
  app.kubernetes.io/component: kmm
  app.kubernetes.io/name: kmm
  app.kubernetes.io/part-of: kmm

crds:
  enabled: true

controller:
  # `make image` builds these three. Push them to a registry that your nodes can reach.
  image: localhost/kmm-manager:0.2.0
  workerImage: localhost/kmm-worker:0.2.0
  signerImage: localhost/kmm-signer:0.2.0
  buildImage: ghcr.io/osscontainertools/kaniko:v1.28.3
  imagePullPolicy: ""
  # For the manager's image, as in a Pod.
  imagePullSecrets: []
  replicas: 1
  # debug, info, warning or error.
  logLevel: info
  # More variables, as in a Pod. Builds get HTTP_PROXY, HTTPS_PROXY and NO_PROXY from here.
  env: []
  # As in a Pod. The tolerations are added to those for control-plane nodes.
  tolerations: []
  # The startupTaint keys of Modules to come, which the manager must tolerate. Helm adds those of
  # the Modules that exist.
  startupTaints: []
  nodeSelector: {}
  priorityClassName: ""
  # A ResourceQuota without which GKE admits no Pod of a system-*-critical priority here.
  criticalPodQuota: true
  resources:
    requests:
      cpu: 50m
      memory: 128Mi
    limits:
      memory: 384Mi
  # The ConfigMap that the manager reads.
  managerConfig: kmm-operator-manager-config
  # Its settings. While this is empty the chart leaves that ConfigMap to you.
  config: {}
  # This cluster gets its Modules from a hub: report its kernels, and build and sign nothing.
  managed: false

# For a namespace that denies all traffic: lets the manager reach the API server and be scraped, and
# lets the builds in this namespace reach anything.
networkPolicy:
  enabled: false
  # The Service's port, and the one behind it.
  apiServerPorts: [443, 6443]

openshift:
  # Lets the Pods that the manager makes use the privileged SecurityContextConstraints.
  scc: false
  # A DaemonSet makes a plugin's Pods, so name their ServiceAccounts too, as NAMESPACE/NAME.
  serviceAccounts: []

monitoring:
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Added to those three, for the selectors of your Prometheus and Grafana.
  labels: {}
