"""The node's modprobe.d files, whose folders the Pod has under /host.

Only `options` and `blacklist` lines are used. The node's commands are written for the node's
programs, which the worker's container does not have.
"""

import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from kmm.worker import modprobe

_FOLDERS = ("etc", "run", "usr/local/lib", "usr/lib")
"""As in modprobe.d(5), a file hides those of its name in the later folders."""
_MOST_LINKS = 40


def options(root: Path, names: Collection[str] | None = None) -> list[str]:
    """Return the `options` lines, for all modules or for these."""
    lines = _lines(root, "options")
    return [line for line in lines if names is None or line.split()[1] in names]


def blacklist(root: Path) -> set[str]:
    return {line.split()[1] for line in _lines(root, "blacklist")}


def _lines(root: Path, command: str) -> list[str]:
    host = root / "host"
    files: dict[str, Path] = {}
    for folder in reversed(_FOLDERS):
        files |= {file.name: file for file in (host / folder / "modprobe.d").glob("*.conf")}
    with tempfile.TemporaryDirectory() as merged:
        for name, file in files.items():
            Path(merged, name).symlink_to(_follow(file, host))
        return modprobe.config_lines(Path(merged), command)


def _follow(file: Path, host: Path) -> Path:
    """Follow links as the node would. Debian's alternatives, for one, are absolute."""
    for _ in range(_MOST_LINKS):
        if not file.is_symlink():
            break
        target = os.readlink(file)
        file = host / target.lstrip("/") if target.startswith("/") else file.parent / target
    return file
