"""Who must leave a node before its upgrade, and who of them may be evicted."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from informers.resource import Key
from kmm import labels
from kmm.api.core import Pod
from kmm.rules.node.model import UNCERTAIN, DeviceUser
from kmm.rules.rollout.users import Workload
from kmm.rules.text import join_first, truncate

STOPPING = "stopping"


class DrainScope(NamedTuple):
    """Whom an upgrade needs gone: its Module's users, and those of the Modules it interrupts."""

    users: Mapping[Key, DeviceUser] = {}
    whole_node: bool = False
    """The node will be rebooted."""
    evict: bool = False


class Drain(NamedTuple):
    evictions: tuple[Pod, ...] = ()
    waiting_for: str = ""
    """Who is still there, and why. Empty once the node is drained."""
    blocked: bool = False
    """Some Pod is not on its way out."""


def users(workloads: Iterable[Workload], scope: DrainScope) -> list[Pod]:
    pods = (each.pod for each in workloads)
    return [p for p in pods if p.metadata.key in scope.users or _leaves_for_reboot(p, scope)]


def why_not_evict(pod: Pod, scope: DrainScope, tainted_at: datetime | None) -> str:
    """Say why a user is only waited for. Only a Pod that something will replace is evicted."""
    owner, created = pod.metadata.controller, pod.metadata.creation_timestamp
    if pod.metadata.deleting or labels.HEALTH_CHECK in pod.metadata.labels:
        return STOPPING
    user = scope.users.get(pod.metadata.key)
    if user and not user.certain and not _leaves_for_reboot(pod, scope):
        return UNCERTAIN
    if not scope.evict:
        return "still running"
    if owner is None or owner.kind == "Node":
        return "not evicted, since no controller would replace it"
    if tainted_at and created and datetime.fromisoformat(created) > tainted_at:
        return "not evicted, since it came despite the taint and its successor would too"
    return ""


def plan_drain(
    in_use_by: Iterable[Pod],
    scope: DrainScope,
    tainted_at: datetime | None,
    refusals: Mapping[Key, str],
) -> Drain:
    """`refusals` has the answers to the dry runs that failed. One refusal spares all the Pods."""
    evictions, waits = [], dict[str, list[Key]]()
    for pod in in_use_by:
        why = why_not_evict(pod, scope, tainted_at) or refusals.get(pod.metadata.key, "")
        if not why and refusals:
            continue
        if not why:
            evictions.append(pod)
        waits.setdefault(why or STOPPING, []).append(pod.metadata.key)
    causes = (f"{join_first(names)} ({why})" for why, names in sorted(waits.items()))
    return Drain(tuple(evictions), truncate("; ".join(causes)), bool(waits.keys() - {STOPPING}))


def _leaves_for_reboot(pod: Pod, scope: DrainScope) -> bool:
    """The others come back after the boot. They cannot move or, like the manager, may not."""
    owner = pod.metadata.controller
    is_bound = owner is not None and owner.kind in ("DaemonSet", "Node", "NodeModulesConfig")
    return scope.whole_node and not is_bound and labels.SKIP_DRAIN not in pod.metadata.annotations
