"""The taints that KMM sets and lifts on a Node, and the annotations that go with them."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from informers.resource import Key
from kmm import labels
from kmm.api.core import Node, Taint
from kmm.rules import taints
from kmm.rules.node.assignment import assignments

_KEEP_AUTOSCALERS_OFF = (labels.DO_NOT_DISRUPT, labels.SCALE_DOWN_DISABLED)


def with_annotations(node: Node, changes: dict[str, str | None]) -> Node:
    """None removes an annotation."""
    merged = {k: v for k, v in (node.metadata.annotations | changes).items() if v is not None}
    return replace(node, metadata=replace(node.metadata, annotations=merged))


def with_upgrade_taint(node: Node, module: Key, *, wanted: bool) -> Node:
    """Set or lift one Module's upgrade taint. Another Module's is left alone."""
    holder = taints.upgraded_by(node)
    if holder not in (None, module) or wanted == (holder == module):
        return node
    others = tuple(each for each in node.spec.taints if not taints.is_upgrade_taint(each))
    ours = (taints.upgrade_taint(module),) if wanted else ()
    return replace(node, spec=replace(node.spec, taints=others + ours))


def with_autoscaler_annotations(node: Node) -> Node:
    """An emptied node is just what autoscalers delete, so ask them not to while it is tainted.

    What the administrator had set is remembered beside ours, and comes back afterwards.
    """
    have = node.metadata.annotations
    if taints.upgraded_by(node) is None:
        if labels.REPLACED_ANNOTATIONS not in have:
            return node
        restored = {name: old for name, old in _replaced(have).items() if have.get(name) == "true"}
        return with_annotations(node, restored | {labels.REPLACED_ANNOTATIONS: None})
    lacking = {name: have.get(name) for name in _KEEP_AUTOSCALERS_OFF if have.get(name) != "true"}
    if not lacking:
        return node
    record = {labels.REPLACED_ANNOTATIONS: msgspec.json.encode(_replaced(have) | lacking).decode()}
    return with_annotations(node, {**dict.fromkeys(lacking, "true"), **record})


def with_taints(node: Node, keys: Iterable[str]) -> Node:
    """Add a NoSchedule taint for each key that the node has none with."""
    have = {taint.key for taint in node.spec.taints}
    more = tuple(Taint(key, "NoSchedule") for key in sorted(keys) if key not in have)
    return replace(node, spec=replace(node.spec, taints=node.spec.taints + more)) if more else node


def with_quarantine(node: Node) -> Node:
    """All Modules share the taint. It is there while one of them has given the node up."""
    if any(each.unhealthy and each.unhealthy.quarantined for each in assignments(node).values()):
        return with_taints(node, [labels.QUARANTINE_TAINT])
    return without_taints(node, [labels.QUARANTINE_TAINT])


def without_taints(node: Node, keys: Iterable[str]) -> Node:
    kept = tuple(taint for taint in node.spec.taints if taint.key not in keys)
    return node if kept == node.spec.taints else replace(node, spec=replace(node.spec, taints=kept))


def _replaced(annotations: dict[str, str]) -> dict[str, str | None]:
    try:
        text = annotations.get(labels.REPLACED_ANNOTATIONS, "{}")
        found = msgspec.json.decode(text, type=dict[str, str | None])
    except msgspec.DecodeError:
        return {}
    return {name: found[name] for name in _KEEP_AUTOSCALERS_OFF if name in found}
