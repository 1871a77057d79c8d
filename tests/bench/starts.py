"""Starts a fresh control plane and manager many times, and keeps the logs of any that stalls."""

import argparse
import shutil
import sys
import time
from statistics import median

from kmm.manager import logs
from kmm.sandbox import SandboxError
from kmm.sandbox.processes import wait_for
from tests.bench.__main__ import MANAGER, ROOT
from tests.bench.rig import Operator, open_rig, say
from tests.bench.scenarios import dra_module

NODES = 3
STALL_SECONDS = 10
EVIDENCE = ROOT / "build/stalls"


def first_install(number):
    """Return the seconds from the Module's creation until its nodes serve."""
    with open_rig(Operator("ours", MANAGER, ROOT)) as rig:
        rig.add_nodes(f"node-{each}" for each in range(NODES))
        rig.start()
        began = time.monotonic()
        rig.create(dra_module("gpu"))
        try:
            wait_for("the install", lambda: rig.serving("gpu", "dra") == NODES)
        except SandboxError as error:
            say(str(error))
        seconds = time.monotonic() - began
        if seconds > STALL_SECONDS:
            folder = EVIDENCE / str(number)
            folder.mkdir(parents=True, exist_ok=True)
            for log in rig.plane.workspace.path.glob("*.log"):
                shutil.copy(log, folder)
            say(f"it stalled; the logs, with the audit log, are in {folder}")
    return seconds


def main():
    parser = argparse.ArgumentParser("python -m tests.bench.starts", description=__doc__)
    parser.add_argument("starts", type=int)
    starts = parser.parse_args().starts
    logs.configure()
    times = []
    for number in range(1, starts + 1):
        times.append(first_install(number))
        say(f"start {number}: served after {times[-1]:.1f} s")
    stalls = sum(each > STALL_SECONDS for each in times)
    print(f"{stalls} of {starts} stalled; median {median(times):.1f} s, worst {max(times):.1f} s")
    sys.exit(stalls > 0)


if __name__ == "__main__":
    main()
