"""When a new node's startup taint is lifted."""

from collections.abc import Iterable

from informers.resource import Key
from kmm.rules.rollout.snapshot import NodeSnapshot


def served_startup_taints(snapshot: NodeSnapshot, modules: Iterable[Key]) -> dict[str, list[Key]]:
    """Return the startup taints to remove, each with the Modules that now serve behind it."""
    on_node = {taint.key for taint in snapshot.node.spec.taints}
    naming: dict[str, list[Key]] = {}
    for key in modules if on_node else ():
        module, plan = snapshot.resolve(key), snapshot.plan(key)
        # A frozen Module has not been given the node yet, though it will be.
        matches = module.own_selector.items() <= snapshot.node.metadata.labels.items()
        selects = plan.selected or plan.awaits_dependency or (module.frozen and matches)
        if module.spec.startup_taint in on_node and selects:
            naming.setdefault(module.spec.startup_taint, []).append(key)
    return {
        taint: keys for taint, keys in naming.items() if all(_serves(snapshot, key) for key in keys)
    }


def _serves(snapshot: NodeSnapshot, key: Key) -> bool:
    """A new node that waits to be a canary runs nothing, and is healthy in that."""
    plan, spec = snapshot.plan(key), snapshot.resolve(key).current(snapshot.node)
    return plan.healthy and (not plan.revision.is_empty or spec.is_empty)
