"""A real Kubernetes control plane on loopback, with simulated nodes."""


class SandboxError(Exception):
    """The sandbox cannot do what was asked. The message is written for the user."""
