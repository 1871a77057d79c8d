"""A .ko file: unpacking it, what it says of itself, and whether the kernel holds this build."""

import mmap
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import IO

import msgspec

from kmm.worker.elf import Elf, NotElf
from kmm.worker.errors import WorkerError
from kmm.worker.kernel import Build, module_name

_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
# The head of a build ID's ELF note, in either byte order: the ID's size, the type 3, and "GNU".
_BUILD_ID_NOTE = rb"(?s)\x04\0\0\0.\0\0\0\x03\0\0\0GNU\0|\0\0\0\x04\0\0\0.\0\0\0\x03GNU\0"


Files = dict[str, Path]
"""The file of each kernel module, by the name inside it, dependencies first."""


class Description(msgspec.Struct, frozen=True):
    name: str
    """What the kernel calls it. Debian, for one, installs nvidia as nvidia-current.ko."""
    depends: tuple[str, ...] = ()
    """The modules whose symbols it was linked against."""
    in_tree: bool = False


class Match(Enum):
    SAME = auto()
    DIFFERENT = auto()
    UNKNOWN = auto()


def compare(file: Path, loaded: Build) -> Match:
    """Compare by build ID, or else by srcversion."""
    with content(file) as data:
        if loaded.note and data.find(loaded.note) >= 0:
            return Match.SAME
        if loaded.note and re.search(_BUILD_ID_NOTE, data):
            return Match.DIFFERENT
        if loaded.srcversion and data.find(b"srcversion=") >= 0:
            same = data.find(f"srcversion={loaded.srcversion}\0".encode()) >= 0
            return Match.SAME if same else Match.DIFFERENT
    return Match.UNKNOWN


def describe(file: Path) -> Description:
    """What is no module gets its file's name, and the kernel can say what is wrong with it."""
    with content(file) as data:
        try:
            fields = modinfo(Elf(data))
        except NotElf:
            return Description(module_name(file))
    return Description(
        name=module_name(fields.get("name", file)),
        depends=tuple(module_name(name) for name in fields.get("depends", "").split(",") if name),
        in_tree="intree" in fields,
    )


def modinfo(elf: Elf) -> dict[str, str]:
    """Of several fields with one name, the kernel takes the first."""
    lines = (elf.section(".modinfo") or b"").decode(errors="replace").split("\0")
    return dict(line.split("=", 1) for line in reversed(lines) if "=" in line)


def name_inside(file: Path) -> str:
    try:
        return describe(file).name
    except (WorkerError, OSError):
        return module_name(file)


def unpack_in_place(file: Path, tree: Path) -> None:
    """Decompress a file in our copy of the image. It keeps the name that modules.dep has for it.

    Debian's kmod reads no gzip. It also leaves the kernel's own format to the kernel, whose xz
    reader refuses the checksum that the xz command writes by default.
    """
    # The Pods of other managers have the tree read-only.
    if file.suffix == ".ko" or not file.is_relative_to(tree) or not os.access(tree, os.W_OK):
        return
    partial = tree / ".unpacking"
    with partial.open("wb") as unpacked:
        was_compressed = _decompress(file, unpacked)
    if was_compressed:
        for folder in reversed(file.relative_to(tree).parents):
            _make_writable(tree / folder)
        partial.replace(file)


@contextmanager
def content(file: Path) -> Iterator[mmap.mmap]:
    """Map the file rather than read it: a GPU's driver is larger than the worker's memory limit."""
    with tempfile.TemporaryFile() as unpacked, file.open("rb") as original:
        plain = unpacked if _decompress(file, unpacked) else original
        if not plain.seek(0, os.SEEK_END):
            raise WorkerError(f"{file} is empty")
        with mmap.mmap(plain.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data


def _make_writable(folder: Path) -> None:
    """Turn a link to a folder, such as the node's read-only modules, into a folder of links."""
    if folder.is_symlink():
        target = folder.resolve()
        folder.unlink()
        folder.mkdir()
        for child in target.iterdir():
            (folder / child.name).symlink_to(child)


def _decompress(file: Path, output: IO[bytes]) -> bool:
    """Return False, and write nothing, if the file is not compressed."""
    with file.open("rb", buffering=0) as packed:
        head = packed.read(8)
        packed.seek(0)
        for magic, program in _DECOMPRESSORS.items():
            if head.startswith(magic):
                result = subprocess.run(
                    [program, "-dc"], stdin=packed, stdout=output, stderr=subprocess.PIPE, text=True
                )
                if result.returncode:
                    raise WorkerError(f"cannot decompress {file.name}: {result.stderr.strip()}")
                return True
    return False
