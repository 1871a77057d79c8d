# A kernel module, the DRA driver that serves its devices, and the class that Pods claim them by.
# `kmm demo` applies this file.
apiVersion: kmm.sigs.x-k8s.io/v1beta1
kind: Module
metadata:
  name: gpu
  namespace: default
spec:
  selector:
    example.com/gpu: "true"
  moduleLoader:
    container:
      modprobe:
        moduleName: example_gpu
      kernelMappings:
        - regexp: '-generic$'
          containerImage: registry.example.com/gpu-kmod:${KERNEL_FULL_VERSION}-v1
  dra:
    driverName: gpu.example.com
    container:
      image: registry.example.com/gpu-dra-driver:v1
    deviceClasses:
      - name: gpu.example.com
        selectors:
          - cel:
              expression: device.driver == "gpu.example.com"
  # An edit of the image is rolled out node by node, and taken back if a node does not recover.
  upgradePolicy:
    strategy: Rolling
    maxUnavailable: 1
