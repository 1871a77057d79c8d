"""Puts an image's firmware on the node, and gives the node its own files back afterwards.

The bookkeeping is in `.kmm` inside the node's firmware folder, so that it lasts as long as the
files do, across reboots:

    .kmm/claims/BOOT_MODULE/   a Module's files; those that are in place are hard links to these
    .kmm/original/             what the node had under the same names

A link or a rename either happens or does not, so a worker that is killed loses no file.
"""

import filecmp
import os
import shutil
from contextlib import suppress
from pathlib import Path

from kmm.worker.errors import WorkerError


class FirmwareFolder:
    """The node's firmware folder, as one Module uses it. The caller locks out other workers."""

    def __init__(self, path: Path, module: str, boot_id: str) -> None:
        self.path = path
        self._boot_id = boot_id
        self._ledger = path / ".kmm"
        self._original = self._ledger / "original"
        self._claim = self._ledger / "claims" / f"{boot_id}_{module}"

    @property
    def is_claimed(self) -> bool:
        return self._claim.exists()

    def check(self, source: Path) -> None:
        for name in _names(source):
            place = self.path / name
            if os.path.lexists(self._claim / name):
                continue  # The Module's unload takes that away.
            if _is_folder(source / name):
                if os.path.lexists(place) and not place.is_dir():
                    raise WorkerError(f"the firmware folder {place} is a file on the node")
            elif _is_folder(place):
                raise WorkerError(f"the firmware file {place} is a folder on the node")

    def install(self, source: Path) -> list[str]:
        """Put the files of `source` in place. Return the clashes with other Modules' files."""
        self.release()
        shutil.copytree(source, self._claim, symlinks=True, copy_function=shutil.copy)
        self._original.mkdir(exist_ok=True)
        clashes = []
        for name in _names(self._claim):
            ours, place = self._claim / name, self.path / name
            others = [claim for claim in self._claims_of(name) if claim != self._claim]
            if _is_folder(ours):
                if place.is_dir() and not others:
                    (self._original / name).mkdir(parents=True, exist_ok=True)
                place.mkdir(exist_ok=True)
                continue
            if owner := next((c for c in others if _is_same_file(c / name, place)), None):
                if ours.is_file() and place.is_file() and not filecmp.cmp(ours, place, False):
                    module = owner.name.partition("_")[2]
                    clashes.append(f"the firmware file {name} replaces that of the Module {module}")
            elif os.path.lexists(place):
                (self._original / name).parent.mkdir(parents=True, exist_ok=True)
                self._link(place, self._original / name)
            self._link(ours, place)
        return clashes

    def release(self) -> None:
        """Take away this Module's files, and those that a reboot has left without a module."""
        for claim in self._claims():
            if claim == self._claim or not claim.name.startswith(f"{self._boot_id}_"):
                self._release(claim)
        if not self._claims():
            shutil.rmtree(self._ledger, ignore_errors=True)

    def take_over_from(self, module: str) -> None:
        with suppress(FileNotFoundError):
            self._claim.with_name(f"{self._boot_id}_{module}").rename(self._claim)

    def adopt(self, source: Path) -> None:
        """Claim the files of `source` that a worker without this bookkeeping has copied."""
        self._claim.mkdir(parents=True, exist_ok=True)
        for name in _names(source):
            ours, place = source / name, self.path / name
            if _is_folder(ours):
                (self._claim / name).mkdir(exist_ok=True)
            elif _has_same_content(ours, place) and not self._claims_of(name):
                self._link(place, self._claim / name)

    def _release(self, claim: Path) -> None:
        for name in reversed(_names(claim)):
            place, original = self.path / name, self._original / name
            others = [other for other in self._claims_of(name) if other != claim]
            if _is_folder(claim / name):
                if not others and not original.is_dir():
                    _remove_if_empty(place)
            elif not _is_same_file(claim / name, place):
                # Another Module or the node's package manager has replaced it since.
                if not others:
                    original.unlink(missing_ok=True)
            elif others:
                self._link(others[0] / name, place)
            elif os.path.lexists(original):
                original.replace(place)
            else:
                place.unlink()
        shutil.rmtree(claim)

    def _claims(self) -> list[Path]:
        return sorted(self._claim.parent.glob("*"))

    def _claims_of(self, name: Path) -> list[Path]:
        return [claim for claim in self._claims() if os.path.lexists(claim / name)]

    def _link(self, file: Path, name: Path) -> None:
        """Give the file another name, replacing a symbolic link rather than writing through it."""
        partial = self._ledger / "partial"
        partial.unlink(missing_ok=True)
        os.link(file, partial, follow_symlinks=False)
        partial.replace(name)


def _names(folder: Path) -> list[Path]:
    """Return the relative paths under a folder, parents first."""
    return [path.relative_to(folder) for path in sorted(folder.rglob("*"))]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_same_file(one: Path, other: Path) -> bool:
    return os.path.lexists(other) and os.path.samestat(one.lstat(), other.lstat())


def _has_same_content(one: Path, other: Path) -> bool:
    if one.is_symlink() and other.is_symlink():
        return one.readlink() == other.readlink()
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
