"""Where on a node the worker may put firmware. The Pod mounts these, and the worker chooses."""

import posixpath

SPARE_FOLDER = "/var/lib/firmware"
"""For when the kernel's own folder is read-only, or has a file that would win over the image's."""


def is_kernels_own(folder: str) -> bool:
    """Whether the kernel looks there without being told to."""
    return posixpath.normpath(folder) in ("/lib/firmware", "/usr/lib/firmware")


def firmware_folders(configured: str) -> tuple[str, ...]:
    return (configured, SPARE_FOLDER) if is_kernels_own(configured) else (configured,)
