# A kernel module that is built and signed in the cluster for each kernel that lacks an image.
# It needs the Secrets signing-key (key `key`) and signing-cert (key `cert`).
apiVersion: v1
kind: ConfigMap
metadata:
  name: nic-dockerfile
  namespace: default
data:
  dockerfile: |
    FROM registry.example.com/nic-source:v1 AS build
    ARG KERNEL_FULL_VERSION
    RUN apt-get update && apt-get install -y kmod linux-headers-${KERNEL_FULL_VERSION}
    RUN make -C /lib/modules/${KERNEL_FULL_VERSION}/build M=/src modules
    RUN install -D -t /opt/lib/modules/${KERNEL_FULL_VERSION} /src/example_nic.ko
    RUN depmod -b /opt ${KERNEL_FULL_VERSION}

    FROM busybox:1.37
    COPY --from=build /opt /opt
---
apiVersion: kmm.sigs.x-k8s.io/v1beta1
kind: Module
metadata:
  name: nic
  namespace: default
spec:
  selector:
    kubernetes.io/arch: amd64
  moduleLoader:
    container:
      modprobe:
        moduleName: example_nic
      kernelMappings:
        - regexp: '^.+$'
          containerImage: registry.example.com/nic-kmod:${KERNEL_FULL_VERSION}
          build:
            dockerfileConfigMap:
              name: nic-dockerfile
          sign:
            keySecret:
              name: signing-key
            certSecret:
              name: signing-cert
            filesToSign:
              - /opt/lib/modules/${KERNEL_FULL_VERSION}/example_nic.ko
