"""The writes that start, stop and evict Pods on a node. Pure."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from msgspec import Struct

from controllers.node import actions
from controllers.node.nmc_writes import ConfigWrites
from informers.resource import Key
from informers.writes import (
    Action,
    Create,
    Delete,
    Evict,
    Request,
    Write,
    add_finalizer,
    release,
)
from kmm import labels
from kmm.api.core import PODS, Json, Pod
from kmm.api.nmc import NMCS
from kmm.manifests.check_pod import check_pod
from kmm.manifests.kernel_log_pod import kernel_log_pod
from kmm.manifests.pull_pod import pull_pod
from kmm.manifests.settings import Settings
from kmm.manifests.worker_pod import worker_name, worker_pod
from kmm.rules import pods
from kmm.rules.node.model import NodePlan, StartCheck, StartPull, StartWorker, StopMode, StopPod
from kmm.rules.rollout.node_upgrade import UpgradeStep
from kmm.rules.rollout.snapshot import NodeSnapshot

PAUSES = {StopMode.RETRY: timedelta(seconds=10), StopMode.RECHECK: timedelta(minutes=5)}
"""How long a Pod that has failed stays, from its creation, before another is made."""


class PodWrites(Struct, frozen=True):
    snapshot: NodeSnapshot
    config: ConfigWrites
    settings: Settings
    now: datetime

    def for_steps(self, key: Key, plan: NodePlan) -> Iterator[Write]:
        snapshot, module = self.snapshot, self.snapshot.resolve(key)
        node = snapshot.node.metadata.name
        for step in plan.steps:
            match step:
                case StartWorker(kind, entry, why):
                    secret = module.spec.image_repo_secret
                    pod = worker_pod(kind, entry, snapshot.node, secret, self.settings)
                    image = entry.config.container_image
                    action = actions.action(kind.lower(), why, snapshot, key, image=image)
                    yield self._create(key, pod, action, worker_name(kind, node, key, taken=True))
                case StartPull(images, check, account):
                    leaving = snapshot.reloaded_with(key)
                    pod = pull_pod(
                        module, images, snapshot.node, self.settings, check, leaving, account
                    )
                    named = ", ".join(each.image or self.settings.worker_image for each in images)
                    why = "nothing is stopped before its successor is on the node"
                    action = actions.action("pull", why, snapshot, key, image=named)
                    other_name = "" if account else worker_name("Pull", node, key, taken=True)
                    yield self._create(key, pod, action, other_name)
                case StartCheck(name):
                    yield from self._check(key, name, pods.AT_STARTUP)
                case StopPod() if self._due_at(step) is None:
                    yield from self._stop(key, step)

    def for_upgrade(self, key: Key, step: UpgradeStep) -> Iterator[Write]:
        snapshot, module = self.snapshot, self.snapshot.resolve(key)
        for spent in step.spent_checks:
            if pods.awaits_deletion(spent.metadata):
                has_ended = pods.exit_of(spent) is not None
                over = StopPod(spent, StopMode.DELETE, "the check is over", has_ended)
                yield from self._stop(key, over)
        if step.check_to_start:
            yield from self._check(key, step.check_to_start)
        if step.log_reader_to_start and (entry := snapshot.plan(key).wanted):
            name, secret = step.log_reader_to_start, module.spec.image_repo_secret
            pod = kernel_log_pod(entry, snapshot.node, name, secret, self.settings)
            why = "an oops would fail the driver, and make its unload unsafe"
            yield self._create(key, pod, actions.action("read kernel log", why, snapshot, key))
        for user in step.evictions:
            action = actions.eviction(snapshot, key, user)
            yield Write(Evict(PODS, user), [key], [action], independent=True)

    def retry_at(self, plan: NodePlan) -> datetime | None:
        """Return when a rejected Pod of the plan is due to be replaced."""
        stops = (step for step in plan.steps if isinstance(step, StopPod))
        return min(filter(None, map(self._due_at, stops)), default=None)

    def _due_at(self, step: StopPod) -> datetime | None:
        created, pause = step.pod.metadata.creation_timestamp, PAUSES.get(step.mode)
        if pause is None or created is None:
            return None
        due = datetime.fromisoformat(created) + pause
        # The server's clock may be ahead of ours, and must not prolong the pause.
        return due if self.now < due <= self.now + pause else None

    def _check(self, key: Key, name: str, occasion: str = "") -> Iterator[Write]:
        snapshot, spec = self.snapshot, self.snapshot.resolve(key).spec
        if check := spec.upgrade_policy.health_check:
            pod = check_pod(key, spec, check, name, snapshot.node.metadata.name, occasion)
            why, image = "the plugin is ready", check.container.image
            yield self._create(key, pod, actions.action("check", why, snapshot, key, image=image))

    def _create(self, key: Key, pod: Json, action: Action, name_if_taken: str = "") -> Write:
        if nmc := self.snapshot.nmc:
            pod = pod | {"metadata": pod["metadata"] | {"ownerReferences": [NMCS.as_owner(nmc)]}}
        return Write(Create(PODS, pod, self.config.creation, name_if_taken), [key], [action])

    def _stop(self, key: Key, step: StopPod) -> Iterator[Write]:
        pod = step.pod
        requests: list[Request]
        if step.mode is StopMode.CANCEL:
            requests = [*add_finalizer(PODS, pod, labels.WORKER_FINALIZER), Delete(PODS, pod)]
        elif step.mode is StopMode.ABANDON:
            requests = removal(pod, force=True)
        else:
            # The kubelet takes seconds to confirm an exit, and the next Pod needs the name.
            requests = removal(pod, force=step.finished and not pod.metadata.deleting)
        verb = "cancel" if step.mode is StopMode.CANCEL else "delete Pod"
        action = actions.action(verb, step.why, self.snapshot, key, pod=pod.metadata.name)
        for request in requests:
            # Clearing away a Pod that has done its work is not worth a log line.
            told = request is requests[-1] and not (
                step.finished or pod.status.phase == "Succeeded"
            )
            yield Write(request, [key], [action] if told else [])


def removal(pod: Pod, *, force: bool) -> list[Request]:
    """Return the requests that make one of our Pods go."""
    deletion = (
        [Delete(PODS, pod, force=force)] if force or pods.awaits_deletion(pod.metadata) else []
    )
    return [*deletion, *release(PODS, pod, labels.WORKER_FINALIZER)]
