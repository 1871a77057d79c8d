"""When a node's startup taint is lifted, and when it returns."""

from collections.abc import Iterable

from informers.resource import Key
from kmm.api.core import Node, Taint
from kmm.api.module import ModuleSpec
from kmm.rules import taints
from kmm.rules.node.assignment import StartupTaint, assignments
from kmm.rules.rollout.snapshot import NodeSnapshot


def returning(snapshot: NodeSnapshot, before: Node, after: Node) -> dict[str, Key]:
    """Return the startup taints to set, since the assignments note another boot, by whose it is."""
    had, has = _noted(before), _noted(after)
    booted = [key for key in has if has[key].has_returned and has[key] != had.get(key)]
    if taints.upgraded_by(before):
        # The boot was some time ago, and the upgrade taint has kept work off since.
        booted = [key for key in booted if not _needs_no_more_proof(snapshot, key)]
    if not booted:
        return {}
    # The taint must not keep out a Module that this or another startup taint waits for.
    awaited = list(has)
    for key in awaited:
        needed = {each.module for each in snapshot.resolve(key).dependencies.values()}
        awaited.extend(needed.difference(awaited))
    specs = [snapshot.resolve(key).spec for key in awaited]
    return {has[k].key: k for k in booted if all(_tolerates(spec, has[k].key) for spec in specs)}


def _needs_no_more_proof(snapshot: NodeSnapshot, key: Key) -> bool:
    return _serves(snapshot, key) and snapshot.resolve(key).policy.health_check is None


def abandoned(before: Node, after: Node) -> set[str]:
    """Return those that we have put back for a Module which no longer waits behind them."""
    returned = {each.key for each in _noted(before).values() if each.has_returned}
    return returned - {each.key for each in _noted(after).values()}


def _noted(node: Node) -> dict[Key, StartupTaint]:
    return {key: its.startup_taint for key, its in assignments(node).items() if its.startup_taint}


def _tolerates(spec: ModuleSpec, key: str) -> bool:
    return any(taints.tolerates(each, Taint(key, "NoSchedule")) for each in spec.pod_tolerations)


def served(snapshot: NodeSnapshot, modules: Iterable[Key]) -> dict[str, list[Key]]:
    """Return the startup taints to remove, each with the Modules that now serve behind it."""
    on_node = {taint.key for taint in snapshot.node.spec.taints}
    naming: dict[str, list[Key]] = {}
    for key in modules if on_node else ():
        module, plan = snapshot.resolve(key), snapshot.plan(key)
        # A frozen Module may not have been given the node yet, though it will be.
        matches = module.own_selector.items() <= snapshot.node.metadata.labels.items()
        selects = plan.selected or plan.awaits_dependency or (module.frozen and matches)
        if module.spec.startup_taint in on_node and selects:
            naming.setdefault(module.spec.startup_taint, []).append(key)
    return {
        taint: keys for taint, keys in naming.items() if all(_serves(snapshot, key) for key in keys)
    }


def _serves(snapshot: NodeSnapshot, key: Key) -> bool:
    """A new node that waits to be a canary runs nothing, and is healthy in that."""
    module, plan = snapshot.resolve(key), snapshot.plan(key)
    needs_nothing = module.current(snapshot.node).is_empty and not module.frozen
    assignment = plan.decision.assignment
    is_on_trial = assignment is not None and assignment.is_committed
    return plan.healthy and not is_on_trial and (not plan.revision.is_empty or needs_nothing)
