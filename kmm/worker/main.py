"""The worker's command line, exit codes and termination message."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kmm.api.nmc import ModuleConfig
from kmm.worker.kmod import Kmod, PartlyUnloaded, WorkerError

FAILED = 1
PARTLY_UNLOADED = 3
# The kubelet keeps no more of a termination message.
MESSAGE_BYTES = 4096


def main(argv: Sequence[str], root: Path = Path("/")) -> int:
    """Run one action and return the exit code. /proc, /sys, /tmp and the rest are under `root`."""
    # Half a load is worse than a late exit. modprobe inherits this.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    args = _parser().parse_args(argv)
    try:
        _check_boot(root)
        kmod = Kmod(_read_config(args.config), args.firmware_path, root)
        if args.action == "load":
            kmod.load()
        else:
            kmod.unload()
    except (WorkerError, OSError) as error:
        print(error, file=sys.stderr)
        # Outside a Pod nobody provides the file.
        with suppress(FileNotFoundError), (root / "dev/termination-log").open("r+b") as log:
            log.write(str(error).encode(errors="replace")[-MESSAGE_BYTES:])
            log.truncate()
        return PARTLY_UNLOADED if isinstance(error, PartlyUnloaded) else FAILED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m kmm.worker", description="Load or unload a Module's kernel modules."
    )
    parser.add_argument("command", choices=["kmod"])
    parser.add_argument("action", choices=["load", "unload"])
    parser.add_argument("config", type=Path, help="a NodeModulesConfig entry's config, as YAML")
    parser.add_argument("--firmware-path", type=Path, help="where the kernel looks for firmware")
    return parser


def _check_boot(root: Path) -> None:
    """The kubelet restarts a Pod from before a reboot, whose work nobody would record."""
    intended = os.environ.get("KMM_BOOT_ID")
    if intended and intended != (root / "proc/sys/kernel/random/boot_id").read_text().strip():
        raise WorkerError("the node has rebooted since this worker was made")


def _read_config(path: Path) -> ModuleConfig:
    try:
        return msgspec.yaml.decode(path.read_bytes(), type=ModuleConfig)
    except msgspec.DecodeError as error:
        raise WorkerError(f"{path} is not a worker config: {error}") from error
