apiVersion: kmm.sigs.x-k8s.io/v1beta1
kind: Module
metadata:
  name: hello
  namespace: hello
spec:
  selector:
    example.com/hello: "true"
  upgradePolicy:
    strategy: Rolling
  moduleLoader:
    container:
      containerImage: registry.example.com/hello-module:1.0-${KERNEL_FULL_VERSION}
      kernelMappings:
        - regexp: ^.+$
      # Stands for the distribution's own driver, which would hold the hardware.
      inTreeModulesToRemove: [dummy]
      modprobe:
        moduleName: hello
        modulesLoadingOrder: [hello, hello_core]
        parameters: [audience=world]
        firmwarePath: /firmware
  dra:
    driverName: hello.example.com
    serviceAccountName: hello-driver
    container:
      image: registry.example.com/hello-driver:1
    deviceClasses:
      - name: hello.example.com
        selectors:
          - cel:
              expression: device.driver == "hello.example.com"
