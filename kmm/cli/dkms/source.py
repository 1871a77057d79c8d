"""How a driver's source reaches the build: inside the manifests, from a URL or from an image."""

import contextlib
import hashlib
import io
import itertools
import lzma
import os
import re
import sys
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_SHORTEST_TOKEN = 8
MAX_PACKED_BYTES = 2**20
MAX_UNPACKED_BYTES = 32 * 2**20
_VERSION_CONTROL = {".git", ".hg", ".svn"}
_SOURCE_SUFFIXES = {
    *("c", "cc", "cpp", "S", "rs"),
    *("o", "o_binary", "o_shipped", "a", "ko"),
    *("tar", "tgz", "gz", "xz", "bz2", "zst", "zip", "run"),
}
_TOO_LARGE = (
    f"is too large to go into the manifests (over {MAX_PACKED_BYTES // 2**20} MiB compressed or"
    f" {MAX_UNPACKED_BYTES // 2**20} MiB in all); give --source-url with --source-sha256, or"
    " --source-image"
)


@dataclass(frozen=True)
class Embedded:
    archive: bytes
    """A .tar.xz file."""
    sha256: str
    """Of the uncompressed archive, so that it does not depend on the version of xz."""
    broken_links: tuple[str, ...]
    """The links that lead out of the folder. What they point to is not packed."""


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str

    @property
    def may_hold_a_token(self) -> bool:
        """A signed URL has its token in the query, where ?ref=v1 is too short to be one."""
        parts = re.split("[&=]", self.url.partition("?")[2])
        return any(len(part) >= _SHORTEST_TOKEN for part in parts)


@dataclass(frozen=True)
class FromImage:
    image: str
    path: str


Source = Embedded | Download | FromImage


def find_conf(folder: Path) -> Path:
    """Return the folder's dkms.conf, or raise ValueError with the flags that would find one."""
    if (folder / "dkms.conf").is_file():
        return folder / "dkms.conf"
    names = ("dkms.conf", "dkms.conf.in", "*.dkms", "*.dkms.in")
    patterns = ("*/" * depth + name for name in names for depth in range(4))
    nearby = next((path for each in patterns for path in sorted(folder.glob(each))), None)
    if nearby is None:
        remedy = "give the folder that holds it, or the file with --conf"
    elif nearby.name == "dkms.conf" and holds_source(nearby.parent):
        remedy = f"did you mean {nearby.parent}?"
    else:
        remedy = f"if its paths start from this folder, add --conf {nearby}"
    raise ValueError(f"{folder} has no dkms.conf; {remedy}")


def holds_source(folder: Path) -> bool:
    return any(path.suffix[1:] in _SOURCE_SUFFIXES for path in _files(folder))


def embed(folder: Path, conf: bytes) -> Embedded:
    """Pack the folder, with this dkms.conf, so that the same files give the same archive."""
    buffer, broken_links = io.BytesIO(), []
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        added = [] if os.path.lexists(folder / "dkms.conf") else [folder / "dkms.conf"]
        for path in itertools.chain(added, _files(folder)):
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            content = conf if member.name == "dkms.conf" else _describe(path, folder, member)
            member.size = len(content)
            if buffer.tell() + member.size > MAX_UNPACKED_BYTES:
                raise ValueError(f"{folder} {_TOO_LARGE}")
            if member.issym() and _leads_out(path, folder):
                broken_links.append(member.name)
            tar.addfile(member, io.BytesIO(content))
    unpacked = buffer.getvalue()
    checksum = hashlib.sha256(unpacked).hexdigest()
    return Embedded(_compress(unpacked, folder), checksum, tuple(broken_links))


def _files(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = sorted(set(folders) - _VERSION_CONTROL)
        paths = (Path(parent, name) for name in sorted({*folders, *files} - _VERSION_CONTROL))
        yield from (path for path in paths if not _is_our_output(path))


def _is_our_output(path: Path) -> bool:
    """`kmm init --dkms . > module.yaml` must not pack module.yaml."""
    with contextlib.suppress(io.UnsupportedOperation):
        return os.path.samestat(path.lstat(), os.fstat(sys.stdout.fileno()))
    return False


def _leads_out(path: Path, folder: Path) -> bool:
    return not Path(os.path.realpath(path)).is_relative_to(folder.resolve())


def _describe(path: Path, folder: Path, member: tarfile.TarInfo) -> bytes:
    """Fill in the member's type and mode, and return its content."""
    if path.is_symlink():
        member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
        if not _leads_out(path, folder):
            member.linkname = os.path.relpath(os.path.realpath(path), path.parent.resolve())
    elif path.is_dir():
        member.type, member.mode = tarfile.DIRTYPE, 0o755
    elif path.is_file():
        member.mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, MAX_UNPACKED_BYTES + 1))
    else:
        raise ValueError(f"{path} is neither a file nor a folder; remove it")
    return b""


def _compress(unpacked: bytes, folder: Path) -> bytes:
    compressor, packed = lzma.LZMACompressor(), b""
    for start in range(0, len(unpacked), MAX_PACKED_BYTES):
        packed += compressor.compress(unpacked[start : start + MAX_PACKED_BYTES])
        if len(packed) > MAX_PACKED_BYTES:
            break
    packed += compressor.flush()
    if len(packed) > MAX_PACKED_BYTES:
        raise ValueError(f"{folder} {_TOO_LARGE}")
    return packed
