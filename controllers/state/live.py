"""Reading a node's Pods from the API server. No watch has other people's: there are too many."""

from controllers.state.caches import Caches
from controllers.state.census import WORKLOAD_PODS, as_workload
from informers.client import Client
from informers.resource import Key
from kmm import labels
from kmm.api.core import Node, Pod
from kmm.api.dra import RESOURCE_CLAIMS
from kmm.rules.rollout.snapshot import NodeSnapshot


def live_snapshot(caches: Caches, client: Client, node: Node) -> NodeSnapshot:
    """Like `Caches.snapshot`, but with the node's Pods and their claims read just now.

    That also finds the users of devices that are not bound to one node.
    """
    name = node.metadata.name
    on_node = list(client.list(WORKLOAD_PODS, fields=f"spec.nodeName={name}"))
    workloads = [as_workload(pod, _dra_drivers(client, pod)) for pod in on_node if not pod.finished]
    ours: dict[str, Pod] = {p.metadata.uid: p for p in caches.pods_on[name] if not p.spec.node_name}
    ours |= {pod.metadata.uid: pod for pod in on_node if labels.MODULE_NAME in pod.metadata.labels}
    return caches.snapshot_with(node, ours.values(), workloads, is_live=True)


def _dra_drivers(client: Client, pod: Pod) -> frozenset[str]:
    keys = (Key(pod.metadata.namespace, name) for name in sorted(pod.claims))
    claims = (client.get(RESOURCE_CLAIMS, key) for key in keys)
    return frozenset(driver for claim in claims if claim for driver in claim.drivers)
