apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: hello
  namespace: default
spec:
  spec:
    devices:
      requests:
        - name: device
          exactly:
            deviceClassName: hello.example.com
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reader
  namespace: default
spec:
  selector:
    matchLabels: {app: reader}
  template:
    metadata:
      labels: {app: reader}
    spec:
      resourceClaims:
        - name: hello
          resourceClaimTemplateName: hello
      containers:
        - name: reader
          image: docker.io/library/debian:13-slim
          # Keeps the device open, as a real workload does: the kernel then refuses an unload.
          command: [sh, -ec, "trap 'exit 0' TERM; exec 3</dev/hello; cat <&3; sleep infinity & wait"]
          resources:
            claims:
              - name: hello
