"""Reading other people's Pods from the API server. No cache has them: there are too many."""

from collections.abc import Collection

from controllers.state.caches import Caches
from informers.client import Client
from informers.resource import Key, Resource, Value
from kmm import labels
from kmm.api.core import PODS, Node, Pod, PodSpec
from kmm.api.dra import RESOURCE_CLAIMS
from kmm.rules.node.model import DeviceUser
from kmm.rules.rollout.drain import Workload
from kmm.rules.rollout.snapshot import NodeSnapshot


class _Resources(Value, frozen=True):
    limits: dict[str, str] = {}


class _Container(Value, frozen=True):
    resources: _Resources = _Resources()


class _SpecWithLimits(PodSpec, frozen=True):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()


class _PodWithLimits(Pod, frozen=True):
    spec: _SpecWithLimits = _SpecWithLimits()

    @property
    def extended_resources(self) -> frozenset[str]:
        """An extended resource always has a limit, equal to its request."""
        containers = self.spec.containers + self.spec.init_containers
        limits = (each for container in containers for each in container.resources.limits.items())
        return frozenset(name for name, amount in limits if "/" in name and amount != "0")


_PODS = Resource(PODS.group, PODS.versions, PODS.kind, PODS.plural, _PodWithLimits)


def live_snapshot(caches: Caches, client: Client, node: Node) -> NodeSnapshot:
    """Like `Caches.snapshot`, but with the node's Pods and their claims read just now.

    That also finds the users of devices that are not bound to one node.
    """
    name = node.metadata.name
    on_node = list(client.list(_PODS, fields=f"spec.nodeName={name}"))
    workloads = [
        Workload(pod, pod.extended_resources, _dra_drivers(client, pod))
        for pod in on_node
        if not pod.finished
    ]
    users: dict[str, list[DeviceUser]] = {}
    for workload in workloads:
        running = any(container.state.running for container in workload.pod.containers)
        for driver in workload.dra_drivers:
            users.setdefault(driver, []).append(DeviceUser(workload.pod.metadata.key, running))
    ours: dict[str, Pod] = {p.metadata.uid: p for p in caches.pods_on[name] if not p.spec.node_name}
    ours |= {pod.metadata.uid: pod for pod in on_node if labels.MODULE_NAME in pod.metadata.labels}
    return caches.snapshot_with(node, ours.values(), users, workloads)


def nodes_requesting(client: Client, resource_names: Collection[str]) -> set[str]:
    """List every running Pod of the cluster, a page at a time, keeping none."""
    unfinished = client.list(_PODS, fields="status.phase!=Succeeded,status.phase!=Failed")
    users = (pod for pod in unfinished if not pod.extended_resources.isdisjoint(resource_names))
    return {pod.spec.node_name for pod in users}


def _dra_drivers(client: Client, pod: Pod) -> frozenset[str]:
    keys = (Key(pod.metadata.namespace, name) for name in sorted(pod.claims))
    claims = (client.get(RESOURCE_CLAIMS, key) for key in keys)
    return frozenset(driver for claim in claims if claim for driver in claim.drivers)
