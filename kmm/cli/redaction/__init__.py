"""Decides what may leave the cluster in a support bundle: only what is known to be safe. Pure."""
