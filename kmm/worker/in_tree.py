"""Takes the modules of inTreeModulesToRemove out of the kernel, and brings them back.

They come back whenever the Module is left without a driver on the node, except between the unload
and the load of an upgrade.
"""

import os
from collections.abc import Collection
from pathlib import Path

import msgspec

from kmm.worker import modprobe, module_file, node_config
from kmm.worker.errors import InTreeBusy, WorkerError
from kmm.worker.job import Job
from kmm.worker.kernel import module_name
from kmm.worker.module_file import Files, Match


class _Failure(msgspec.Struct):
    """A load that has cost the node its in-tree modules for a moment, and in vain."""

    message: str
    until_idle: bool
    """One of them was in use, so there is hope once none is."""


def listed(job: Job) -> list[str]:
    return [job.node_modules.kernel_name(name) for name in job.entry.config.in_tree]


def in_the_way(job: Job, files: Files) -> list[str]:
    """Return the listed modules that are loaded, and are the node's own."""
    loaded, records = job.kernel.modules(), job.records.read()

    def is_ours(name: str) -> bool:
        # An out-of-tree namesake of the distribution's module may be ours, or another Module's.
        return loaded[name].out_of_tree and bool(
            records.users_of(name, besides=job.key)
            or (name in files and module_file.compare(files[name], build(name)) is Match.SAME)
        )

    build, find = job.kernel.build, job.node_modules.find
    return [name for name in listed(job) if name in loaded and not is_ours(name) and find(name)]


def remove(job: Job, names: list[str], files: Files) -> None:
    """Remove these modules, each before those that it holds, and note them for their return."""
    before = job.kernel.modules()
    with job.records.edit() as records:
        # What another Module has removed must also stay out for as long as this one is there.
        already_out = {name for each in records.displaced.values() for name in each}
        records.displace(job.key, {*names, *(already_out & {*listed(job), *files})})
    pending = set(names)
    try:
        while name := job.kernel.next_to_remove(pending):
            pending.remove(name)
            is_renamed = module_name(job.node_modules.find(name) or name) != name
            result = modprobe.remove_only(name) if is_renamed else modprobe.run("-rv", "--", name)
            if result.returncode:
                raise InTreeBusy(f"cannot remove the in-tree modules: {modprobe.complaint(result)}")
    finally:
        # modprobe has also taken their idle dependencies, some of which the image replaces.
        if names and (also_gone := (before.keys() & files.keys()) - job.kernel.modules().keys()):
            with job.records.edit() as records:
                records.displace(job.key, filter(job.node_modules.find, also_gone))


def bring_back(job: Job, besides: Collection[str] = ()) -> str:
    """Load what was removed for this Module and no other. Return what went wrong, if anything."""
    records, loaded = job.records.read(), job.kernel.modules()
    if job.key not in records.displaced:
        return ""
    for_others = {n for key, names in records.displaced.items() if key != job.key for n in names}
    due = [n for n in records.displaced[job.key] if n not in for_others and n not in besides]
    problems = [
        f"the in-tree {name} cannot come back while the image's build of it is loaded"
        for name in due
        if name in loaded and loaded[name].out_of_tree and records.owns(name, job.kernel)
    ]
    files = [job.node_modules.find(name) for name in due if name not in loaded]
    if absent := [module_name(file) for file in files if file]:
        result = modprobe.run_with_config(node_config.options(job.root), "-va", "--", *absent)
        if result.returncode:
            problems.append(f"the in-tree modules did not come back: {modprobe.complaint(result)}")
    with job.records.edit() as records:
        names = records.displaced.pop(job.key, ())
        if job.key in records.loads:
            records.displace(job.key, (name for name in names if name in besides))
    return "; ".join(problems)


def remember_failure(job: Job, error: Exception) -> None:
    """Keep the kubelet's restarts of this Pod from taking a link down again and again."""
    out = set(job.records.read().displaced.get(job.key, ())) - job.kernel.modules().keys()
    if out and os.access(job.image, os.W_OK):
        failure = _Failure(str(error), until_idle=isinstance(error, InTreeBusy))
        _failure_file(job).write_bytes(msgspec.json.encode(failure))


def refuse_to_repeat_failure(job: Job, names: list[str]) -> None:
    if not (names and _failure_file(job).exists()):
        return
    failure = msgspec.json.decode(_failure_file(job).read_bytes(), type=_Failure)
    if not failure.until_idle:
        remedy = "the in-tree modules are back; delete this Pod to try again"
        raise WorkerError(f"{failure.message}; {remedy}")
    modules = (module for name, module in job.kernel.modules().items() if name in names)
    if any(module.users > len(module.holders) for module in modules):
        raise WorkerError(failure.message)


def _failure_file(job: Job) -> Path:
    """It lasts as long as the Pod, whose deletion is how people ask for another try."""
    return job.image / ".kmm-failure"
