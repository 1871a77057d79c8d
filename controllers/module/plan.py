"""The writes for a Module's finalizer, revisions and conditions. Pure."""

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from controllers.helpers.status import set_status
from controllers.module import revisions
from informers.resource import Partial
from informers.writes import Action, Delete, Event, Write, add_finalizer, remove_finalizers
from kmm import labels
from kmm.api.module import MODULES, Condition, Counts, Module, NodeFaults
from kmm.api.revision import REVISIONS, Revision
from kmm.rules.kernel_updates.overview import with_condition
from kmm.rules.module.conditions import Problem, conditions, without_build_output
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import PluginRevision
from kmm.rules.states import Reason
from kmm.rules.text import truncate


@dataclass(frozen=True)
class Findings:
    """What a status is made from."""

    nodes: Mapping[Reason, Collection[str]]
    counts: Counts
    problems: Sequence[Problem]
    rebuild_generation: int | None
    coming_kernels: Sequence[Problem] = ()
    own_faults: Set[str] = frozenset()
    node_faults: NodeFaults | None = None


def plan_admission(
    module: ResolvedModule,
    stored: Sequence[Revision],
    in_use: Set[str | PluginRevision] | None,
    namespace: Partial | None,
) -> Iterator[Write]:
    """No node gets anything until the finalizer is there and the revision is recorded."""
    assert module.module is not None
    if not module.module.metadata.deleting:
        for patch in add_finalizer(MODULES, module.module, labels.MODULE_FINALIZER):
            yield Write(patch, [module.key])
    if namespace:
        yield from revisions.reown(module.module, stored, namespace)
    if not module.problems:
        yield from revisions.record(module.module, module.snapshot, stored, namespace)
    if in_use is not None:
        yield from revisions.prune(module.module, stored, in_use, module.findings)


def plan_release(module: Module, stored: Sequence[Revision]) -> Iterator[Write]:
    """Let a deleted Module go. Call it once nothing else is left of it."""
    key = module.metadata.key
    yield from (Write(Delete(REVISIONS, revision), [key]) for revision in stored)
    action = Action("release", "nothing is left of it on any node", {"module": str(key)})
    for patch in remove_finalizers(MODULES, module, labels.MODULE_FINALIZER):
        yield Write(patch, [key], [action])


def plan_status(module: ResolvedModule, found: Findings, now: str) -> Iterator[Write]:
    assert module.module is not None
    old = module.module.status
    new_conditions = conditions(module, found.problems, found.nodes, now, found.own_faults)
    new_conditions = with_condition(module, new_conditions, found.coming_kernels, now)
    has_counts = module.spec.module_loader or found.counts.desired_number
    fields = {
        "conditions": (old.conditions, new_conditions),
        "observedGeneration": (old.observed_generation, module.module.metadata.generation),
        "moduleLoader": (
            None if old.module_loader == Counts() else old.module_loader,
            found.counts if has_counts else None,
        ),
        "nodeFaults": (old.node_faults, found.node_faults),
        "imageRebuildTriggerGeneration": (
            old.image_rebuild_trigger_generation,
            found.rebuild_generation,
        ),
    }
    if changes := {name: new for name, (have, new) in fields.items() if have != new}:
        yield set_status(module.module, changes, *_report_degraded(module.module, new_conditions))


def _report_degraded(module: Module, new_conditions: Sequence[Condition]) -> Iterator[Action]:
    old, new = (
        next((c for c in each if c.type == "Degraded" and c.status == "True"), None)
        for each in (module.status.conditions, new_conditions)
    )
    about = {"module": str(module.metadata.key)}
    if new and (old is None or old.reason != new.reason):
        message = truncate(without_build_output(new.message, new.reason))
        event = Event(MODULES, module, "Warning", new.reason, message)
        yield Action("report failure", f"{new.reason}: {event.message}", about, [event])
    elif old and not new:
        event = Event(MODULES, module, "Normal", "Recovered", f"{old.reason} is over")
        yield Action("report recovery", event.message, about, [event])
