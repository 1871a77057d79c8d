"""Loads a Module's kernel modules, and makes sure that the kernel holds this build of them."""

import os

from msgspec.structs import replace

from kmm.api.nmc import Entry
from kmm.worker import (
    firmware_setup,
    in_tree,
    modprobe,
    module_file,
    node_config,
    oops,
    other_builds,
    parameters,
)
from kmm.worker.check.steps import check
from kmm.worker.errors import Oopsed, WorkerError
from kmm.worker.firmware import FirmwareFolder
from kmm.worker.job import Job
from kmm.worker.kernel import LoadedModule, module_name
from kmm.worker.kernel_log import KernelLog
from kmm.worker.module_file import Match
from kmm.worker.needs import Needs
from kmm.worker.records import Load, Records
from kmm.worker.unload import undo_load


def load(job: Job) -> Entry | None:
    """Load the Module. If an earlier load of it is still in the kernel, return that instead.

    That one may have users, and only the manager knows when it is safe to replace.
    """
    try:
        _check_kernel_release(job)
        oops.fail_if_stuck(job)
        if earlier := _earlier_load(job):
            if earlier.entry != job.entry:
                return earlier.entry
            if not job.records.read().has_lost_a_module(earlier, job.kernel):
                return None
        _load(job)
    except (WorkerError, OSError) as error:
        has_no_driver = isinstance(error, Oopsed) or job.key not in job.records.read().loads
        if has_no_driver and (problem := in_tree.bring_back(job)):
            raise WorkerError(f"{error}; {problem}") from error
        raise
    return None


def _load(job: Job) -> None:
    needs, firmware, in_the_way = check(job)
    in_tree.refuse_to_repeat_failure(job, in_the_way)
    oops.mark_the_log(job, needs)
    try:
        in_tree.remove(job, in_the_way, needs.files)
        other_builds.remove(job, needs.files)
        _insert(job, needs, _prepare(job, needs, firmware))
    except (WorkerError, OSError) as error:
        with job.records.edit() as records:
            _note_builds(job, records)
        oops.fail_after_oops(job)
        undo_load(job)
        in_tree.remember_failure(job, error)
        raise
    # The version before this one may have listed more.
    if problem := in_tree.bring_back(job, besides=[*in_tree.listed(job), *needs.files]):
        job.warn(problem)


def _check_kernel_release(job: Job) -> None:
    chosen, running = job.entry.config.kernel_version, os.uname().release
    if chosen.removesuffix("+") != running.removesuffix("+"):
        raise WorkerError(
            f"refusing to load: the image was chosen for kernel {chosen}, "
            f"but the node runs {running}"
        )


def _earlier_load(job: Job) -> Load | None:
    """Return the recorded load if the kernel holds it. Otherwise clear away what is left of it."""
    record = job.records.read().loads.get(job.key)
    if record is None:
        return None
    job.kernel.wait_until_settled(record.modules)
    loaded = job.kernel.modules()
    with job.records.edit() as records:
        if record.main and all(n in loaded and records.owns(n, job.kernel) for n in record.main):
            _note_builds(job, records)
            return record
    undo_load(job)
    return None


def _prepare(job: Job, needs: Needs, firmware: FirmwareFolder | None) -> Load:
    """Record the load before it happens, and put the firmware and the node's options in place."""
    modules, folder = (*needs.from_node, *needs.files), str(firmware.path) if firmware else ""
    record, loaded = (
        Load(job.entry, needs.main, modules, needs.renamed, folder),
        job.kernel.modules(),
    )
    job.keep_for_unload()
    with job.records.edit() as records:
        records.loads[job.key] = record
        records.ours |= {name: None for name in record.modules if name not in loaded}
    if firmware:
        firmware_setup.install(job, firmware)
    # An image may link to the distribution's modules, or have copies of them.
    stock = {name: file for name, file in needs.files.items() if needs.descriptions[name].in_tree}
    if of_the_node := [module_name(file) for file in (needs.from_node | stock).values()]:
        job.install_node_options(node_config.options(job.root, of_the_node))
    return record


def _insert(job: Job, needs: Needs, record: Load) -> None:
    before, log = job.kernel.modules(), KernelLog()
    arguments = parameters.hand_out(job, needs)
    adopting = bool(record.main) and before.keys() >= set(record.main)
    try:
        if absent := [module_name(f) for name, f in needs.from_node.items() if name not in before]:
            modprobe.check(modprobe.run("-va", "--", *absent))
        if not adopting:
            _insert_main(job, needs, record, before, arguments)
        elif absent := [module_name(f) for name, f in needs.files.items() if name not in before]:
            # modprobe would see the main module and stop. What is absent may fail, as any softdep.
            modprobe.run("-vad", job.module_tree, "--", *absent)
        _verify(job, needs, before)
    except WorkerError as error:
        raise WorkerError(f"{error}{log.quote(record.modules)}") from error
    loaded = job.kernel.modules()
    for name in record.kernel_names(job.spec.modules_loading_order):
        if name in needs.files and name not in loaded:
            job.warn(f"{name} of modulesLoadingOrder did not load{log.quote([name])}")
    with job.records.edit() as records:
        if adopting:
            # Most likely a worker that kept no record loaded these, and we take over from it.
            for name in before.keys() & needs.files.keys():
                if name in record.main or before[name].out_of_tree:
                    records.ours[name] = None
        _note_builds(job, records)


def _insert_main(
    job: Job, needs: Needs, record: Load, before: dict[str, LoadedModule], arguments: list[str]
) -> None:
    result = modprobe.run(*arguments)
    # An install command may load more than modprobe could foresee.
    files = [file for file in modprobe.inserted_files(result) if file not in needs.files.values()]
    if unforeseen := [module_file.name_inside(file) for file in files]:
        with job.records.edit() as records:
            records.loads[job.key] = replace(record, modules=(*record.modules, *unforeseen))
            records.ours |= {name: None for name in unforeseen if name not in before}
    modprobe.check(result)


def _verify(job: Job, needs: Needs, before: dict[str, LoadedModule]) -> None:
    """Look at the kernel: modprobe also exits 0 when udev has just loaded a namesake."""
    loaded = job.kernel.modules()
    for name in needs.main:
        if name not in loaded:
            raise WorkerError(
                f"modprobe succeeded, but {name} is not loaded: the kernel has it built in, or an "
                "argument or a modprobe.d file kept it from loading"
            )
    if not needs.main:
        job.warn("modprobe names no file for this module, so its build was not checked")
    for name in [name for name in needs.files if name in loaded]:
        match = module_file.compare(needs.files[name], job.kernel.build(name))
        if match is Match.DIFFERENT:
            with job.records.edit() as records:
                records.ours.pop(name, None)
            raise WorkerError(other_builds.message(name, loaded[name], [], ours=False))
        if match is Match.UNKNOWN and name in before:
            job.warn(
                f"{name} was already loaded and may be another build: "
                "there is no build ID or srcversion to compare"
            )


def _note_builds(job: Job, records: Records) -> None:
    record = records.loads.get(job.key)
    for name in job.kernel.modules().keys() & set(record.modules if record else ()):
        if name in records.ours and records.ours[name] is None:
            records.ours[name] = job.kernel.build(name)
