"""Plans the writes for one ModuleImagesConfig: its new Pods, then its status and the clean-up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from msgspec.structs import replace

from controllers.images import pods, proxy_secret
from controllers.images.build_inputs import Inputs
from controllers.images.requesters import Requester
from controllers.runtime.backoff import Failure
from controllers.runtime.writer import Outcome
from informers.resource import Key
from informers.writes import Action, Delete, Event, Patch, Write
from kmm import labels
from kmm.api.core import PODS, Secret
from kmm.api.images import MICS, ImageState, MicStatus, ModuleImagesConfig
from kmm.manifests.image_pods import ImageRequest
from kmm.rules.images import image_configs, proxy, pulls
from kmm.rules.images.jobs import Job, Stage
from kmm.rules.images.pipeline import ImageSnapshot, NextStep, is_settled
from kmm.rules.secrets import hide_secrets
from kmm.rules.text import truncate


class Image(NamedTuple):
    request: ImageRequest
    inputs: Inputs
    snapshot: ImageSnapshot
    step: NextStep

    @property
    def subject(self) -> Key:
        """Its Pods are created on behalf of this key, so that a failure stops no other image."""
        return Key(self.request.namespace, self.request.image.image)

    @property
    def proxy_logins(self) -> dict[str, str]:
        """What the Pod that is about to start takes from the proxy's Secret."""
        if not self.step.starts_builder:
            return {}
        login = self.request.attempt.login
        return self.request.proxy_logins | ({login.key: login.config} if login else {})

    def quote(self, failure: Failure) -> str:
        """An admission webhook may quote the Secret that it refuses."""
        login = self.request.attempt.login
        secrets = [*proxy.credentials(self.request.proxy_logins.values())]
        return hide_secrets(failure.message, secrets + ([login.config.encode()] if login else []))

    @property
    def is_to_be_made(self) -> bool:
        return bool(self.request.stages) and not is_settled(self.request.image, self.step.state)


@dataclass(frozen=True)
class ConfigSnapshot:
    config: ModuleImagesConfig
    requester: Requester
    images: Sequence[Image]
    jobs: Sequence[Job]
    """All its Pods, outdated ones too."""
    now: datetime
    proxy_secret: Secret | None = None
    """It is read only when a Pod that needs it is about to start."""


def plan_new_pods(snapshot: ConfigSnapshot) -> list[Write]:
    logins = {image.subject: image.proxy_logins for image in snapshot.images if image.proxy_logins}
    writes = proxy_secret.provide(snapshot.proxy_secret, snapshot.config, logins)
    for image in snapshot.images:
        stage = image.step.start
        if stage and stage.makes_image and snapshot.requester.config_is_inherited:
            continue  # The Pod could run on another architecture than the image is for.
        if stage and (
            create := pods.create(
                snapshot.jobs, snapshot.config, image.request, stage, image.inputs
            )
        ):
            writes.append(Write(create, [image.subject], [_starting(snapshot, image, stage)]))
    return writes


def plan_bookkeeping(snapshot: ConfigSnapshot, new_pods: Outcome, gc_delay: float) -> list[Write]:
    """A Pod is the only record of its result, so it is discarded after the status is written."""
    key = snapshot.config.metadata.key
    kept = {
        job.pod.metadata.uid
        for image in snapshot.images
        for stage, job in image.snapshot.jobs.items()
        if stage in image.step.keep
    }
    spent = [job for job in snapshot.jobs if job.pod.metadata.uid not in kept]
    return [
        *_write_status(snapshot, new_pods),
        *_announce_outcomes(snapshot),
        *plan_discards(key, spent, snapshot.now, gc_delay),
    ]


def plan_discards(key: Key, jobs: Sequence[Job], now: datetime, gc_delay: float) -> list[Write]:
    writes = []
    for job in jobs:
        for request in pods.discard(job, now, gc_delay):
            meta, actions = job.pod.metadata, []
            if isinstance(request, Delete) and job.stage.makes_image and not job.ended:
                origin = pods.origin_of(job.pod) or pods.PodOrigin()
                module = Key(meta.namespace, meta.labels.get(labels.MODULE_NAME, key.name))
                fields = {"module": str(module), "image": origin.image, "pod": meta.name}
                reason = "it is stuck, outdated or no longer needed"
                actions.append(Action(f"cancel {job.stage}", reason, fields))
            writes.append(Write(request, [key], actions, independent=True))
    return writes


def failures_to_report(snapshot: ConfigSnapshot, new_pods: Outcome) -> list[Failure]:
    """Return the failures that no node's wait shows, as nodes wait only for an image to be made."""
    return [
        Failure(failure.subjects, image.quote(failure))
        for image in snapshot.images
        for failure in new_pods.failures
        if image.subject in failure.subjects and not image.is_to_be_made
    ]


