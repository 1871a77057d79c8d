"""What the running kernel says of its modules, in /proc and /sys."""

import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from kmm.worker.errors import WorkerError

_SETTLE_SECONDS = 120


class Build(msgspec.Struct, frozen=True):
    """What tells one build of a module from another. A part that cannot be read is empty."""

    note: bytes = b""
    """The whole ELF note that holds the build ID."""
    srcversion: str = ""


class LoadedModule(msgspec.Struct, frozen=True):
    users: int
    holders: tuple[str, ...]
    """The modules among its users. The others are open files, mounts and the like."""
    live: bool
    """Its init has finished, and its exit has not begun."""
    out_of_tree: bool


def module_name(name_or_file: str | Path) -> str:
    """Return a name, or that of a file, as modprobe and /proc/modules spell it."""
    return str(name_or_file).rpartition("/")[2].partition(".")[0].replace("-", "_")


class Kernel:
    def __init__(self, root: Path) -> None:
        self._root = root

    @property
    def boot_id(self) -> str:
        return (self._root / "proc/sys/kernel/random/boot_id").read_text().strip()

    def modules(self) -> dict[str, LoadedModule]:
        """Return the loaded modules, the latest first, so each comes before those that it needs."""
        rows = map(str.split, (self._root / "proc/modules").read_text().splitlines())
        return {
            name: LoadedModule(
                users=int(users) if users.isdigit() else 0,
                holders=tuple(each for each in holders.split(",") if each[:1] not in "-["),
                live=state == "Live",
                out_of_tree="O" in "".join(taints),
            )
            for name, _size, users, holders, state, _address, *taints in rows
        }

    def next_to_remove(self, names: Collection[str]) -> str | None:
        """Choose among those that are loaded: an idle one, or else one that no module holds."""
        left = {name: module for name, module in self.modules().items() if name in names}
        return min(left, key=lambda n: (left[n].users > 0, bool(left[n].holders)), default=None)

    def build(self, name: str) -> Build:
        folder = self._root / "sys/module" / name
        note, srcversion = b"", ""
        with suppress(OSError):
            note = (folder / "notes/.note.gnu.build-id").read_bytes()
        with suppress(OSError):
            srcversion = (folder / "srcversion").read_text().strip()
        return Build(note, srcversion)

    def wait_until_settled(self, names: Collection[str]) -> None:
        """Wait out an init that a killed worker or udev has begun, since it may yet fail."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while busy := [n for n, module in self.modules().items() if n in names and not module.live]:
            if time.monotonic() > deadline:
                raise WorkerError(f"{busy[0]} is stuck in its init or exit; see the node's dmesg")
            time.sleep(0.1)
