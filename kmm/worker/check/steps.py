"""The check's steps, in their order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kmm.api.worker_report import Fault, Finding
from kmm.worker import firmware_setup, in_tree, modprobe, other_builds
from kmm.worker.check import binaries
from kmm.worker.check.findings import Refused
from kmm.worker.errors import WorkerError
from kmm.worker.firmware import FirmwareFolder
from kmm.worker.job import Job
from kmm.worker.needs import Needs, find_needs


class Checked(NamedTuple):
    """What a load that has passed the check is to do."""

    needs: Needs
    firmware: FirmwareFolder | None
    in_the_way: list[str]
    """The in-tree modules to remove."""


def check(job: Job) -> Checked:
    """Raise Refused if the load would fail."""
    firmware = None
    if job.spec.firmware_path:
        if not job.firmware_source.is_dir():
            missing = f"the image has no firmware in {job.spec.firmware_path}"
            raise Refused([Finding(Fault.IMAGE, missing)])
        with _failure_is(Fault.NODE):
            firmware = firmware_setup.choose_folder(job)
    with _failure_is(Fault.IMAGE):
        if job.spec.modprobed_dir:
            job.install_modprobe_config(job.spec.modprobed_dir)
        needs = find_needs(job)
    with _failure_is(Fault.NODE):
        job.kernel.wait_until_settled(needs.files)

    in_the_way, replaced = in_tree.in_the_way(job, needs.files), other_builds.find(job, needs.files)
    findings = list(_holders(job, in_the_way, replaced))
    # With no driver to lose, the kernel is the cheaper and better judge of the files.
    if in_the_way:
        findings += binaries.findings(job, needs, leaving=[*in_the_way, *replaced])
    if findings:
        raise Refused(findings)
    return Checked(needs, firmware, in_the_way)


def _holders(job: Job, in_the_way: list[str], replaced: list[str]) -> Iterator[Finding]:
    """Find what has to be unloaded, and is held by something that stays."""
    if in_the_way and job.spec.modprobed_dir and modprobe.config_lines(job.modprobe_d, "remove"):
        return  # The user's commands may remove anything.
    # modprobe also removes the dependencies that become idle.
    may_go = {*in_the_way, *job.node_modules.with_dependencies(in_the_way)}
    for name, module in job.kernel.modules().items():
        if name in in_the_way and (staying := sorted(set(module.holders) - may_go)):
            held = f"{name} is held by {', '.join(staying)}"
            yield Finding(Fault.NODE, f"cannot remove the in-tree modules: {held}")
    for name in replaced:
        if name not in may_go and (why := other_builds.obstacle(job, name, {*may_go, *replaced})):
            yield Finding(Fault.NODE, why)


@contextmanager
def _failure_is(fault: Fault) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        raise Refused([Finding(fault, str(error))]) from error
