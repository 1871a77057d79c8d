"""What a kernel expects of a module, as far as the node lets us know.

The kernel tells neither its vermagic nor the versions of its symbols. But a module that it has
loaded agrees with it on both, so those modules' files are witnesses. For a kernel that is
installed and not running, the files of its own package are.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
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
    """The kernel's own. None if unknown, as without CONFIG_KALLSYMS_ALL."""
    module_symbols: dict[str, set[str]]
    """By module that is or may be loaded: all that it may export."""


def read_kernel_abi(job: Job, leaving: Sequence[str], *, thorough: bool) -> KernelAbi:
    """The `leaving` modules are the best witnesses: their successors need much the same symbols.

    With `thorough`, every loaded module is read, unless a package lists all the versions.
    """
    others = _witnesses(job, [name for name in job.kernel.modules() if name not in leaving])
    witnesses = [*_witnesses(job, leaving), *islice(others, _MORE_WITNESSES)]
    versions = _versions_in(witnesses)
    versions |= _packaged_versions(job, versions) or _versions_in(others if thorough else ())
    exports, module_symbols = _kallsyms(job)
    return KernelAbi(witnesses[0].vermagic if witnesses else "", versions, exports, module_symbols)


def read_installed_abi(job: Job) -> KernelAbi:
    """Nothing is known of a kernel that the node does not have."""
    witness, folder = None, job.node_modules.folder
    with suppress(WorkerError, OSError, StopIteration):
        witness = read_binary(next(job.node_modules.stock_files()))
    versions = dict(witness.versions or {}) if witness else {}
    packaged = _packaged_versions(job, versions)
    exports, module_symbols = set(packaged), dict[str, set[str]]()
    with suppress(OSError):
        exports.update(re.findall(r" __ksymtab_(\w+)", (folder / "System.map").read_text()))
    with suppress(OSError):
        aliases = (folder / "modules.symbols").read_text()
        for symbol, module in re.findall(r"(?m)^alias symbol:(\S+) (\S+)", aliases):
            module_symbols.setdefault(module, set()).add(symbol)
    known = frozenset(exports) if "kfree" in exports else None
    return KernelAbi(
        witness.vermagic if witness else "", versions | packaged, known, module_symbols
    )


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


def _versions_in(witnesses: Iterable[Binary]) -> Versions:
    return {name: crc for each in witnesses for name, crc in (each.versions or {}).items()}


def _packaged_versions(job: Job, witnessed: Versions) -> Versions:
    """Red Hat's and SUSE's kernel packages list every symbol's version, and so do all headers.

    A list counts only if the witnesses agree with it, since it may be of another build.
    """
    headers = (f"linux-headers-{job.release}", f"kernels/{job.release}")
    lists = [job.root / "host/usr/src" / folder / "Module.symvers" for folder in headers]
    for file in [*job.node_modules.folder.glob("symvers.*"), *lists] if witnessed else ():
        with suppress(WorkerError, OSError), module_file.content(file) as content:
            rows = re.findall(rb"(?m)^0x([0-9a-f]{8})\t(\w+)\tvmlinux\t", content)
            listed = {name.decode(): int(crc, 16) for crc, name in rows}
            if all(listed.get(name, crc) == crc for name, crc in witnessed.items()):
                return listed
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
