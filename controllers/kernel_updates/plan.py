"""The writes for one Module's coming kernels on one node. Pure."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from controllers.runtime.backoff import Failure
from informers.resource import Key
from informers.writes import Action, Create, Delete, Event, Patch, Write
from kmm import labels
from kmm.api.core import NODES, PODS, Node, Pod
from kmm.api.module import MODULES
from kmm.manifests.kernel_check_pod import kernel_check_pod
from kmm.manifests.settings import Settings
from kmm.rules import names, pods
from kmm.rules.coming_kernels import KernelRecord, KernelState, record_of
from kmm.rules.kernel_updates.node_plan import KernelPlan
from kmm.rules.kernel_updates.watchers import WATCHERS, Watcher
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.assignment import encode
from kmm.rules.text import truncate


def plan_pods(
    module: ResolvedModule,
    node: Node,
    wanted: KernelPlan,
    existing: Iterable[Pod],
    settings: Settings,
) -> Iterator[Write]:
    key, node_name = module.key, node.metadata.name
    for preparation, entry in wanted.start:
        assert module.module is not None
        name = names.unique(
            f"kmm-prepare-{node_name}-{key.name}", node_name, key, preparation.content
        )
        pod = kernel_check_pod(entry, name, module.spec.image_repo_secret, settings, node=node_name)
        pod["metadata"]["labels"][labels.PREPARES_KERNEL] = preparation.content
        pod["metadata"]["ownerReferences"] = [MODULES.as_owner(module.module)]
        fields = {"module": str(key), "node": node_name, "image": preparation.image}
        action = Action("prepare kernel", f"the node has installed {preparation.kernel}", fields)
        yield Write(Create(PODS, pod), [key], [action], independent=True)
    for surplus in existing:
        if surplus not in wanted.keep and pods.awaits_deletion(surplus.metadata):
            yield Write(Delete(PODS, surplus), [key], independent=True)


def with_refusals(wanted: KernelPlan, failures: Sequence[Failure]) -> KernelRecord:
    """Show why a kernel's Pod cannot be created."""
    refused = {preparation for preparation, _ in wanted.start if failures}
    kernels = (
        replace(each, state=KernelState.PULL_FAILED, message=truncate(failures[0].message))
        if each in refused and each.state is not KernelState.PREPARED
        else each
        for each in wanted.record.kernels
    )
    return replace(wanted.record, kernels=tuple(kernels))


def plan_watchers(
    module: Key, record: KernelRecord, watchers: Iterable[Watcher]
) -> Iterator[Write]:
    """kured looks for a label on the node's unfinished Pods, and a drain ignores a DaemonSet's."""
    holds = record.held_since is not None and not record.hold_expired
    body = {"metadata": {"labels": {labels.HOLD_REBOOT: "true" if holds else None}}}
    for watcher in watchers:
        # Its successor reports afresh. During a hold it stays, or kured would find a gap.
        if watcher.has_lost_report and not (holds or watcher.metadata.deleting):
            yield Write(Delete(WATCHERS, watcher), [module], independent=True)
        elif watcher.holds_reboot != holds:
            patch = Patch(WATCHERS, watcher, body, if_unchanged=False)
            yield Write(patch, [module], independent=True)


def plan_record(module: ResolvedModule, node: Node, record: KernelRecord) -> Iterator[Write]:
    annotation = labels.coming_kernels(*module.key)
    text = encode(record) if record.kernels else None
    if text != node.metadata.annotations.get(annotation):
        # The annotation has no other writer, so nothing can be lost.
        body = {"metadata": {"annotations": {annotation: text}}}
        actions = list(_actions(module, node, record_of(node, module.key), record))
        yield Write(Patch(NODES, node, body, if_unchanged=False), [module.key], actions)


def _actions(
    module: ResolvedModule, node: Node, old: KernelRecord, new: KernelRecord
) -> Iterator[Action]:
    name, states = node.metadata.name, {each.kernel: each.state for each in old.kernels}
    fields = {"module": str(module.key), "node": name}
    for each in new.kernels:
        is_outcome = each.state.failed or each.state is KernelState.PREPARED
        if is_outcome and each.state is not states.get(each.kernel):
            reason = f"{each.state}: {each.message}".removesuffix(": ")
            yield Action("report coming kernel", reason, fields | {"kernel": each.kernel})
    newest = new.stranding(node)
    if newest and module.module and new.hold_expired and not old.hold_expired:
        message = (
            f"{name} may now be rebooted into {newest.kernel}, for which the Module {module.key}"
            f" has no driver ({newest.state})"
        )
        events = (
            Event(NODES, node, "Warning", "RebootHoldExpired", message),
            Event(MODULES, module.module, "Warning", "RebootHoldExpired", message, routine=True),
        )
        yield Action("end hold", message, fields, events)
    elif newest and new.held_since and not old.held_since:
        yield Action("hold reboot", f"{newest.kernel} has no driver yet", fields)
    elif old.held_since and not new.held_since:
        yield Action("lift hold", "the node's reboot need not wait any more", fields)
