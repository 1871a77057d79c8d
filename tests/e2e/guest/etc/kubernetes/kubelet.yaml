apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
clusterDNS: [10.96.0.10]
resolvConf: ""
enableServer: false
nodeStatusReportFrequency: 30s
makeIPTablesUtilChains: false
# Everything is slow under emulation, measuring disk use most of all.
localStorageCapacityIsolation: false
runtimeRequestTimeout: 10m
