"""Reads the ModuleImagesConfigs and Pods that the Go operator has left. No rule knows of them.

Its configs name no architectures, and nor do those of commit d887c1c.
"""

from msgspec.structs import replace

from informers.cache import Cache
from informers.store import Store
from kmm import labels
from kmm.api.core import PODS, Pod
from kmm.api.images import ImageSpec, ImageState, MicSpec, ModuleImagesConfig
from kmm.manifests.image_pods import ImageRequest, kernel_label
from kmm.rules.images import image_configs
from kmm.rules.images.jobs import Job
from kmm.rules.images.pipeline import BEING_MADE

FINALIZERS = (labels.GC_DELAY_FINALIZER, labels.JOB_EVENT_FINALIZER)
POD_OWNER = "ModuleBuildSignConfig"
"""It owns the build and sign Pods, and is named after their config."""


def watch_go_pullers(cache: Cache, namespace: str = "") -> Store[Pod]:
    """They lack the label by which all other Pods are watched."""
    selector = f"{labels.IMAGE_OWNER},!{labels.MODULE_NAME}"
    return cache.watch(PODS, labels=selector, namespace=namespace)


def read_state(image: ImageSpec, state: ImageState) -> ImageState:
    """It pushes a build under its final name before signing it. It counts no retries."""
    unfinished = state.status not in (None, "Exists") and state.retries is None
    return replace(state, unsigned=True) if unfinished and image.build and image.sign else state


def may_finish(job: Job, request: ImageRequest, state: ImageState) -> bool:
    """Whether one of its Pods is kept. A build that it would push unsigned is not."""
    kernel = job.pod.metadata.labels.get(labels.TARGET_KERNEL)
    return (
        state.status in BEING_MADE
        and (job.stage,) == request.stages[-1:]
        and kernel == kernel_label(request.image.kernel_version)
    )


def needs_no_update(config: ModuleImagesConfig, wanted: MicSpec) -> bool:
    """Architectures only place Pods, so a config can do without while all its images exist."""
    existing = {state.image for state in config.status.images_states if state.status == "Exists"}
    if any(image.architecture or image.image not in existing for image in config.spec.images):
        return False
    images = tuple(replace(image, architecture="") for image in wanted.images)
    return image_configs.equivalent(config.spec, replace(wanted, images=images))
