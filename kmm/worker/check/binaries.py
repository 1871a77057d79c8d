"""Whether the kernel would take the image's files. The rules are those of its kernel/module/."""

import os
import re
from collections.abc import Collection, Iterator, Sequence

from kmm.api.worker_report import Fault, Finding
from kmm.worker import module_file
from kmm.worker.check import signatures
from kmm.worker.check.binary import Binary, read_binary
from kmm.worker.check.kernel_abi import KernelAbi, read_kernel_abi
from kmm.worker.job import Job
from kmm.worker.module_file import Match
from kmm.worker.needs import Needs

Offers = dict[str, set[int | None]]
"""The versions in which each symbol will be there. None stands for an unknown one."""

_MACHINES = {"x86_64": 62, "aarch64": 183, "ppc64le": 21, "s390x": 22, "riscv64": 243}
_FORCE = re.compile(r"--fo|-[a-zA-Z]*f")
_LAYOUT = "module_layout"
"""The symbol whose version stands for the kernel's struct module. Every module must agree on it."""


def findings(job: Job, needs: Needs, leaving: Sequence[str]) -> Iterator[Finding]:
    """Judge the files as the kernel will once the `leaving` modules are gone."""
    if needs.has_install_command:
        return  # It may load any file, in any way.
    staying = job.kernel.modules().keys() - set(leaving)
    binaries = {
        name: read_binary(file)
        for name, file in (needs.from_node | needs.files).items()
        if name not in staying or module_file.compare(file, job.kernel.build(name)) is Match.SAME
    }
    abi = read_kernel_abi(job, leaving)
    offers = _offers(abi, staying, binaries)
    forced = any(map(_FORCE.match, job.load_arguments))
    for name in [name for name in needs.required if name not in staying]:
        if (binary := binaries[name]) is None:
            problem = "is not a kernel module"
        else:
            problem = (
                _wrong_architecture(binary)
                or ("" if forced else _wrong_kernel(binary, abi))
                or signatures.problem(job.root, binary.signature)
                or _missing_symbols(binary, abi, offers)
                or ("" if forced else _wrong_versions(binary, offers))
            )
        if problem:
            yield Finding(Fault.IMAGE, f"{name} {problem}")
            return  # Those that are built on it would only repeat that.


def _offers(abi: KernelAbi, staying: Collection[str], files: dict[str, Binary | None]) -> Offers:
    offers: Offers = {symbol: {abi.versions.get(symbol)} for symbol in abi.exports or ()}
    for module, symbols in abi.module_symbols.items():
        if module in staying and not files.get(module):
            for symbol in symbols:
                offers.setdefault(symbol, set()).add(None)
    for binary in filter(None, files.values()):
        for symbol, version in binary.exports.items():
            offers.setdefault(symbol, set()).add(version)
    return offers


def _wrong_architecture(binary: Binary) -> str:
    ours = os.uname().machine
    if _MACHINES.get(ours, binary.machine) == binary.machine:
        return ""
    theirs = (name for name, number in _MACHINES.items() if number == binary.machine)
    return f"was built for {next(theirs, 'another architecture')}, but the node is {ours}"


def _wrong_kernel(binary: Binary, abi: KernelAbi) -> str:
    """With symbol versions the release does not count. That is how RHEL's kABI works."""
    if not binary.vermagic:
        return ""
    (release, _, flags), running = binary.vermagic.partition(" "), os.uname().release
    has_versions = binary.versions is not None or "modversions" in flags.split()
    if abi.vermagic and flags != abi.vermagic.partition(" ")[2]:
        return f'has the vermagic "{binary.vermagic.strip()}", not "{abi.vermagic.strip()}"'
    if release != running and not has_versions:
        return f"was built for kernel {release}, but the node runs {running}"
    layouts = {(binary.versions or {}).get(_LAYOUT), abi.versions.get(_LAYOUT)} - {None}
    if len(layouts) > 1:
        return f"was built for kernel {release}, and disagrees with this one about {_LAYOUT}"
    return ""


def _missing_symbols(binary: Binary, abi: KernelAbi, offers: Offers) -> str:
    if abi.exports is None or not (missing := binary.imports - offers.keys()):
        return ""
    return f"needs {_some(missing)}, which neither the kernel nor a module to be loaded exports"


def _wrong_versions(binary: Binary, offers: Offers) -> str:
    wrong = [
        symbol
        for symbol, version in (binary.versions or {}).items()
        if symbol in binary.imports and offers.get(symbol, {None}).isdisjoint([version, None])
    ]
    return f"was built against another version of {_some(wrong)}" if wrong else ""


def _some(symbols: Collection[str], most: int = 3) -> str:
    more = f" and {len(symbols) - most} more" if len(symbols) > most else ""
    return ", ".join(sorted(symbols)[:most]) + more
