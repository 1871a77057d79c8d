"""What the running kernel expects of a module, as far as the node lets us know.

The kernel tells neither its vermagic nor the versions of its symbols. But a module that it has
loaded agrees with it on both, so those modules' files are witnesses.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import msgspec

from kmm.worker import module_file
from kmm.worker.check.binary import Binary, Versions, read_binary
from kmm.worker.errors import WorkerError
from kmm.worker.job import Job
from kmm.worker.module_file import Match

_MORE_WITNESSES = 3


class KernelAbi(msgspec.Struct, frozen=True):
    vermagic: str
    """Empty if unknown."""
    versions: Versions
    """Those that are known. Only the ones of the kernel's own symbols stay true for certain."""
    exports: frozenset[str] | None
    """The kernel's own. None if it was built without CONFIG_KALLSYMS_ALL."""
    module_symbols: dict[str, set[str]]
    """By loaded module: all that it may export."""


def read_kernel_abi(job: Job, leaving: Sequence[str]) -> KernelAbi:
    """The `leaving` modules are the best witnesses: their successors need much the same symbols."""
    others = [name for name in job.kernel.modules() if name not in leaving]
    witnesses = [*_witnesses(job, leaving), *islice(_witnesses(job, others), _MORE_WITNESSES)]
    versions = {name: crc for each in witnesses for name, crc in (each.versions or {}).items()}
    packaged = _packaged_versions(job)
    if versions and all(packaged.get(name, crc) == crc for name, crc in versions.items()):
        versions |= packaged
    exports, module_symbols = _kallsyms(job)
    return KernelAbi(witnesses[0].vermagic if witnesses else "", versions, exports, module_symbols)


def _witnesses(job: Job, names: Collection[str]) -> Iterator[Binary]:
    """A package may have replaced a file since it was loaded, so the builds are compared."""
    loaded = job.kernel.modules()
    for name in names:
        if name in loaded and not loaded[name].out_of_tree:
            with suppress(WorkerError, OSError):
                file = job.node_modules.find(name)
                is_same = file and module_file.compare(file, job.kernel.build(name)) is Match.SAME
                if file and is_same and (binary := read_binary(file)):
                    yield binary


def _packaged_versions(job: Job) -> Versions:
    """Red Hat's and SUSE's kernel packages list the version of every symbol."""
    for file in job.node_modules.folder.glob("symvers.*"):
        with suppress(WorkerError, OSError), module_file.content(file) as content:
            rows = re.findall(rb"(?m)^0x([0-9a-f]{8})\t(\w+)\tvmlinux\t", content)
            return {name.decode(): int(crc, 16) for crc, name in rows}
    return {}


def _kallsyms(job: Job) -> tuple[frozenset[str] | None, dict[str, set[str]]]:
    exports: set[str] = set()
    module_symbols: dict[str, set[str]] = {}
    with suppress(OSError), (job.root / "proc/kallsyms").open(errors="replace") as lines:
        for line in lines:
            if line.endswith("]\n"):
                # A stripped module has no __ksymtab_ symbols, so any of its symbols counts.
                *_, name, module = line.split()
                module_symbols.setdefault(module[1:-1], set()).add(name.removeprefix("__ksymtab_"))
            elif exported := line.partition(" __ksymtab_")[2]:
                exports.add(exported.strip())
    return frozenset(exports) if "kfree" in exports else None, module_symbols
