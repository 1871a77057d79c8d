"""Preparing one coming kernel on one node: its image is made, pulled and checked.

The Pod that pulls and checks stays once it has finished, because a kubelet collects no image that a
container still refers to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from kmm import labels
from kmm.api.core import Node, Pod
from kmm.api.images import ImageSpec
from kmm.api.nmc import Entry
from kmm.rules import names, pods, taints
from kmm.rules.coming_kernels import KernelState, Preparation
from kmm.rules.images.jobs import Job, Stage
from kmm.rules.images.pulls import Outcome, first_pull
from kmm.rules.kernel_updates.next_boot import NextBoot, next_boot
from kmm.rules.module import kernel_check
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NodeRevision
from kmm.rules.node.model import ModuleOnNode
from kmm.rules.node.workers import unbuilt
from kmm.rules.rollout.turns import is_marked_for_removal
from kmm.rules.states import State, node_down, node_pressure
from kmm.rules.text import truncate

RETRY_SECONDS = 300
"""How long a Pod that could not finish its check stays before another is tried."""
_DRAINED = "its Pod was removed, and the node is cordoned or tainted"
_VERDICTS = (KernelState.PREPARED, KernelState.PULL_FAILED, KernelState.CHECK_FAILED)


class Step(NamedTuple):
    preparation: Preparation
    keep: Pod | None = None
    """Every other Pod for this kernel is deleted."""
    start: Entry | None = None
    """What a new Pod is to pull and check."""
    retry_after: float | None = None


@dataclass(frozen=True)
class Preparer:
    module: ResolvedModule
    node: ModuleOnNode
    own_pods: Sequence[Pod]
    now: datetime
    managed: bool = False
    """The cluster is a spoke, whose images a hub makes."""

    def step(self, kernel: str, before: Preparation | None) -> Step:
        """If what the node gets at its boot fails there, what a rollout brings next may serve.

        Otherwise an edit that mends the driver for this kernel could wait for ever for its canary,
        which may need the very reboot that is held.
        """
        boot = next_boot(self.module, self.node, kernel)
        if not boot.revisions:
            return Step(self._without_revision(kernel, boot))
        first, *later = (self._prepare(kernel, each, before) for each in boot.revisions)
        has_moved_on = later and before and before.content == later[0].preparation.content
        return later[0] if later and (has_moved_on or first.preparation.state.failed) else first

    def pod_of(self, preparation: Preparation) -> Pod | None:
        own = (
            p
            for p in self.own_pods
            if p.metadata.labels[labels.PREPARES_KERNEL] == preparation.content
        )
        return next(own, None)

    def _without_revision(self, kernel: str, boot: NextBoot) -> Preparation:
        if kernel in self.module.snapshot.container.kernels_awaiting_images:
            return Preparation(kernel, KernelState.WAITING_FOR_IMAGE, "the hub has no image yet")
        if boot.reason and boot.reason.state is State.NO_KERNEL_MAPPING:
            return Preparation(kernel, KernelState.NO_KERNEL_MAPPING, boot.reason.detail)
        why = boot.reason.detail if boot.reason else ""
        why = why or "the revision that the node keeps has no mapping for it"
        return Preparation(kernel, KernelState.NO_REVISION, why)

    def _prepare(self, kernel: str, revision: NodeRevision, before: Preparation | None) -> Step:
        entry = self.module.entry(revision)
        assert entry is not None
        rebuild = self.module.spec.image_rebuild_trigger_generation
        fresh = Preparation(
            kernel,
            KernelState.PULLING,
            driver=revision.id.driver,
            image=entry.config.container_image,
            content=names.digest(entry.config, rebuild),
        )
        known = fresh
        if before and before.content == fresh.content and before.state in _VERDICTS:
            # A verdict stands while a new Pod repeats the check, or the hold would come and go.
            known = replace(before, driver=fresh.driver)
        pod, image = self.pod_of(fresh), self.module.image_of(entry, self.node.node)
        has_verdict = known is not fresh
        if image and (lacking := self._lacking(image, is_tried=has_verdict or pod is not None)):
            return Step(replace(fresh, state=lacking[0], message=lacking[1]))
        if pod:
            return self._follow(fresh, known, pod)
        had_pod = has_verdict or before in (fresh, _waiting_for_node(fresh, _DRAINED))
        if obstacle := self._obstacle(had_pod):
            return Step(known if has_verdict else _waiting_for_node(fresh, obstacle))
        return Step(known, start=entry)

    def _lacking(self, image: ImageSpec, *, is_tried: bool) -> tuple[KernelState, str] | None:
        """Say why no node should try to pull the image yet."""
        if (image.build or image.sign) and (reason := unbuilt(self.module, image)):
            if reason.state.failed:
                return KernelState.IMAGE_FAILED, f"{image.image} could not be made"
            return KernelState.WAITING_FOR_IMAGE, f"{image.image} is being made"
        loader = self.module.spec.module_loader
        if is_tried or (loader and loader.container.image_pull_policy == "Never"):
            return None
        # One Pod waits for a prebuilt image on behalf of all nodes.
        state = next((each for each in self.module.images if each.image == image.image), None)
        if state is None or not (state.status or state.message):
            return KernelState.WAITING_FOR_IMAGE, f"{image.image} is being looked for"
        if state.status == "DoesNotExist" and self.managed:
            return KernelState.WAITING_FOR_IMAGE, f"the hub has not pushed {image.image}"
        if state.status == "DoesNotExist":
            return KernelState.IMAGE_FAILED, f"{image.image} does not exist"
        return None

    def _follow(self, fresh: Preparation, known: Preparation, pod: Pod) -> Step:
        job = Job(Stage.PULL, pod)
        if _may_have_lost_its_image(self.node.node, pod):
            why = "the kubelet may have removed the image under DiskPressure"
            return Step(_waiting_for_node(fresh, why))
        status, message = kernel_check.result_of(pod, self.now)
        if pod.metadata.deleting or status == "InProgress":
            return Step(known, keep=pod)
        if status == "Success":
            return Step(replace(fresh, state=KernelState.PREPARED, message=message), keep=pod)

        pull = first_pull(pod)
        if pull.outcome is Outcome.BACKING_OFF and known.state is KernelState.PULL_FAILED:
            failed = known
        elif pull.outcome is Outcome.PULLED:
            failed = replace(fresh, state=KernelState.CHECK_FAILED, message=message)
        else:
            cause = truncate(pull.cause) or pods.failure_message(pod)
            failed = replace(fresh, state=KernelState.PULL_FAILED, message=cause)
        # A finding is final. The kubelet retries a pull, but not a Pod that it has rejected.
        if pod.status.phase != "Failed" and not self._is_outdated(pod, failed):
            return Step(failed, keep=pod)
        left = RETRY_SECONDS - job.age(self.now) if pod.status.phase == "Failed" else 0
        return Step(failed, keep=pod, retry_after=left) if left > 0 else Step(failed)

    def _is_outdated(self, pod: Pod, failed: Preparation) -> bool:
        """Whether an edit has given the Module other credentials than a failing pull has."""
        spec, secret = self.module.spec, self.module.spec.image_repo_secret
        lacks_secret = secret and secret.name and secret not in pod.spec.image_pull_secrets
        has_changed = lacks_secret or pod.spec.service_account_name != spec.service_account
        return bool(has_changed) and failed.state is KernelState.PULL_FAILED

    def _obstacle(self, had_pod: bool) -> str:
        """Say why no Pod should start on the node now."""
        node = self.node.node
        if unfit := node_down(node) or node_pressure(node):
            return unfit.detail
        tainted = taints.untolerated(node, self.module.spec.pod_tolerations)
        is_drained = node.spec.unschedulable or taints.upgraded_by(node)
        # A Pod that a drain has taken must not come back, or the drain might never end.
        return (
            _DRAINED if had_pod and (tainted or is_drained or is_marked_for_removal(node)) else ""
        )


def _waiting_for_node(preparation: Preparation, why: str) -> Preparation:
    return replace(preparation, state=KernelState.WAITING_FOR_NODE, message=why)


def _may_have_lost_its_image(node: Node, pod: Pod) -> bool:
    """Under DiskPressure a kubelet removes the containers of finished Pods, and then their images.

    Both times are the node's own.
    """
    ends = (each.state.terminated for each in pod.containers)
    finished = max((each.finished_at or "" for each in ends if each), default="")
    return bool(finished and pod.finished) and any(
        each.status == "True"
        or (each.status == "False" and (each.last_transition_time or "") > finished)
        for each in node.status.conditions
        if each.type == "DiskPressure"
    )
