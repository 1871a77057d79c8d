"""The check's steps, in their order: for a loader, ahead of an upgrade, and for a coming kernel."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kmm.api.worker_report import Fault, Finding
from kmm.worker import firmware_setup, in_tree, modprobe, other_builds
from kmm.worker.check import binaries
from kmm.worker.check.departure import Departure, foresee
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


def check(job: Job, departure: Departure | None = None) -> Checked:
    """Raise Refused if the load would fail: now, or else after the departure."""
    _require_firmware(job)
    with _failure_is(Fault.NODE):
        firmware = firmware_setup.choose_folder(job) if job.spec.firmware_path else None
    needs = _needs(job)
    by_reboot = bool(departure and departure.by_reboot)
    with _failure_is(Fault.NODE):
        job.kernel.wait_until_settled(() if by_reboot else needs.files)

    gone = departure.gone if departure else frozenset()
    in_the_way = [name for name in in_tree.in_the_way(job, needs.files) if name not in gone]
    replaced = [name for name in other_builds.find(job, needs.files) if name not in gone]
    findings = [*_holders(job, in_the_way, replaced, departure)]
    # With no driver to lose, the kernel is the cheaper and better judge of the files.
    if in_the_way or departure:
        findings += binaries.for_running_kernel(job, needs, [*in_the_way, *replaced, *gone])
    if by_reboot:
        # What is loaded today says nothing about what will be in the way then.
        findings = [each for each in findings if each.fault is Fault.IMAGE]
    if findings:
        raise Refused(findings)
    return Checked(needs, firmware, in_the_way)


def check_upgrade(job: Job, leaving: Collection[str], *, by_reboot: bool) -> None:
    """Check while the Module's old driver, and those of the `leaving` Modules, still serve."""
    departure = foresee(job, leaving, by_reboot=by_reboot)
    findings = departure.findings
    try:
        check(job, departure)
    except Refused as refusal:
        findings += refusal.findings
    if findings:
        raise Refused(findings)


def check_for_coming_kernel(job: Job) -> None:
    _require_firmware(job)
    if job.spec.raw_args.load:
        return  # They may name the files of a kernel that this node does not have.
    if findings := [*binaries.for_coming_kernel(job, _needs(job))]:
        raise Refused(findings)


def _require_firmware(job: Job) -> None:
    if job.spec.firmware_path and not job.firmware_source.is_dir():
        missing = f"the image has no firmware in {job.spec.firmware_path}"
        raise Refused([Finding(Fault.IMAGE, missing)])


def _needs(job: Job) -> Needs:
    with _failure_is(Fault.IMAGE):
        if job.spec.modprobed_dir:
            job.install_modprobe_config(job.spec.modprobed_dir)
        return find_needs(job)


def _holders(
    job: Job, in_the_way: list[str], replaced: list[str], departure: Departure | None
) -> Iterator[Finding]:
    """Find what has to be unloaded, and is held by something that stays."""
    if in_the_way and job.spec.modprobed_dir and modprobe.config_lines(job.modprobe_d, "remove"):
        return  # The user's commands may remove anything.
    # modprobe also removes the dependencies that become idle.
    may_go = {*in_the_way, *job.node_modules.with_dependencies(in_the_way)}
    may_go |= departure.gone | departure.may_go if departure else set()
    for name, module in job.kernel.modules().items():
        if name in in_the_way and (staying := sorted(set(module.holders) - may_go)):
            held = f"{name} is held by {', '.join(staying)}"
            yield Finding(Fault.NODE, f"cannot remove the in-tree modules: {held}")
    for name in replaced:
        why = other_builds.obstacle(job, name, {*may_go, *replaced}, drained=bool(departure))
        if why and name not in may_go:
            yield Finding(Fault.NODE, why)


@contextmanager
def _failure_is(fault: Fault) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        # Unpacking the image's files may fill the node's disk.
        is_full = "No space left on device" in str(error)
        raise Refused([Finding(Fault.NODE if is_full else fault, str(error))]) from error
