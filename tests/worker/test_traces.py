"""Whose code a report is about, in the shapes that tests/kernel/test_oops.py cannot provoke.

The lines were written for this test, after the formats that kernels print.
"""

import pytest

from kmm.worker import traces

CPU = "CPU: 1 PID: 7 Comm: job Tainted: G OE 6.8.0 #1"
OOPS = ["general protection fault: 0000 [#1] SMP", CPU, "RIP: 0010:kfree+0x5/0x90", "Call Trace:"]
OURS, THEIRS = "probe+0x1c/0x90 [gpu]", "poll+0x10/0x20 [nic]"
ARM = ["Unable to handle kernel paging request", "Internal error: Oops: 96000004 [#1] SMP", CPU]
LOCKUP = ["watchdog: BUG: soft lockup - CPU#1 stuck for 26s!", *OOPS[1:]]


@pytest.mark.parametrize(
    ("lines", "counts"),
    [
        pytest.param([*OOPS, OURS], True, id="it called the kernel"),
        pytest.param([*OOPS, "probe+0x1c/0x90 [gpu 0a1b2c]"], True, id="with a build ID"),
        pytest.param([*OOPS, f"? {THEIRS}", OURS], True, id="another's stale address"),
        pytest.param([*OOPS, f"? {OURS}"], False, id="its own stale address"),
        pytest.param([*OOPS, "probe+0x1c/0x90 [gpu_audio]"], False, id="a longer name"),
        pytest.param([*OOPS, "<IRQ>", "</IRQ>", OURS], False, id="it was only interrupted"),
        pytest.param([*LOCKUP, "<IRQ>", "</IRQ>", OURS], True, id="it holds a CPU"),
        pytest.param([*OOPS, "---[ end trace 0 ]---", OURS], False, id="after the report"),
        pytest.param([*OOPS, CPU, OURS], False, id="in the next dump"),
        pytest.param([*OOPS, THEIRS, *OOPS, OURS], True, id="in the second oops"),
        pytest.param(["BUG: bad", "INFO: task blocked", OURS], False, id="a hung task"),
        pytest.param(["BUG: bad", f"WARNING: at a.c:1 {OURS}"], False, id="a warning"),
        pytest.param([*ARM, f"pc : {OURS}", f"lr : {THEIRS}"], True, id="arm64"),
        pytest.param([*ARM, f"pc : {THEIRS}", f"lr : {OURS}"], False, id="arm64, its callee"),
        pytest.param([*ARM, "el1h_64_irq+0x68/0x6c", OURS], False, id="arm64, interrupted"),
    ],
)
def test_an_oops_counts_for_the_innermost_module(lines, counts):
    assert bool(traces.quote(lines, "oops", ["gpu"])) == counts
