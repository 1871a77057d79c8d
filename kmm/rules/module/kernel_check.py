"""What a Pod checks for a coming kernel, and what it has found."""

from datetime import datetime

from msgspec.structs import replace

from kmm.api.core import Pod
from kmm.api.images import ModuleImagesConfig
from kmm.api.nmc import Entry
from kmm.api.worker_report import WorkerReport
from kmm.rules.images.jobs import Job, Stage
from kmm.rules.images.pipeline import LAST_RETRY_SECONDS
from kmm.rules.module.ledger import Group
from kmm.rules.module.preflight import Result
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.text import truncate


def entry_for(module: ResolvedModule, config: ModuleImagesConfig) -> Entry | None:
    """Return what would be loaded from a preflight's image. One that was not pushed has none."""
    image = config.spec.images[0]
    if any(state.message for state in config.status.images_states):
        return None
    group = Group(image.kernel_version, image.architecture)
    entries = (module.entry(module.revision(each, group)) for each in module.stored)
    entry = next((e for e in entries if e and e.config.container_image == image.image), None)
    if entry is None or entry.config.image_pull_policy == "Never":
        return entry
    # One node's copy says nothing of what the others will get.
    return replace(entry, config=replace(entry.config, image_pull_policy="Always"))


def is_due_again(pod: Pod, now: datetime) -> bool:
    """A better image may have been pushed under the same tag."""
    has_failed = result_of(pod, now).status == "Failure"
    return has_failed and Job(Stage.PULL, pod).age(now) >= LAST_RETRY_SECONDS


def result_of(pod: Pod, now: datetime) -> Result:
    """The reason of a success is empty, or says what could not be told."""
    ended = next((c.state.terminated for c in pod.containers if c.name == "worker"), None)
    if ended and ended.exit_code:
        # An earlier release's worker has no check. That says nothing about the image.
        return Result("Success", f"it was not checked: the worker exited with {ended.exit_code}")
    if ended:
        report = WorkerReport.decode(ended.message)
        findings = "; ".join(each.message for each in report.findings)
        return Result("Failure" if findings else "Success", truncate(findings or report.warning))
    if failure := Job(Stage.PULL, pod).failure(now):
        return Result("Failure", truncate(f"a worker cannot open it: {failure}"))
    return Result("InProgress", "")
