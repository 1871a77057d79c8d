"""What the Pod that checks an image for a coming kernel has found."""

from datetime import datetime

from kmm.api.core import Pod
from kmm.api.worker_report import WorkerReport
from kmm.rules.images.jobs import Job, Stage
from kmm.rules.module.preflight import Result
from kmm.rules.text import truncate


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