def _write_status(snapshot: ConfigSnapshot, new_pods: Outcome) -> Iterator[Write]:
    config = snapshot.config
    states = tuple(_state(image, new_pods) for image in snapshot.images)
    trigger = config.spec.image_rebuild_trigger_generation
    earlier = image_configs.earlier_images(config)
    if _content(MicStatus(states, trigger, earlier)) != _content(config.status):
        status = {
            "imagesStates": states,
            "imageRebuildTriggerGeneration": trigger,
            "earlierImages": earlier or None,
        }
        yield Write(Patch(MICS, config, {"status": status}, status=True), [config.metadata.key])


def _state(image: Image, new_pods: Outcome) -> ImageState:
    """Return the image's next state, which quotes a failure to create its Pod."""
    state = image.step.state
    if is_settled(image.request.image, state):
        return state
    for failure in new_pods.failures:
        if image.subject in failure.subjects:
            return replace(state, message=truncate(image.quote(failure)))
    if image.subject in new_pods.unfinished:
        # After a restart, a failure that goes on must not look mended until it is noticed again.
        return replace(state, message=image.snapshot.state.message)
    return state


def _content(status: MicStatus) -> object:
    """The order of the entries does not count, and nor does an entry that says nothing."""
    said = {
        state
        for state in status.images_states
        if state.status or state.message or state.retries or state.unsigned or state.built_for
    }
    return said, status.image_rebuild_trigger_generation, status.earlier_images


def _announce_outcomes(snapshot: ConfigSnapshot) -> Iterator[Write]:
    """Announce each Pod's outcome once. An annotation remembers that, across restarts too."""
    for image in snapshot.images:
        for job in image.snapshot.jobs.values():
            action = _outcome(snapshot, image, job)
            if action and job.pod.metadata.annotations.get(labels.OUTCOME_REPORTED) != action.name:
                body = {"metadata": {"annotations": {labels.OUTCOME_REPORTED: action.name}}}
                patch = Patch(PODS, job.pod, body, if_unchanged=False)
                yield Write(patch, [snapshot.config.metadata.key], [action], independent=True)


def _starting(snapshot: ConfigSnapshot, image: Image, stage: Stage) -> Action:
    state, fields = image.snapshot.state, _fields(image)
    if not stage.makes_image:
        if stage is Stage.CHECK or image.snapshot.worker_cannot_pull:
            reason = "a node was told that the image does not exist"
        else:
            reason = "a preflight needs it" if image.request.for_preflight else "a node needs it"
        return Action("look for image" if stage is Stage.PULL else "ask registry", reason, fields)
    if stage is not image.request.stages[0]:
        reason = "its build has succeeded"
    elif image.step.state.unsigned:
        reason = "the registry holds it unsigned"
    else:
        reason = "the last attempt failed" if state.retries else "the registry lacks it"
    message = f"started to {stage} {_describe(image)}"
    events = _events(snapshot, "Normal", f"{stage.title()}Created", message)
    return Action(stage.value, reason, fields, events)


def _outcome(snapshot: ConfigSnapshot, image: Image, job: Job) -> Action | None:
    """A failure's cause is left to the status, as a build's log may show what it should not."""
    stage, name = job.stage, job.pod.metadata.name
    fields = _fields(image) | {"pod": name}
    if stage is Stage.CHECK and job.answer is pulls.Outcome.PULLED:
        reason = "the registry has it, though a node cannot pull it; check the node's mirrors"
        message = f"{image.request.image.image} is not made again: {reason}"
        events = _events(snapshot, "Warning", "ImageNotPullable", message)
        return Action("keep image", reason, fields, events)
    if stage.makes_image and job.succeeded:
        message = f"the {stage} Pod has finished {_describe(image)}"
        events = _events(snapshot, "Normal", f"{stage.title()}Succeeded", message)
        return Action(f"{stage} succeeded", "its Pod has succeeded", fields, events)
    if stage.makes_image and job.failure(snapshot.now):
        message = f"could not {stage} {_describe(image)}; the status has the cause"
        events = _events(snapshot, "Warning", f"{stage.title()}Failed", message)
        return Action(f"{stage} failed", "its Pod has failed or cannot run", fields, events)
    return None


def _fields(image: Image) -> dict[str, object]:
    spec = image.request.image
    return {
        "module": str(image.request.module),
        "image": spec.image,
        "kernel": spec.kernel_version,
        "architecture": spec.architecture,
    }


def _describe(image: Image) -> str:
    spec, purpose = image.request.image, " in a preflight" if image.request.for_preflight else ""
    return truncate(f"{spec.image} for kernel {spec.kernel_version}{purpose}")


def _events(
    snapshot: ConfigSnapshot, kind: Literal["Normal", "Warning"], reason: str, message: str
) -> list[Event]:
    resource, obj = snapshot.requester.resource, snapshot.requester.obj
    return [Event(resource, obj, kind, reason, message)] if obj else []
