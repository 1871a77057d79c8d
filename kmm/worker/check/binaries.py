"""Whether the kernel would take the image's files. The rules are those of its kernel/module/."""

import os
import re
from collections.abc import Collection, Iterator, Sequence

from kmm.api.worker_report import Fault, Finding
from kmm.worker import module_file
from kmm.worker.check import signatures
from kmm.worker.check.binary import Binary, read_binary
from kmm.worker.check.kernel_abi import KernelAbi, read_installed_abi, read_kernel_abi
from kmm.worker.job import Job
from kmm.worker.module_file import Match
from kmm.worker.needs import Needs

Offers = dict[str, set[int | None]]
"""The versions in which each symbol will be there. None stands for an unknown one."""

_MACHINES = {"x86_64": 62, "aarch64": 183, "ppc64le": 21, "s390x": 22, "riscv64": 243}
_FORCE = re.compile(r"--fo|-[a-zA-Z]*f")
_LAYOUT = "module_layout"
"""The symbol whose version stands for the kernel's struct module. Every module must agree on it."""


def for_running_kernel(job: Job, needs: Needs, leaving: Sequence[str]) -> Iterator[Finding]:
    """Judge the files as the kernel will once the `leaving` modules are gone."""
    if needs.has_install_command:
        return  # It may load any file, in any way.
    loaded = job.kernel.modules()
    staying = loaded.keys() - set(leaving)
    binaries = {
        name: read_binary(file)
        for name, file in (needs.from_node | needs.files).items()
        if name not in staying or module_file.compare(file, job.kernel.build(name)) is Match.SAME
    }
    # Two flavours of one kernel may agree on all but a few symbols, which few witnesses know.
    is_foreign = any(each and _is_for_another(each, job.release) for each in binaries.values())
    abi = read_kernel_abi(job, leaving, thorough=is_foreign)
    offers = _offers(abi, staying, binaries)
    borrowed = {name for name in staying - needs.files.keys() if loaded[name].out_of_tree}
    for name in [name for name in needs.required if name not in staying]:
        binary = binaries[name]
        problem = _unfit(job, binary, abi, offers)
        if binary and not problem:
            problem = signatures.problem(job.root, binary.signature)
        if problem:
            yield Finding(Fault.IMAGE, f"{name} {problem}")
            return  # Those that are built on it would only repeat that.
        if binary and (problem := _missing_symbols(binary, abi, offers)):
            # Another Module's next version may bring them.
            if lenders := ", ".join(sorted(borrowed & set(needs.descriptions[name].depends))):
                yield Finding(Fault.NODE, f"{name} {problem}; it may need another {lenders}")
            else:
                yield Finding(Fault.IMAGE, f"{name} {problem}")
            return


def for_coming_kernel(job: Job, needs: Needs) -> Iterator[Finding]:
    """Judge the files by what is installed of the kernel.

    A dependency that the image lacks may come from another Module, also if the kernel's package
    has one of that name. So nothing is known about its symbols.
    """
    if needs.has_install_command:
        return
    binaries = {name: read_binary(file) for name, file in needs.files.items()}
    abi = read_installed_abi(job)
    offers = _offers(abi, abi.module_symbols, binaries)
    for name in needs.required:
        binary = binaries[name]
        problem = _unfit(job, binary, abi, offers)
        if binary and not problem and binaries.keys() >= set(needs.descriptions[name].depends):
            problem = _missing_symbols(binary, abi, offers)
        if problem:
            yield Finding(Fault.IMAGE, f"{name} {problem}")
            return
        if binary and name in needs.main and _is_for_another(binary, job.release):
            built_for = binary.vermagic.partition(" ")[0]
            job.warn(f"{name} was built for kernel {built_for}, and loads only if their ABIs agree")


def _unfit(job: Job, binary: Binary | None, abi: KernelAbi, offers: Offers) -> str:
    if binary is None:
        return "is not a kernel module"
    if (problem := _wrong_architecture(binary)) or any(map(_FORCE.match, job.load_arguments)):
        return problem
    return _wrong_kernel(binary, abi, job.release) or _wrong_versions(binary, offers)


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


def _is_for_another(binary: Binary, kernel: str) -> bool:
    """Outside the kernel, its name is often spelt without a final plus sign."""
    release = binary.vermagic.partition(" ")[0]
    return release not in ("", kernel, f"{kernel}+")


def _wrong_kernel(binary: Binary, abi: KernelAbi, kernel: str) -> str:
    """With symbol versions the release does not count. That is how RHEL's kABI works."""
    if not binary.vermagic:
        return ""
    release, _, flags = binary.vermagic.partition(" ")
    has_versions = binary.versions is not None or "modversions" in flags.split()
    if abi.vermagic and flags != abi.vermagic.partition(" ")[2]:
        return f'has the vermagic "{binary.vermagic.strip()}", not "{abi.vermagic.strip()}"'
    if _is_for_another(binary, kernel) and not has_versions:
        return f"was built for kernel {release}, not for {kernel}"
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
