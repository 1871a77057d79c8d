"""Shows that the tests can fail: removes each invariant's guard in turn, in a copy of the tree."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
MODEL, SANDBOX = "tests/model", "tests/operator"


class Mutant(NamedTuple):
    invariant: str
    path: str
    guard: str
    without: str
    test: str = MODEL


NODE, STEPS, LABELS = (f"kmm/rules/{name}.py" for name in ("node", "steps", "node_labels"))
MUTANTS = [
    Mutant("1 wait for the plugin", STEPS, "if view.plugins or self.held", "if self.held"),
    Mutant("2 keep the driver", LABELS, "stops_driver and bool(view.holders)", "False"),
    Mutant("2 look live first", NODE, "verdict.confirm = changes.stops_driver or", "_ ="),
    Mutant(
        "3 notice a reboot",
        "kmm/rules/kernel_state.py",
        "return entry.boot_id == node.status.node_info.boot_id",
        "return True",
    ),
    Mutant("3 own kernel", "kmm/rules/intent.py", "had.config.kernel_version == kernel", "True"),
    Mutant("4 a taint", NODE, "leaving = wanted is None", "leaving = self.taints or not wanted"),
    Mutant("4 a dependency's taint", NODE, " and key not in excused", ""),
    Mutant("5 pull first", NODE, "self.differs and verdict.pulled", "self.differs"),
    Mutant(
        "6 others' taints",
        "kmm/rules/taints.py",
        "(*others, *map(fence, wanted_by[:1]))",
        "tuple(map(fence, wanted_by[:1]))",
    ),
    Mutant("7 a cancelled loader", STEPS, 'Stop(worker, "cancel")', 'Stop(worker, "drop")'),
    Mutant("8 converge", STEPS, "if void or worker.succeeded", "if worker.succeeded"),
    Mutant("9 show a wait", NODE, "if loaded and self.differs:", "if False:"),
    Mutant(
        "6 others' classes",
        "controllers/helpers/device_classes.py",
        "if have and (owner := class_owner(have)) != [module]:",
        "if owner := []:",
        f"{SANDBOX}/test_dra.py::"
        "test_a_class_that_is_refused_or_somebody_elses_is_reported_and_stops_nothing",
    ),
    Mutant(
        "7 the finalizer goes last",
        "controllers/module.py",
        "if self._release(intent, module, attempts):",
        "if not remove_finalizers(self._client, MODULES, module, labels.MODULE_FINALIZER):",
        f"{SANDBOX}/test_loading.py::"
        "test_deselection_and_deletion_stop_the_plugin_before_they_unload",
    ),
    Mutant(
        "8 write only a difference",
        "controllers/module.py",
        " in fields.items() if have != new}",
        " in fields.items()}",
        f"{SANDBOX}/test_restart.py::test_a_failing_node_is_not_announced_again_after_a_restart",
    ),
    Mutant(
        "9 quote a failure",
        STEPS,
        "if trouble := pods.trouble(worker.pod):",
        'if trouble := "":',
        f"{SANDBOX}/test_status.py::"
        "test_the_conditions_follow_a_module_through_a_failure_that_they_quote",
    ),
    Mutant("budget", "kmm/rules/rollout.py", "return max(0, budget - ", "return max(9, "),
]


def caught(mutant):
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(ROOT, Path(folder, "kmm"), ignore=shutil.ignore_patterns(".*"))
        source = (copy / mutant.path).read_text()
        assert source.count(mutant.guard) == 1, f"{mutant.path} has changed: {mutant.guard}"
        (copy / mutant.path).write_text(source.replace(mutant.guard, mutant.without))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", mutant.test]
        env = os.environ | {"PYTHONPATH": str(copy), "HISTORIES": "3000"}
        run = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True)
    # Any other code is pytest's own trouble, such as a test that does not exist.
    cause = next((line for line in run.stdout.splitlines() if line.startswith("E ")), "")
    verdict = "caught" if run.returncode == 1 else "MISSED"
    print(f"{mutant.invariant:26} {verdict}  {cause[1:90].strip()}", flush=True)
    return run.returncode == 1


if __name__ == "__main__":
    chosen = [each for each in MUTANTS if any(w in each.invariant for w in sys.argv[1:] or [""])]
    sys.exit(list(map(caught, chosen)).count(False))
