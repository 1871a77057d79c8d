"""On a managed cluster: tells the hub which kernels and architectures the nodes have."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import structlog

from controllers.runtime.controller import Watch
from controllers.runtime.writer import Writer
from controllers.state.coming_kernels import changed_records
from informers.reflector import UNSERVED_SECONDS
from informers.resource import Key
from informers.store import Store
from informers.writes import Action, Create, Delete, Patch, Write
from kmm import labels
from kmm.api.core import Node
from kmm.api.ocm import CLUSTER_CLAIMS, ClusterClaim
from kmm.rules.coming_kernels import recorded_kernels
from kmm.rules.hub import claims
from kmm.rules.images.kernels import architecture_of

log = structlog.get_logger()

_KEY = Key("", labels.KERNELS_CLAIM)
_GATHER_SECONDS = 0.2


class ClusterClaimsReconciler:
    def __init__(self, nodes: Store[Node], existing: Store[ClusterClaim], writer: Writer) -> None:
        self._nodes = nodes
        self._existing = existing
        self._writer = writer
        self._told_of_missing_crd = False

    def watches(self) -> Iterable[Watch[Any, Key]]:
        return [
            Watch(self._nodes, _if_platform_changed, delay=_GATHER_SECONDS),
            Watch(self._existing, lambda old, new: [_KEY]),
        ]

    def reconcile(self, key: Key) -> float | None:
        if not self._existing.served:
            if not self._told_of_missing_crd:
                log.error(
                    "this cluster serves no ClusterClaim, so no hub can learn its kernels: join it"
                    " to Open Cluster Management (clusteradm join), or unset controller.managed"
                )
            self._told_of_missing_crd = True
            return UNSERVED_SECONDS / 5
        existing = {each.metadata.name: each for each in self._existing.all()}
        return self._writer.apply(key, plan_claims(self._nodes.all(), existing)).requeue()


def plan_claims(nodes: Sequence[Node], existing: Mapping[str, ClusterClaim]) -> list[Write]:
    platforms = {platform for node in nodes if (platform := _platform(node))[0]}
    old = existing.get(labels.KERNELS_CLAIM)
    running = {kernel for kernel, _ in platforms}
    kernels = claims.kernels_value(running, old.spec.value if old else "")
    claimed = set(kernels.split())
    architectures: dict[str, set[str]] = {}
    for kernel, architecture in platforms:
        if architecture and kernel in claimed:
            architectures.setdefault(kernel.removesuffix("+"), set()).add(architecture)
    told = {kernel: tuple(sorted(each)) for kernel, each in architectures.items()}

    reason = "the nodes' kernels or architectures differ from it"
    if left_out := len(running - claimed):
        reason += f"; {left_out} kernels do not fit into its {claims.MAX_VALUE} characters"
    # The architectures go first, so that the hub never hears of a kernel without its own.
    values = {
        labels.ARCHITECTURES_CLAIM: claims.architectures_value(told),
        labels.KERNELS_CLAIM: kernels,
        labels.COMING_KERNELS_CLAIM: _coming(nodes, existing.get(labels.COMING_KERNELS_CLAIM)),
    }
    writes = []
    for name, value in values.items():
        have, spec = existing.get(name), {"spec": {"value": value}}
        # OCM refuses an empty value. A cluster that has lost all its nodes keeps its last claim.
        if value and (have is None or have.spec.value != value):
            create = Create(CLUSTER_CLAIMS, {"metadata": {"name": name}, **spec})
            request = Patch(CLUSTER_CLAIMS, have, spec) if have else create
            action = Action("update claim", reason, {"claim": name})
            writes.append(Write(request, [_KEY], [action], independent=True))
        elif have and not value and name == labels.COMING_KERNELS_CLAIM:
            action = Action("delete claim", "no node has a coming kernel", {"claim": name})
            writes.append(Write(Delete(CLUSTER_CLAIMS, have), [_KEY], [action]))
    return writes


def _coming(nodes: Sequence[Node], old: ClusterClaim | None) -> str:
    architectures: dict[str, set[str]] = {}
    for node in nodes:
        for kernel in recorded_kernels(node):
            architectures.setdefault(kernel, set()).update(filter(None, [architecture_of(node)]))
    return claims.coming_value(architectures, old.spec.value if old else "")


def _platform(node: Node) -> tuple[str, str]:
    return node.status.node_info.kernel_version, architecture_of(node)


def _if_platform_changed(old: Node | None, new: Node | None) -> list[Key]:
    is_same = old and new and _platform(old) == _platform(new) and not changed_records(old, new)
    return [] if is_same else [_KEY]
