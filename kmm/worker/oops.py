"""Whether a Module's own code has oopsed, or warned, since its latest load began."""

from kmm.api.worker_report import WorkerReport
from kmm.worker import kernel_log
from kmm.worker.errors import Oopsed
from kmm.worker.job import Job
from kmm.worker.kernel_log import KernelLog
from kmm.worker.needs import Needs
from kmm.worker.records import LogMark


def mark_the_log(job: Job, needs: Needs) -> None:
    """Note for later workers that a load begins here."""
    position = kernel_log.position()
    earlier = job.records.read().log_marks.get(job.key)
    # The kubelet restarts a loader that has failed, which must not hide the first try's oops.
    keep = earlier and earlier.config == job.entry.config and read_log(job).oops
    if position is not None and not keep:
        own = (n for n, each in needs.descriptions.items() if n in needs.main or not each.in_tree)
        with job.records.edit() as records:
            records.log_marks[job.key] = LogMark(position, tuple(own), job.entry.config)


def read_log(job: Job) -> WorkerReport:
    """Say nothing about a load that no worker has marked: an oops may be its predecessor's."""
    mark = job.records.read().log_marks.get(job.key)
    if mark is None:
        return WorkerReport()
    if kernel_log.position() is None:
        return WorkerReport(warning="the kernel's log cannot be read")
    log = KernelLog(mark.position)
    return WorkerReport(
        warning=log.first("warning", mark.modules), oops=log.first("oops", mark.modules)
    )


def fail_after_oops(job: Job) -> None:
    if oops := read_log(job).oops:
        raise Oopsed(f"the driver has oopsed, so the node needs a reboot; the kernel says: {oops}")


def fail_if_stuck(job: Job) -> None:
    """An oops in a module's init or exit leaves it there for good, so waiting is of no use."""
    mark = job.records.read().log_marks.get(job.key)
    if mark and any(n in mark.modules and not m.live for n, m in job.kernel.modules().items()):
        fail_after_oops(job)
