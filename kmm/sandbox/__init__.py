"""A real Kubernetes control plane on loopback, with simulated nodes."""

from pathlib import Path


class SandboxError(Exception):
    """The sandbox cannot do what was asked. The message is written for the user."""


def shipped(in_package: str, in_checkout: str) -> Path:
    """Return a folder that the wheel has inside the package, and a checkout beside it."""
    package = Path(__file__).parent.parent
    return package / in_package if (package / in_package).is_dir() else package.parent / in_checkout
