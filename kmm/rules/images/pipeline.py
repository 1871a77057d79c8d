"""Decides the next step for one image: pull, check, build or sign.

An image is made only when a node cannot pull it and the registry itself confirms that it is
missing. A retry discards the Pod that failed and starts over with a pull, so an image that somebody
else has pushed in the meantime is not made again.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from kmm.api.images import BuiltFor, ImageSpec, ImageState, Presence
from kmm.rules.images import distributions, tags
from kmm.rules.images.jobs import Job, Stage, making_stages
from kmm.rules.images.pulls import Outcome, says_absent

FIRST_RETRY_SECONDS = 10
LAST_RETRY_SECONDS = 600
STILL_MISSING_SECONDS = 300
"""For so long after an image was found missing, a build Pod that is deleted is simply replaced."""
BEING_MADE = ("NeedsBuilding", "NeedsSigning")
UNSIGNED = "-unsigned-"
"""Part of the tag of a build that is still to be signed."""


@dataclass(frozen=True, slots=True)
class ImageSnapshot:
    spec: ImageSpec
    state: ImageState
    jobs: Mapping[Stage, Job]
    """The image's Pods, without those that an edit has outdated."""
    now: datetime
    push: bool = True
    missing_inputs: str = ""
    """What the build or the signing needs and does not have, such as a Secret."""
    worker_cannot_pull: bool = False
    """A worker's pull was answered with "not found"."""
    being_made_elsewhere: bool = False
    """Another config of the namespace is making the same image."""
    built_elsewhere_for: BuiltFor | None = None
    """What another config of the namespace has made it for."""
    no_build_node: str = ""
    """Why no node can lend its headers to a build that needs them."""

    @property
    def stages(self) -> tuple[Stage, ...]:
        return making_stages(self.spec, push=self.push)


@dataclass(frozen=True, slots=True)
class NextStep:
    state: ImageState
    keep: tuple[Stage, ...] = ()
    """Every other Pod of the image is discarded."""
    start: Stage | None = None

    @property
    def starts_builder(self) -> bool:
        return self.start not in (None, Stage.PULL)


def is_settled(image: ImageSpec, state: ImageState) -> bool:
    return state.status == "Exists" and not (state.unsigned and image.sign)


def retry_seconds(retries: int) -> int:
    return min(FIRST_RETRY_SECONDS << min(retries, 16), LAST_RETRY_SECONDS)


def next_step(image: ImageSnapshot) -> NextStep:
    if is_settled(image.spec, image.state):
        return _confirm_that_it_exists(image)
    step = _finished(image) or (_find_or_make(image) if image.stages else _await_push(image))
    return NextStep(replace(step.state, losses=image.state.losses), step.keep, step.start)


def _finished(image: ImageSnapshot) -> NextStep | None:
    """Record that the image exists, if its last stage has succeeded or it has been found."""
    name, state = image.spec.image, image.state
    last = image.jobs.get(image.stages[-1]) if image.stages else None
    if last and last.succeeded:
        built_for = tags.built_for(image.spec)
        return NextStep(ImageState(name, "Exists", _left_undone(image), built_for=built_for))
    answers = [job.answer for job in image.jobs.values() if not job.stage.makes_image]
    if Outcome.PULLED not in answers or _must_replace_unsigned(image):
        return None
    pushed_by_somebody_else = state.status in BEING_MADE and bool(state.message)
    ours = None if pushed_by_somebody_else else state.built_for
    return NextStep(ImageState(name, "Exists", built_for=image.built_elsewhere_for or ours))


def _find_or_make(image: ImageSnapshot) -> NextStep:
    state = _carried_over(image)
    if started := tuple(stage for stage in image.stages if stage in image.jobs):
        return _follow_making(image, state, started)
    if image.being_made_elsewhere:
        # If this config claimed to be making it too, the other would wait for it in turn.
        status = state.status if state.message else None
        return NextStep(replace(state, status=status, missing_at=None))
    if state.unsigned or _was_just_missing(image):
        return _start(image, state, image.stages[0])
    state = replace(state, missing_at=None)
    if check := image.jobs.get(Stage.CHECK):
        return _follow_check(image, state, check)
    if pull := image.jobs.get(Stage.PULL):
        return _follow_pull(image, state, pull)
    return NextStep(state, start=Stage.PULL)


def _carried_over(image: ImageSnapshot) -> ImageState:
    """Return what still holds of the state. The last failure stays on show during its retry."""
    state = image.state
    abandoned = state.status in BEING_MADE and tags.conflict(image.spec, state)
    return replace(
        state,
        message=state.message if state.retries else "",
        retries=state.retries or 0,
        unsigned=_must_replace_unsigned(image),
        built_for=None if abandoned else state.built_for,
    )


def _must_replace_unsigned(image: ImageSnapshot) -> bool:
    return bool(image.spec.sign) and image.state.unsigned


def _was_just_missing(image: ImageSnapshot) -> bool:
    if image.state.missing_at is None:
        return False
    age = image.now - datetime.fromisoformat(image.state.missing_at)
    return age.total_seconds() < STILL_MISSING_SECONDS


def _follow_pull(image: ImageSnapshot, state: ImageState, pull: Job) -> NextStep:
    backing_off = pull.answer is Outcome.BACKING_OFF
    if pull.answer is Outcome.ABSENT or (backing_off and state.status in BEING_MADE):
        if image.push and not (image.missing_inputs or image.no_build_node):
            return NextStep(state, keep=(Stage.PULL,), start=Stage.CHECK)
        return _found_missing(image, state)
    if not (failure := pull.failure(image.now)):
        return NextStep(state, keep=(Stage.PULL,))
    message = f"could not ask the registry: {failure}; {image.missing_inputs}".removesuffix("; ")
    if backing_off:
        message = image.state.message or message
    return _retry(image, replace(state, status=None, message=message), pull)


