"""Kernel Module Management: out-of-tree kernel modules and their plugins on Kubernetes."""

# The one source of the version. `make version` copies it into the charts.
__version__ = "0.2.0"
