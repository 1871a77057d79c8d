"""Loaded modules that have the name of one of the image's. modprobe would take them for ours."""

from collections.abc import Collection

from kmm.worker import modprobe, module_file
from kmm.worker.errors import WorkerError
from kmm.worker.job import Job
from kmm.worker.kernel import LoadedModule
from kmm.worker.module_file import Files, Match


def find(job: Job, files: Files) -> list[str]:
    """Return them, each before those that it needs."""
    return [
        name
        for name in job.kernel.modules()
        if name in files
        and module_file.compare(files[name], job.kernel.build(name)) is Match.DIFFERENT
    ]


def remove(job: Job, files: Files) -> None:
    """Remove our own idle leftovers, and fail on any other."""
    for name in find(job, files):
        if why := obstacle(job, name):
            raise WorkerError(why)
        modprobe.check(modprobe.remove_only(name), f"cannot remove an earlier build of {name}: ")


def obstacle(job: Job, name: str, leaving: Collection[str] = (), *, drained: bool = False) -> str:
    """Say why the worker could not replace it once the `leaving` modules are gone, if so.

    On a node that is `drained` by then, only other modules hold it.
    """
    module, records = job.kernel.modules().get(name), job.records.read()
    if module is None:
        return ""
    ours, modules = records.owns(name, job.kernel), records.users_of(name, besides=job.key)
    users = len(module.holders) if drained else module.users
    in_use = users > sum(holder in leaving for holder in module.holders)
    return message(name, module, modules, ours=ours) if not ours or modules or in_use else ""


def message(name: str, module: LoadedModule, modules: list[str], *, ours: bool) -> str:
    holders = [*module.holders, *(f"the Module {key.replace('.', '/', 1)}" for key in modules)]
    if others := module.users - len(module.holders):
        holders.append(f"{others} open file(s) or other user(s)")
    text = f"another build of {name} is loaded"
    if holders:
        text += f", and held by {', '.join(holders)}"
    if ours:
        return f"{text}; it is replaced once nothing holds it"
    if module.out_of_tree:
        return (
            f"{text}; unload it or reboot the node, or, if the node's own modules include "
            f"{name}, list it in inTreeModulesToRemove"
        )
    return f"{text}; list {', '.join([*module.holders, name])} in inTreeModulesToRemove"
