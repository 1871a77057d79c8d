"""Whether a Module should be on a node, and which taints keep it from working there."""

from kmm.api.core import Taint
from kmm.rules import taints
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.assignment import Assignment
from kmm.rules.node.model import ModuleOnNode, Selection, name_users
from kmm.rules.node.node_labels import has_plugin_target, holders
from kmm.rules.rollout.removals import NO_LIMIT, permit_of
from kmm.rules.states import Reason, State


def select(module: ResolvedModule, node: ModuleOnNode, own: Assignment | None) -> Selection:
    have = node.node.metadata.labels
    # What only stays in the kernel until the next boot has been taken from the node already.
    present = bool(node.assignment or node.wanted or has_plugin_target(module.key, have))
    lacking = {key: value for key, value in module.spec.selector.items() if have.get(key) != value}
    # A dependency that is merely down for now does not deselect a node that the Module is on.
    excused = {each.label for each in node.missing} if present else ()
    unmatched = {key: value for key, value in lacking.items() if key not in excused}
    selected = not module.gone and (present if module.frozen else not unmatched)
    untolerated = taints.untolerated(node.node, module.spec.pod_tolerations)

    held, by_edit = None, bool(own and own.selector_hash != module.selector_hash)
    if own and present and not module.gone:
        # These taints were no more tolerated when the node was last given the Module.
        foreign = taints.untolerated(node.node, own.tolerations)
        if lacking and not module.frozen:
            held = _hold_deselection(module, node, own, lacking)
            selected = selected or held is not None
        if selected and not held and not module.frozen and set(untolerated) - set(foreign):
            held, by_edit = _hold_toleration(module, node), True
        if held or module.frozen:
            untolerated = foreign
    return Selection(selected, unmatched, untolerated, _blocking(node, untolerated), held, by_edit)


def hold_removal(
    module: ResolvedModule,
    node: ModuleOnNode,
    cause: str,
    *,
    by_edit: bool,
    only_if_limited: bool = False,
) -> Reason | None:
    """Say why a node that would lose the driver must keep it for now.

    The default limit holds no node whose version label decides, or that another Module takes over.
    """
    if by_edit and module.paused:
        return Reason(State.PAUSED, f"{cause}, and keeps the driver until the rollout is resumed")
    limit = module.policy.max_removals
    is_exempt = module.follows_version_label or node.has_successor or only_if_limited
    is_limited = not is_exempt if limit is None else limit != NO_LIMIT
    is_held = is_limited and not permit_of(node.node, module.key)
    return Reason(State.REMOVAL_HELD, cause) if is_held else None


def _hold_toleration(module: ResolvedModule, node: ModuleOnNode) -> Reason | None:
    """A DaemonSet that no longer tolerates the taint could not keep its plugin there."""
    if held := hold_removal(module, node, "its taint is no longer tolerated", by_edit=True):
        return held
    users = holders(module, node)
    if users or (node.plugins and not node.is_live):
        return Reason(
            State.WAITING_FOR_HOLDERS, name_users(users) or "its Pods have yet to be read"
        )
    return None


def _hold_deselection(
    module: ResolvedModule, node: ModuleOnNode, own: Assignment, lacking: dict[str, str]
) -> Reason | None:
    by_edit = own.selector_hash != module.selector_hash
    # When a dependency leaves, its own guards have agreed, and it waits for this Module to go.
    if lacking.keys() <= module.dependencies.keys() and not by_edit:
        return None
    return hold_removal(module, node, "it no longer matches the selector", by_edit=by_edit)


def _blocking(node: ModuleOnNode, untolerated: list[Taint]) -> list[Taint]:
    """The users of a device need its plugin, and an upgrade that has begun is finished."""
    if node.users:
        return [taint for taint in untolerated if taints.evicts_plugins(taint)]
    if node.reloading:
        return [taint for taint in untolerated if taint.effect == "NoExecute"]
    return untolerated
