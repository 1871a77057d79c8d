"""A Kubernetes client, reflector and indexed cache. Knows no KMM."""
