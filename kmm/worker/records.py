"""The node's record of what workers have loaded in this boot. All Modules share it."""

import fcntl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from kmm.api.nmc import Entry, ModuleConfig
from kmm.worker.kernel import Build, Kernel, module_name


class Load(msgspec.Struct, frozen=True):
    """One Module's load. It is written before modprobe runs, in case the worker is killed."""

    entry: Entry
    main: tuple[str, ...]
    """The modules that moduleName or rawArgs stand for."""
    modules: tuple[str, ...]
    """Those, and all that they need."""
    renamed: dict[str, str] = {}
    """Those whose file has another name, by that name."""
    firmware_folder: str = ""
    """Where on the node its firmware is."""

    def kernel_names(self, file_names: Iterable[str]) -> list[str]:
        return [self.renamed.get(name, name) for name in map(module_name, file_names)]


class LogMark(msgspec.Struct, frozen=True):
    """Where in the kernel's log a load began."""

    position: str
    modules: tuple[str, ...]
    """The Module's own code, without the distribution's modules that it needs."""
    config: ModuleConfig


class Records(msgspec.Struct):
    boot_id: str
    loads: dict[str, Load] = {}
    """By Module."""
    ours: dict[str, Build | None] = {}
    """The kernel modules that workers have inserted or adopted; None until the build is known.

    A dependency stays here after its Module's unload if something else still holds it.
    """
    firmware_path_before: str | None = None
    """The value of firmware_class.path that a loader replaced."""
    displaced: dict[str, tuple[str, ...]] = {}
    """By Module: the in-tree modules that are out for its sake. They stay out during an upgrade."""
    log_marks: dict[str, LogMark] = {}
    """By Module: that of its latest load, also if that has failed or was unloaded."""

    def displace(self, module: str, names: Iterable[str]) -> None:
        self.displaced[module] = tuple(sorted({*self.displaced.get(module, ()), *names}))

    def has_lost_a_module(self, load: Load, kernel: Kernel) -> bool:
        """Whether one that a worker has seen in the kernel is gone, as after a failed unload."""
        loaded = kernel.modules()
        return any(self.ours.get(name) and name not in loaded for name in load.modules)

    def users_of(self, name: str, besides: str) -> list[str]:
        """Return the other Modules that need this kernel module."""
        return [key for key, load in self.loads.items() if key != besides and name in load.modules]

    def owns(self, name: str, kernel: Kernel) -> bool:
        """Whether the loaded module is the one that we put there, and not a later namesake."""
        if name not in self.ours:
            return False
        if self.ours[name] is None:
            # The loader was killed, perhaps before udev loaded the distribution's module.
            module = kernel.modules().get(name)
            return module is not None and module.out_of_tree
        return self.ours[name] == kernel.build(name)


class RecordFile:
    def __init__(self, folder: Path, boot_id: str) -> None:
        self._folder = folder
        self._file = folder / "records.json"
        self._boot_id = boot_id

    def exists(self) -> bool:
        return self._file.exists()

    def read(self) -> Records:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            records = msgspec.json.decode(self._file.read_bytes(), type=Records)
            if records.boot_id == self._boot_id:
                return records
        return Records(self._boot_id)

    @contextmanager
    def edit(self) -> Iterator[Records]:
        """Lock out other workers. Never run modprobe meanwhile: one hung driver would hold all."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            records = self.read()
            yield records
            partial = self._folder / "records.partial"
            partial.write_bytes(msgspec.json.encode(records))
            partial.replace(self._file)
