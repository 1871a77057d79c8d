"""Getting images onto a node before anything is stopped there. The finished Pod is the proof."""

from typing import NamedTuple

from kmm.api.core import Taint
from kmm.api.nmc import Entry
from kmm.rules import pods
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.model import ModuleOnNode, StartPull, StopMode
from kmm.rules.node.workers import PodPlan, obstacle, stop, unbuilt_entry
from kmm.rules.pods import Image
from kmm.rules.states import Reason, State, node_down


class Pull(NamedTuple):
    """What must be on the node before its next step."""

    images: tuple[Image, ...] = ()
    entry: Entry | None = None
    """The next kernel module, whose image may have to be built first."""
    due: bool = True
    """Otherwise the step is still far off: a Pod that exists stays, and none is started."""

    def is_done(self, node: ModuleOnNode) -> bool:
        return all(node.puller and node.puller.has_pulled(each.image) for each in self.images)


def for_replacement(node: ModuleOnNode, loaded: Entry | None, wanted: Entry | None) -> Pull:
    """Return what a reload needs: the image of the kernel module that replaces the loaded one."""
    if not (loaded and wanted) or loaded.config.container_image == wanted.config.container_image:
        return Pull()
    # The Go operator's unloaders name no boot. One that is under way is let finish.
    inherited = node.worker and node.worker.action == "Unload" and not node.worker.entry.boot_id
    if inherited or (loaded.keep_loaded and not node.reloading):
        return Pull()
    return Pull((driver_image(wanted),), wanted)


def plan_pull(
    module: ResolvedModule, node: ModuleOnNode, pull: Pull, blocking: list[Taint]
) -> PodPlan:
    puller = node.puller
    if pull.is_done(node):
        # During an upgrade the Pod also proves that the rollback's image is there.
        if puller and not pull.images and not node.upgrade:
            why = "its images are no longer waited for"
            return PodPlan(stop(puller.pod, StopMode.DELETE, why, finished=puller.over))
        return PodPlan()

    missing = next(each for each in pull.images if not (puller and puller.has_pulled(each.image)))
    pulling = Reason(State.PULLING, missing.image or "the worker's image")
    waiting = (obstacle(module, node, pull.entry, blocking) or pulling) if pull.due else None
    if puller is None:
        return PodPlan((StartPull(pull.images),) if waiting is pulling else (), waiting)

    failure = puller.failure_message([each.image for each in pull.images])
    generation = module.module.metadata.generation if module.module else 0
    corrected = failure and (puller.outdated or puller.request.generation != generation)
    covered = {each.image for each in pull.images} <= set(puller.request.images.values())
    if corrected or not covered or unbuilt_entry(module, node, pull.entry):
        why = "the node needs other images now"
        return PodPlan(stop(puller.pod, StopMode.DELETE, why, finished=puller.over), waiting)
    steps = stop(puller.pod, StopMode.RETRY, "it failed for good") if puller.pod.finished else ()
    if failure := failure or (puller.pod.finished and pods.failure_message(puller.pod)) or "":
        return PodPlan(steps, Reason(State.PULL_FAILED, failure))
    return PodPlan(steps, node_down(node.node) or pulling)


def driver_image(entry: Entry) -> Image:
    config = entry.config
    return Image("image-puller", config.container_image, config.image_pull_policy or "IfNotPresent")
