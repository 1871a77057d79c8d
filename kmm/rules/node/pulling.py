"""Getting images onto a node, and checking the driver's there, before anything is stopped.

The finished Pod is the proof.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kmm.api.core import Taint
from kmm.api.nmc import Entry
from kmm.api.worker_report import Fault, Finding
from kmm.rules import pods
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver
from kmm.rules.node.model import ModuleOnNode, StartPull, StopMode
from kmm.rules.node.workers import PodPlan, obstacle, stop, unbuilt_entry
from kmm.rules.pods import Image, Puller
from kmm.rules.states import Reason, State, node_down
from kmm.rules.text import join_first, truncate


class Pull(NamedTuple):
    """What one pull Pod must have done before the node's next step."""

    images: tuple[Image, ...] = ()
    entry: Entry | None = None
    """The next kernel module, whose image may have to be built first."""
    due: bool = True
    """Otherwise the step is still far off: a Pod that exists stays, and none is started."""
    checks: bool = False
    """The node must also find nothing against loading `entry`."""
    account: str = ""
    """The ServiceAccount whose pull Secrets the images need, if that is not the Module's."""

    def is_done(self, node: ModuleOnNode) -> bool:
        puller = node.pullers.get(self.account)
        if not (self.images and puller):
            return not self.images
        has_passed = not self.checks or (self.fits(node, puller) and puller.findings == ())
        return has_passed and all(puller.has_pulled(each.image) for each in self.images)

    def fits(self, node: ModuleOnNode, puller: Puller) -> bool:
        """Whether the Pod was made to do all of this."""
        has_images = {each.image for each in self.images} <= set(puller.request.images.values())
        if not self.checks:
            return has_images
        checked, boot_id = puller.checks, node.node.status.node_info.boot_id
        # While a dependency is out of the kernel, so are the symbols that it exports.
        is_fair = checked is not None and checked.boot_id == boot_id and not node.missing
        return has_images and is_fair and same_driver(checked, self.entry)

    def findings(self, module: ResolvedModule, node: ModuleOnNode) -> tuple[Finding, ...]:
        """After an edit or a retry, the node is asked again."""
        puller = node.pullers.get(self.account)
        if not (self.checks and puller and self.fits(node, puller)):
            return ()
        is_current = puller.request.attempt == module.attempt and not puller.pod.metadata.deleting
        return (puller.findings or ()) if is_current else ()


def for_replacement(node: ModuleOnNode, loaded: Entry | None, wanted: Entry | None) -> Pull:
    """Return what a reload needs: the image of the kernel module that replaces the loaded one."""
    if not (loaded and wanted) or loaded.config.container_image == wanted.config.container_image:
        return Pull()
    # The Go operator's unloaders name no boot. One that is under way is let finish.
    is_unloading = node.worker is not None and node.worker.action == "Unload"
    inherited = node.worker and is_unloading and not node.worker.entry.boot_id
    if inherited or (loaded.keep_loaded and not node.reloading):
        return Pull()
    # An upgrade had its check before the drain, and nothing may bar its way back.
    return Pull((driver_image(wanted),), wanted, checks=not (node.upgrade or is_unloading))


def plan_pulls(
    module: ResolvedModule, node: ModuleOnNode, pulls: Sequence[Pull], blocking: list[Taint]
) -> PodPlan:
    by_account = {each: Pull(account=each) for each in node.pullers}
    by_account |= {each.account: each for each in pulls}
    plans = [_plan_pull(module, node, by_account[each], blocking) for each in sorted(by_account)]
    reasons = (each.reason for each in plans if each.reason)
    return PodPlan(
        tuple(step for each in plans for step in each.steps),
        max(reasons, key=lambda each: each.state.failed, default=None),
    )


def _plan_pull(
    module: ResolvedModule, node: ModuleOnNode, pull: Pull, blocking: list[Taint]
) -> PodPlan:
    puller = node.pullers.get(pull.account)
    if pull.is_done(node):
        # During an upgrade the Pod also proves that the rollback's image is there.
        if puller and not pull.images and not node.upgrade:
            why = "its images are no longer waited for"
            return PodPlan(stop(puller.pod, StopMode.DELETE, why, finished=puller.over))
        return PodPlan()

    waiting = _waiting(module, node, pull, blocking) if pull.due else None
    if puller is None:
        start = StartPull(pull.images, pull.entry if pull.checks else None, pull.account)
        return PodPlan((start,) if waiting and waiting.state is State.PULLING else (), waiting)

    failure = puller.failure_message([each.image for each in pull.images])
    generation = module.module.metadata.generation if module.module else 0
    corrected = failure and (puller.outdated or puller.request.generation != generation)
    findings = pull.findings(module, node) if pull.due else ()
    is_old_news = pull.checks and puller.findings and not findings
    is_unfit = not pull.fits(node, puller) or unbuilt_entry(module, node, pull.entry)
    if corrected or is_old_news or is_unfit:
        why = "the node needs another pull or check now"
        return PodPlan(stop(puller.pod, StopMode.DELETE, why, finished=puller.over), waiting)
    if findings:
        again = stop(puller.pod, StopMode.RECHECK, "the node is checked again", finished=True)
        refusal = Reason(State.CHECK_FAILED, quote(findings))
        return PodPlan(() if blames_image(findings) else again, refusal)
    steps = stop(puller.pod, StopMode.RETRY, "it failed for good") if puller.pod.finished else ()
    if failure := failure or (puller.pod.finished and pods.failure_message(puller.pod)) or "":
        return PodPlan(steps, Reason(State.PULL_FAILED, failure))
    return PodPlan(steps, node_down(node.node) or _pulling(pull, puller))


def _waiting(
    module: ResolvedModule, node: ModuleOnNode, pull: Pull, blocking: list[Taint]
) -> Reason:
    if barred := obstacle(module, node, pull.entry, blocking):
        return barred
    if pull.checks and node.missing:
        return Reason(State.WAITING_FOR_DEPENDENCY, join_first(m.module for m in node.missing))
    return _pulling(pull, node.pullers.get(pull.account))


def _pulling(pull: Pull, puller: Puller | None) -> Reason:
    missing = (e.image for e in pull.images if not (puller and puller.has_pulled(e.image)))
    return Reason(State.PULLING, next(missing, "the image is checked") or "the worker's image")


def blames_image(findings: Iterable[Finding]) -> bool:
    return any(each.fault is Fault.IMAGE for each in findings)


def quote(findings: Sequence[Finding]) -> str:
    return "; ".join(truncate(each.message) for each in findings)


def driver_image(entry: Entry) -> Image:
    config = entry.config
    return Image("image-puller", config.container_image, config.image_pull_policy or "IfNotPresent")
