"""Typed resources. Frozen, and only the fields that the operator reads."""
