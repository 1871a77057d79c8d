"""The worker's command line, exit codes and termination message."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kmm.api.nmc import Entry
from kmm.api.worker_report import MAX_BYTES, Finding, WorkerReport
from kmm.worker import hand_over, leftovers, oops
from kmm.worker.check.findings import Refused
from kmm.worker.check.steps import check_for_coming_kernel, check_upgrade
from kmm.worker.errors import WorkerError
from kmm.worker.job import Job
from kmm.worker.kernel import Kernel
from kmm.worker.load import load
from kmm.worker.reboot import reboot
from kmm.worker.unload import unload


def main(argv: Sequence[str], root: Path = Path("/")) -> int:
    """Run one action and return the exit code. /proc, /sys, /tmp and the rest are under `root`."""
    args = _parser().parse_args(argv)
    # The kubelet starts a Pod again after a reboot, when its work is no longer wanted.
    intended_boot, boot = os.environ.get("KMM_BOOT_ID"), Kernel(root).boot_id
    try:
        if args.command == "reboot":
            if not intended_boot:
                raise WorkerError("KMM_BOOT_ID is not set, so the node would reboot for ever")
            if intended_boot == boot:
                reboot(root)
        elif args.action not in ("load", "unload"):
            is_late = intended_boot and intended_boot != boot and args.action != "check-kernel"
            _leave_message(root, (WorkerReport() if is_late else _look(args, root)).encode())
        elif intended_boot and intended_boot != boot:
            raise WorkerError("the node has rebooted since this worker was made")
        else:
            _leave_message(root, _kmod(args, root).encode())
    except (WorkerError, OSError) as error:
        print(_for_the_log(error), file=sys.stderr)
        _leave_message(root, str(error).encode(errors="replace")[-MAX_BYTES:])
        return error.exit_code if isinstance(error, WorkerError) else WorkerError.exit_code
    return 0


def _kmod(args: argparse.Namespace, root: Path) -> WorkerReport:
    # Half a load is worse than a late exit. modprobe inherits this.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    job = Job(_read_entry(args.config), args.firmware_path, root)
    if args.action == "unload":
        leftovers.adopt_unrecorded_load(job)
    leftovers.complete_records(job)
    if args.action == "unload":
        unload(job)
        return WorkerReport(warning="; ".join(job.warnings))
    hand_over.take_over(job)
    earlier = load(job)
    # Without the node's folder mounted there, the record goes with the container.
    recorded = (root / "run/kmm").is_mount()
    firmware_folder = job.records.read().loads[job.key].firmware_folder
    return WorkerReport(recorded, earlier, "; ".join(job.warnings), firmware_folder)


def _look(args: argparse.Namespace, root: Path) -> WorkerReport:
    """These actions change nothing, and succeed whatever they find."""
    entry = _read_entry(args.config)
    release = entry.config.kernel_version if args.action == "check-kernel" else ""
    job, findings = Job(entry, args.firmware_path, root, release), tuple[Finding, ...]()
    try:
        if args.action == "read-log":
            return oops.read_log(job)
        if args.action == "check-kernel":
            check_for_coming_kernel(job)
        else:
            check_upgrade(job, args.leaving, by_reboot=args.after_reboot)
    except Refused as refusal:
        print(_for_the_log(refusal), file=sys.stderr)
        findings = refusal.findings
    except (WorkerError, OSError) as error:
        job.warn(f"the check could not finish: {error}")
    return WorkerReport(warning="; ".join(job.warnings), findings=findings)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m kmm.worker")
    commands = parser.add_subparsers(dest="command", required=True)
    kmod = commands.add_parser("kmod", help="load, unload or check a Module's kernel modules")
    kmod.add_argument("action", choices=["load", "unload", "check", "check-kernel", "read-log"])
    kmod.add_argument("config", type=Path, help="a NodeModulesConfig entry's config, as YAML")
    kmod.add_argument("--firmware-path", type=Path, help="where the kernel looks for firmware")
    kmod.add_argument(
        "--leaving",
        action="append",
        default=[],
        metavar="NAMESPACE.NAME",
        help="for check: another Module that is unloaded first",
    )
    kmod.add_argument("--after-reboot", action="store_true", help="for check: nothing is unloaded")
    commands.add_parser("reboot", help="reboot the node, if it is still in the boot $KMM_BOOT_ID")
    return parser


def _read_entry(config_file: Path) -> Entry:
    whole = config_file.with_name("entry.json")
    try:
        if whole.exists():
            return msgspec.json.decode(whole.read_bytes(), type=Entry)
        return leftovers.entry_from_config(config_file)
    except msgspec.DecodeError as error:
        raise WorkerError(f"{config_file} is not a worker config: {error}") from error


def _for_the_log(error: BaseException) -> str:
    if not isinstance(error, Refused):
        return str(error)
    return "\n".join(f"a fault of the {each.fault}: {each.message}" for each in error.findings)


def _leave_message(root: Path, message: bytes) -> None:
    # Outside a Pod nobody provides the file.
    with suppress(FileNotFoundError), (root / "dev/termination-log").open("r+b") as log:
        log.write(message)
        log.truncate()
