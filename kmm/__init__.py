"""Kernel Module Management: out-of-tree kernel modules and their plugins on Kubernetes."""
