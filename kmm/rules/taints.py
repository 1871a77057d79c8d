"""Which taints keep a Module from a node, and the taint of a node that is being upgraded."""

from collections.abc import Iterable

from informers.resource import Key
from kmm import labels
from kmm.api.core import Node, Taint, Toleration

PRESSURE = tuple(
    Toleration(f"node.kubernetes.io/{resource}-pressure", "Exists", effect="NoSchedule")
    for resource in ("disk", "memory", "pid")
)
UPGRADING = Toleration(labels.UPGRADING_TAINT, "Exists", effect="NoSchedule")
QUARANTINED = Toleration(labels.QUARANTINE_TAINT, "Exists", effect="NoSchedule")
ALWAYS_TOLERATED = (*PRESSURE, UPGRADING, QUARANTINED)
NO_SCHEDULE = Toleration(operator="Exists", effect="NoSchedule")
EVERYTHING = Toleration(operator="Exists")
# The DaemonSet controller adds tolerations for these to every Pod.
_DAEMON_SETS_STAY = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


def tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )


def untolerated(node: Node, tolerations: Iterable[Toleration]) -> list[Taint]:
    return [
        taint
        for taint in node.spec.taints
        if taint.effect != "PreferNoSchedule"
        and not any(tolerates(each, taint) for each in (*tolerations, *ALWAYS_TOLERATED))
    ]


def evicts_plugins(taint: Taint) -> bool:
    return taint.effect == "NoExecute" and taint.key not in _DAEMON_SETS_STAY


def bars_plugins(taint: Taint) -> bool:
    """Whether it lets a plugin run on, but not start again. Kubernetes' own are no lasting bar."""
    return taint.effect == "NoSchedule" and not taint.key.startswith("node.kubernetes.io/")


def describe(taint: Taint) -> str:
    return f"{taint.key}{'=' if taint.value else ''}{taint.value}:{taint.effect}"


def upgrade_taint(module: Key) -> Taint:
    return Taint(labels.UPGRADING_TAINT, "NoSchedule", f"{module.namespace}.{module.name}")


def is_upgrade_taint(taint: Taint) -> bool:
    return taint.key == labels.UPGRADING_TAINT and taint.effect == "NoSchedule"


def upgraded_by(node: Node) -> Key | None:
    """Return the Module that holds the node's upgrade taint. Only one can at a time."""
    for taint in filter(is_upgrade_taint, node.spec.taints):
        namespace, _, name = taint.value.partition(".")
        return Key(namespace, name)
    return None
