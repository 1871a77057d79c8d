"""What should be true of one Module's coming kernels on one node."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kmm.api.core import Pod
from kmm.api.nmc import Entry
from kmm.rules import kernel_versions
from kmm.rules.coming_kernels import KernelRecord, Preparation, record_of
from kmm.rules.kernel_updates import holds
from kmm.rules.kernel_updates.preparation import Preparer, Step
from kmm.rules.kernel_updates.watchers import prepares
from kmm.rules.rollout.assign import assign
from kmm.rules.states import State

_GETS_NOTHING = (State.WAITING_FOR_OWNER, State.WAITING_FOR_VERSION_LABEL)


class KernelPlan(NamedTuple):
    record: KernelRecord = KernelRecord()
    keep: Sequence[Pod] = ()
    """The Module's other Pods for coming kernels are deleted."""
    start: Sequence[tuple[Preparation, Entry]] = ()
    retry_after: float | None = None
    """When the passing of time alone would change the answer."""


def plan_kernels(preparer: Preparer, installed: Sequence[str] | None) -> KernelPlan:
    """`installed` is None while no watcher reports. What was last known then goes on to hold."""
    module, node, now = preparer.module, preparer.node.node, preparer.now
    if not prepares(module):
        return KernelPlan()
    before = record_of(node, module.key)
    # A spec that is not yet recorded, or is invalid, says nothing about what nodes will get.
    plan = (
        KernelPlan(before, preparer.own_pods)
        if module.frozen
        else _plan(preparer, before, installed)
    )
    record = holds.with_hold(plan.record, module.spec, node, now)
    end = holds.end_of_hold(record, module.spec)
    waits = (plan.retry_after, (end - now).total_seconds() if end and end > now else None)
    return plan._replace(record=record, retry_after=min(filter(None, waits), default=None))


def _plan(preparer: Preparer, before: KernelRecord, installed: Sequence[str] | None) -> KernelPlan:
    node, today = preparer.node.node, assign(preparer.module, preparer.node)
    is_left_out = today.assignment is None and today.reason and today.reason.state in _GETS_NOTHING
    if is_left_out or not today.selection.selected:
        return KernelPlan()
    known = {each.kernel: each for each in before.kernels}
    coming = kernel_versions.coming(known if installed is None else installed, node.kernel)
    steps = [preparer.step(kernel, known.get(kernel)) for kernel in coming]
    # Until the loader has run, nothing else keeps the image of a kernel that has just been booted.
    booted, own = known.get(node.kernel), preparer.node.assignment
    is_loaded = own and own.boot_id == node.status.node_info.boot_id
    if booted and not (booted.state.failed or is_loaded):
        steps.append(Step(booted, keep=preparer.pod_of(booted)))
    if not steps:
        return KernelPlan()
    kernels = tuple(each.preparation for each in steps)
    return KernelPlan(
        replace(before, kernels=kernels, has_driver=today.revision.config is not None),
        [each.keep for each in steps if each.keep],
        [(each.preparation, each.start) for each in steps if each.start],
        min((each.retry_after for each in steps if each.retry_after), default=None),
    )
