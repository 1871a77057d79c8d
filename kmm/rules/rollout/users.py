"""Which of a node's Pods use a Module's devices. Every way of taking a driver asks this."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from kmm import labels
from kmm.api.core import Pod
from kmm.rules import names, pods
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.model import DeviceUser


@dataclass(frozen=True, slots=True)
class Workload:
    """A Pod on the node that has not finished, with the devices that it uses."""

    pod: Pod
    resources: frozenset[str] = frozenset()
    """The extended resources that it requests."""
    dra_drivers: frozenset[str] = frozenset()
    """The drivers whose devices are allocated to it."""
    node_labels: frozenset[str] = frozenset()
    """If it is a DaemonSet's: the labels without which that takes it off the node."""


def users_of(
    module: ResolvedModule,
    workloads: Iterable[Workload],
    dra_drivers: Collection[str],
    resources: Collection[str],
    others: Collection[str] | None,
) -> Iterator[DeviceUser]:
    """`resources` are known to be the device plugin's, and `others` known not to be.

    Any further extended resource may be, unless `others` is None.
    """
    gates = {
        labels.ready(*module.key),
        labels.version_ready(*module.key),
        *(labels.plugin_ready(*module.key, role) for role in names.ROLES),
    }
    for each in workloads:
        pod, selector = each.pod, module.pod_selector
        is_ours = pods.module_of(pod.metadata) == module.key
        is_named = selector is not None and not is_ours and selector.matches(pod.metadata.labels)
        has_device = each.dra_drivers.intersection(dra_drivers) or each.resources & {*resources}
        is_certain = bool(is_named or has_device)
        if is_certain or (others is not None and each.resources.difference(others)):
            running = any(container.state.running for container in pod.containers)
            yield DeviceUser(pod.metadata.key, running, is_certain, bool(each.node_labels & gates))
