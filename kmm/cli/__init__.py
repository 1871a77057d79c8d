"""The kmm command."""
