"""Which of a ModuleImagesConfig's Pods still count, and the requests that start and discard one."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

import msgspec

from controllers.images import takeover
from controllers.images.build_inputs import Inputs
from informers.resource import Key, Value
from informers.writes import Create, Delete, Patch, Request, remove_finalizers
from kmm import labels
from kmm.api.core import PODS, Pod
from kmm.api.images import MICS, ImageState, ModuleImagesConfig
from kmm.manifests.image_pods import COMPONENTS, Attempt, ImageRequest
from kmm.rules import names, pods
from kmm.rules.images.jobs import Job, Stage

_MAX_TERMINATING = 2
"""No Pod replaces so many that are still stopping, or deleting each would make them pile up."""


class PodOrigin(Value, frozen=True):
    """What a Pod was made from, as its annotation. It is empty once the Pod is kept as a log."""

    image: str = ""
    recipe: str = ""
    """A hash of the Pod's spec, the Dockerfile and the rebuild trigger."""
    secrets: str = ""
    """A hash of the Secrets' resource versions."""


class CurrentJobs(NamedTuple):
    by_stage: dict[Stage, Job]
    failure_was_edited: bool
    """An edit has outdated a Pod that had failed, so the cause may be mended."""


def config_of(pod: Pod) -> list[Key]:
    meta, owner = pod.metadata, pod.metadata.controller
    if owner:
        for_config = owner.kind in (MICS.kind, takeover.POD_OWNER)
        return [Key(meta.namespace, owner.name)] if for_config else []
    return [pods.module_of(meta)] if set(takeover.FINALIZERS) & set(meta.finalizers) else []


def stage_of(pod: Pod) -> Stage:
    have = pod.metadata.labels
    component = have.get(labels.RESOURCE_TYPE) or have.get("app.kubernetes.io/component")
    return next((stage for stage, each in COMPONENTS.items() if each == component), Stage.PULL)


def origin_of(pod: Pod) -> PodOrigin | None:
    """The Go operator's Pods have none."""
    try:
        return msgspec.json.decode(pod.metadata.annotations.get(labels.APPLIED, ""), type=PodOrigin)
    except msgspec.DecodeError:
        return None


def current_jobs(
    jobs: Sequence[Job],
    config: ModuleImagesConfig,
    request: ImageRequest,
    state: ImageState,
    inputs: Inputs,
) -> CurrentJobs:
    """Pick the image's Pods that were made as they would be made now."""
    by_stage: dict[Stage, Job] = {}
    failure_was_edited = False
    for job in jobs:
        meta, origin = job.pod.metadata, origin_of(job.pod)
        if meta.deleting or (job.stage.makes_image and job.stage not in request.stages):
            continue
        if origin is None:
            if takeover.may_finish(job, request, state):
                by_stage.setdefault(job.stage, job)
            continue
        owner = meta.controller
        if origin.image != request.image.image or not owner or owner.uid != config.metadata.uid:
            continue
        wanted, failed = _origin(request, job.stage, inputs), job.pod.status.phase == "Failed"
        # A rotated Secret is no reason to stop a build that is going well.
        if origin == wanted or (origin.recipe == wanted.recipe and not failed):
            by_stage.setdefault(job.stage, job)
        else:
            failure_was_edited |= failed
    return CurrentJobs(by_stage, failure_was_edited)


def create(
    jobs: Sequence[Job],
    config: ModuleImagesConfig,
    request: ImageRequest,
    stage: Stage,
    inputs: Inputs,
) -> Create | None:
    """Return the request for a stage's Pod, or None while its predecessors are still stopping."""
    pod, origin = request.pod(stage), _origin(request, stage, inputs)
    stopping = [job for job in jobs if job.pod.metadata.deleting and not job.ended]
    if sum(origin_of(job.pod) == origin for job in stopping) >= _MAX_TERMINATING:
        return None
    # After an edit even the pull gets a new name, or the writer would take it for a repeat.
    attempt = _origin(request, (Stage.PULL, *request.stages)[-1], inputs)
    prefix, taken = f"{request.module.name}-{stage}", {job.pod.metadata.name for job in jobs}
    candidates = (names.unique(prefix, config.metadata.uid, attempt, n) for n in itertools.count())
    metadata = pod["metadata"]
    metadata["name"] = next(name for name in candidates if name not in taken)
    metadata["annotations"][labels.APPLIED] = msgspec.json.encode(origin).decode()
    metadata["ownerReferences"] = [MICS.as_owner(config)]
    return Create(PODS, pod)


def discard(job: Job, now: datetime, gc_delay: float) -> Sequence[Request]:
    """Delete a Pod, but leave a finished build or signing for gc_delay seconds, for its log."""
    pod, meta = job.pod, job.pod.metadata
    if gc_delay and job.stage.makes_image and pod.finished and job.age(now) < gc_delay:
        retire = {"metadata": {"annotations": {labels.APPLIED: "{}"}}}
        retired = meta.deleting or origin_of(pod) == PodOrigin()
        return [] if retired else [Patch(PODS, pod, retire, if_unchanged=False)]
    release = remove_finalizers(PODS, pod, *takeover.FINALIZERS)
    # Without a kubelet, nobody would confirm the deletion.
    if pods.awaits_deletion(meta) or (job.node_down and meta.deletion_grace_period_seconds):
        return [*release, Delete(PODS, pod, force=job.node_down)]
    return release


def _origin(request: ImageRequest, stage: Stage, inputs: Inputs) -> PodOrigin:
    request = replace(request, attempt=Attempt())
    name, trigger = request.image.image, request.config.image_rebuild_trigger_generation
    if not stage.makes_image:
        return PodOrigin(name, names.digest(request.pod(stage), trigger))
    # A signing belongs to one build, so its hash covers the build too.
    so_far = [request.pod(each) for each in request.stages[: request.stages.index(stage) + 1]]
    return PodOrigin(name, names.digest(so_far, trigger, inputs.dockerfile), inputs.secrets)
