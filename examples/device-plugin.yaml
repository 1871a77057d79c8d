# A kernel module that replaces an in-tree one and brings firmware, with a device plugin.
apiVersion: kmm.sigs.x-k8s.io/v1beta1
kind: Module
metadata:
  name: accel
  namespace: default
spec:
  selector:
    example.com/gpu: "true"
  moduleLoader:
    container:
      modprobe:
        moduleName: example_accel
        parameters: [queues=4]
        firmwarePath: /firmware
      inTreeModulesToRemove: [accel]
      containerImage: registry.example.com/accel-kmod:${KERNEL_FULL_VERSION}
      kernelMappings:
        - literal: 6.8.0-40-generic
        - regexp: '\.el9.*\.x86_64$'
          containerImage: registry.example.com/accel-kmod-el9:${KERNEL_FULL_VERSION}
  upgradePolicy:
    strategy: Rolling
    # Tells the rollout whom to evict, and which devices to count.
    resourceNames: [example.com/accel]
  devicePlugin:
    container:
      image: registry.example.com/accel-device-plugin:v1
