"""Simulated nodes: they run Pods on paper, and keep a model of each kernel."""
