# Starts the name of everything but the CRDs.
namePrefix: kmm-operator-hub-

# On everything but the CRDs, and in the Deployment's selector, which cannot change once installed.
labels:
  app.kubernetes.io/component: kmm-hub
  app.kubernetes.io/name: kmm-hub
  app.kubernetes.io/part-of: kmm

crds:
  enabled: true
  # Turn this off where the chart kmm is installed too, since that has the same CRD.
  moduleImagesConfig: true

controller:
  # The manager's image holds the hub too. `make image` builds it, and the signer's.
  image: localhost/kmm-manager:0.2.0
  signerImage: localhost/kmm-signer:0.2.0
  buildImage: ghcr.io/osscontainertools/kaniko:v1.28.3
  imagePullPolicy: ""
  # For the hub's image, as in a Pod.
  imagePullSecrets: []
  replicas: 1
  # debug, info, warning or error.
  logLevel: info
  # More variables, as in a Pod. Builds get HTTP_PROXY, HTTPS_PROXY and NO_PROXY from here.
  env: []
  # As in a Pod. The tolerations are added to those for control-plane nodes.
  tolerations: []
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
  # The ConfigMap that the hub reads.
  managerConfig: kmm-operator-hub-manager-config
  # Its settings. While this is empty the chart leaves that ConfigMap to you.
  config: {}

# For a namespace that denies all traffic: lets the hub reach the API server and be scraped, and
# lets the builds in this namespace reach anything.
networkPolicy:
  enabled: false
  # The Service's port, and the one behind it.
  apiServerPorts: [443, 6443]

openshift:
  # Lets the builds in this namespace use the privileged SecurityContextConstraints.
  scc: false
