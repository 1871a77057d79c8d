"""The program in worker Pods. It imports no Kubernetes client."""
