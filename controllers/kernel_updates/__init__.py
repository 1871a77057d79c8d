"""Prepares each Module for the kernels that its nodes have installed and will boot."""
