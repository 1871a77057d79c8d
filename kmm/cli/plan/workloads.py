"""What a node's change means for the Pods that use its devices."""

from collections.abc import Iterator

from controllers.state.caches import Caches
from controllers.state.live import live_snapshot
from informers.client import Client
from informers.resource import Key
from informers.transport import ApiError
from kmm.api.core import PODS, Node, Pod
from kmm.cli.plan.model import AffectedPod, Fate
from kmm.rules.rollout import drain, node_upgrade
from kmm.rules.rollout.snapshot import NodeSnapshot


def drained(client: Client, caches: Caches, key: Key, node: Node) -> Iterator[AffectedPod]:
    """Read the node's Pods, and try the eviction of each that its drain would evict."""
    snapshot = live_snapshot(caches, client, node)
    scope = node_upgrade.drain_scope(snapshot, key)
    for pod in drain.users(snapshot.workloads or (), scope):
        why_not = drain.why_not_evict(pod, scope, None)
        if not why_not:
            yield _try_eviction(client, pod)
        elif scope.evict and why_not != "stopping":
            yield AffectedPod(*pod.metadata.key, Fate.BLOCK, why_not)
        else:
            yield AffectedPod(*pod.metadata.key, Fate.WAIT, why_not)


def awaited(snapshot: NodeSnapshot, key: Key) -> Iterator[AffectedPod]:
    """Outside a rollout nothing is evicted, and an unload waits for the Pods that have a claim."""
    modules = (key, *snapshot.reloaded_with(key))
    for pod in sorted({user.pod for each in modules for user in snapshot.view(each).claim_users}):
        yield AffectedPod(*pod, Fate.WAIT, "it has a claim on a device")


def _try_eviction(client: Client, pod: Pod) -> AffectedPod:
    try:
        client.evict(PODS, pod, dry_run=True)
    except ApiError as error:
        if error.code == 403 and 'resource "pods/eviction"' in str(error):
            detail = "its disruption budgets are unchecked, since you may not evict it"
            return AffectedPod(*pod.metadata.key, Fate.EVICT, detail)
        return AffectedPod(*pod.metadata.key, Fate.BLOCK, str(error))
    return AffectedPod(*pod.metadata.key, Fate.EVICT)
