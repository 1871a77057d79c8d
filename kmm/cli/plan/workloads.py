"""What a node's change means for the Pods that use its devices."""

from collections.abc import Iterator

from controllers.state.caches import Caches
from controllers.state.live import live_snapshot
from informers.client import Client
from informers.resource import Key
from informers.transport import ApiError
from kmm.api.core import PODS, Node, Pod
from kmm.cli.plan.model import AffectedPod, Fate
from kmm.rules.node.model import UNCERTAIN
from kmm.rules.rollout import drain, node_upgrade
from kmm.rules.rollout.snapshot import NodeSnapshot


def drained(client: Client, caches: Caches, key: Key, node: Node) -> Iterator[AffectedPod]:
    """Read the node's Pods, and try the eviction of each that its drain would evict."""
    snapshot = live_snapshot(caches, client, node)
    scope = node_upgrade.drain_scope(snapshot, key)
    for pod in drain.users(snapshot.workloads, scope):
        why_not = drain.why_not_evict(pod, scope, None)
        if not why_not:
            yield _try_eviction(client, pod)
        elif scope.evict and why_not not in (drain.STOPPING, UNCERTAIN):
            yield AffectedPod(*pod.metadata.key, Fate.BLOCK, why_not)
        else:
            yield AffectedPod(*pod.metadata.key, Fate.WAIT, why_not)


def awaited(snapshot: NodeSnapshot, key: Key) -> Iterator[AffectedPod]:
    """Outside a drain nothing is evicted, and the driver stays until its users have gone."""
    for user in sorted(snapshot.holders([key, *snapshot.reloaded_with(key)]), key=lambda u: u.pod):
        yield AffectedPod(*user.pod, Fate.WAIT, "it uses a device" if user.certain else UNCERTAIN)


def _try_eviction(client: Client, pod: Pod) -> AffectedPod:
    try:
        client.evict(PODS, pod, dry_run=True)
    except ApiError as error:
        if error.code == 403 and 'resource "pods/eviction"' in str(error):
            detail = "its disruption budgets are unchecked, since you may not evict it"
            return AffectedPod(*pod.metadata.key, Fate.EVICT, detail)
        return AffectedPod(*pod.metadata.key, Fate.BLOCK, str(error))
    return AffectedPod(*pod.metadata.key, Fate.EVICT)