def _follow_check(image: ImageSnapshot, state: ImageState, check: Job) -> NextStep:
    if check.answer is Outcome.ABSENT:
        return _found_missing(image, state)
    failure = "it wrote nothing to --digest-file" if check.succeeded else check.failure(image.now)
    if not failure:
        return NextStep(state, keep=(Stage.CHECK,))
    message = f"no node can pull it, and the builder could not ask the registry: {failure}"
    return _retry(image, replace(state, status=None, message=message), check)


def _found_missing(image: ImageSnapshot, state: ImageState) -> NextStep:
    if state.status not in BEING_MADE:
        state = replace(state, message="", retries=0)
    state = replace(state, missing_at=f"{image.now:%Y-%m-%dT%H:%M:%SZ}")
    return _start(image, state, image.stages[0])


def _start(
    image: ImageSnapshot, state: ImageState, stage: Stage, keep: tuple[Stage, ...] = ()
) -> NextStep:
    state = replace(state, status=_needs(stage), built_for=tags.built_for(image.spec))
    if lacking := image.missing_inputs or (image.no_build_node if stage is Stage.BUILD else ""):
        waiting = replace(state, message=lacking, retries=0, missing_at=None)
        return NextStep(waiting, keep=(*keep, Stage.PULL))
    return NextStep(state, keep, start=stage)


def _follow_making(image: ImageSnapshot, state: ImageState, started: tuple[Stage, ...]) -> NextStep:
    job = image.jobs[started[-1]]
    if job.succeeded:
        if state.status != "NeedsSigning":
            # The retries stay, so that a signing that keeps losing its build still backs off.
            state = replace(state, message="")
        return _start(image, state, Stage.SIGN, keep=started)
    state = replace(state, status=_needs(job.stage), built_for=tags.built_for(image.spec))
    if not (failure := job.failure(image.now)):
        return NextStep(state, keep=started)
    message = image.missing_inputs or f"the {job.stage} Pod failed: {failure}{_where(image, job)}"
    step = _retry(image, replace(state, message=message, missing_at=None), job, keep=started[:-1])
    # What a signing cannot find may be the build, or only the signer's image.
    not_found = filter(says_absent, job.log.splitlines())
    build_is_lost = job.pod.finished and any(UNSIGNED in line for line in not_found)
    return NextStep(step.state) if build_is_lost and job.stage not in step.keep else step


def _where(image: ImageSnapshot, job: Job) -> str:
    """Name the node whose headers were used. This goes last, as a long message keeps its end."""
    build, node = image.spec.build, job.pod.spec.node_name
    if not (job.stage is Stage.BUILD and build and build.node_headers and node):
        return ""
    caveat = distributions.caveat(image.spec.kernel_version)
    return f" (on node {node}; {caveat})" if caveat else f" (on node {node})"


def _await_push(image: ImageSnapshot) -> NextStep:
    """Only somebody else can push it. The kubelet keeps trying, at no cost to the API server."""
    state, pull = image.state, image.jobs.get(Stage.PULL)
    if state.status == "DoesNotExist" and image.spec.skip_wait_missing_image:
        return NextStep(state)
    if pull is None:
        return NextStep(state, start=Stage.PULL)
    if pull.answer is Outcome.ABSENT:
        state = replace(state, status="DoesNotExist", message="", built_for=None)
    elif pull.answer is not Outcome.BACKING_OFF and (failure := pull.failure(image.now)):
        state = replace(state, status=None, message=f"could not ask the registry: {failure}")
    return _retry(image, state, pull) if pull.ended else NextStep(state, keep=(Stage.PULL,))


def _confirm_that_it_exists(image: ImageSnapshot) -> NextStep:
    """Ask again for an image that a worker cannot pull. It exists until it is proved lost."""
    state = image.state
    stage = Stage.CHECK if image.stages and image.push else Stage.PULL
    job = image.jobs.get(stage)
    if job is None:
        if image.worker_cannot_pull:
            return NextStep(state, start=stage)
        return NextStep(replace(state, retries=None))
    if job.answer is Outcome.ABSENT:
        # A registry that keeps losing it must not have it built without a pause.
        if state.losses and job.age(image.now) < retry_seconds(state.losses - 1):
            return NextStep(state, keep=(stage,))
        status = _needs(image.stages[0]) if image.stages else "DoesNotExist"
        lost = ImageState(state.image, status, retries=0, losses=state.losses + 1)
        return NextStep(lost, keep=(stage,))
    if job.answer is Outcome.PENDING and not job.failure(image.now):
        return NextStep(state, keep=(stage,))
    # That worker's node may never be able to pull it, so we ask less and less often.
    return _retry(image, state, job) if image.worker_cannot_pull else NextStep(state)


def _retry(
    image: ImageSnapshot, state: ImageState, job: Job, keep: tuple[Stage, ...] = ()
) -> NextStep:
    """Keep the Pod until its back-off is over. Discarding it then brings the next attempt."""
    retries = state.retries or 0
    if job.age(image.now) < retry_seconds(retries):
        return NextStep(state, keep=(*keep, job.stage))
    return NextStep(replace(state, retries=retries + 1), keep)


def _left_undone(image: ImageSnapshot) -> str:
    if image.push:
        return ""
    if image.spec.build and image.spec.sign:
        return "builds; it was neither signed nor pushed"
    return f"{'builds' if image.spec.build else 'can be signed'}; it was not pushed"


def _needs(stage: Stage) -> Presence:
    return "NeedsBuilding" if stage is Stage.BUILD else "NeedsSigning"
