"""What will have left the kernel when an upgrade's load begins. It follows kmm.worker.unload."""

from collections.abc import Collection
from typing import NamedTuple

from kmm.api.worker_report import Fault, Finding
from kmm.worker import modprobe
from kmm.worker.job import Job
from kmm.worker.kernel import module_name
from kmm.worker.records import Load


class Departure(NamedTuple):
    gone: frozenset[str] = frozenset()
    may_go: frozenset[str] = frozenset()
    """Nobody can tell whether these stay."""
    findings: tuple[Finding, ...] = ()
    """Why the unload would fail."""
    by_reboot: bool = False


def foresee(job: Job, others: Collection[str], *, by_reboot: bool) -> Departure:
    """The job's Module is unloaded, and these others before it.

    Open files do not count: the manager ends the jobs and the plugin first.
    """
    records, loaded, keys = job.records.read(), job.kernel.modules(), {job.key, *others}
    loads = [load for key, load in records.loads.items() if key in keys]
    staying = [load for key, load in records.loads.items() if key not in keys]
    needed = {name for load in staying for name in load.modules}
    main = {name for load in loads for name in load.main}
    main -= {name for load in staying for name in load.main}
    candidates = {
        name
        for load in loads
        for name in load.modules
        if name in loaded
        and records.owns(name, job.kernel)
        and (name in main or name not in needed)
    }
    may_go: set[str] = set()
    if keys - records.loads.keys():
        # A load by an earlier release or the Go operator has no record.
        named = map(module_name, (job.spec.module_name, *job.spec.modules_loading_order))
        unclaimed = {name for name, module in loaded.items() if module.out_of_tree}
        may_go = (unclaimed | (set(named) if job.key not in records.loads else set())) - needed
    if any(_unloads_in_its_own_way(job, load) for load in loads):
        may_go |= {holder for module in loaded.values() for holder in module.holders}

    gone, findings = set[str](), []
    for name, module in loaded.items():  # A module comes after its holders.
        holders = [] if by_reboot else sorted(set(module.holders) - gone - may_go)
        if name in candidates and (name in main or not holders):
            gone.add(name)
            if holders:
                held = f"{name} is held by {', '.join(holders)}"
                findings.append(Finding(Fault.NODE, f"cannot unload the driver: {held}"))
    return Departure(frozenset(gone), frozenset(may_go), tuple(findings), by_reboot)


def _unloads_in_its_own_way(job: Job, load: Load) -> bool:
    """The user's arguments and commands may remove any holder."""
    spec = load.entry.config.modprobe
    if any(each.args.unload or each.raw_args.unload for each in (spec, job.spec)):
        return True
    kept = job.kept_image.with_name(f"{load.entry.namespace}.{load.entry.name}")
    folder = kept / job.from_image(spec.modprobed_dir).relative_to(job.image)
    return bool(spec.modprobed_dir and modprobe.config_lines(folder, "remove"))
