"""Shows that the tests can fail: removes the guard of each promise and invariant in turn.

Each works on a copy of the tree, and runs the quickest test that catches it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
MODEL, SANDBOX = "tests/model", "tests/operator"
NODE_RULES, DEFAULTS = "tests/rules/test_node.py", f"{MODEL}/test_defaults.py"
HARM, STORIES = f"{MODEL}/test_harm.py", f"{MODEL}/test_stories.py"
CHECKS, HEALTH = f"{MODEL}/test_checks.py", f"{MODEL}/test_health.py"
MISHAPS = f"{MODEL}/test_health_mishaps.py"


class Mutant(NamedTuple):
    invariant: str
    path: str
    guard: str
    without: str
    test: str = f"{MODEL}/test_histories.py"


NODE, ROLLOUT = "kmm/rules/node", "kmm/rules/rollout"
MUTANTS = [
    Mutant(
        "promise 1 a busy node",
        f"{ROLLOUT}/turns.py",
        "bool(not module.drain and node.blocking_upgrade and",
        "bool(False and",
        f"{DEFAULTS}::test_idle_nodes_upgrade_and_busy_ones_keep_everything_and_name_their_pods",
    ),
    Mutant(
        "promise 1 no eviction",
        f"{ROLLOUT}/drain.py",
        "if user and not user.certain and",
        "if False and",
        f"{DEFAULTS}::test_until_they_are_known_any_extended_resource_is_waited_for",
    ),
    Mutant(
        "promise 2 one canary",
        "kmm/rules/module/ledger.py",
        "self._lines_of(group)[:1]\n        )",
        "()) or True",
        f"{HARM}::test_a_driver_that_is_bad_on_one_group_costs_one_node",
    ),
    Mutant(
        "promise 3 a new node",
        "kmm/rules/module/ledger.py",
        "if newest and self.has_passed(group, newest):",
        "if newest:",
        f"{HARM}::test_a_node_that_joins_gets_its_groups_driver_and_not_another_groups",
    ),
    Mutant(
        "promise 4 a lost record",
        f"{NODE}/converge.py",
        "if postponed or is_looked_for:",
        "if postponed:",
        f"{HARM}::test_losing_every_node_modules_config_stops_no_plugin",
    ),
    Mutant(
        "promise 5 Ready",
        "kmm/rules/module/conditions.py",
        "ready = not failures and not waits",
        "ready = True",
        f"{DEFAULTS}::test_a_bad_edit_costs_one_node_and_is_rolled_back",
    ),
    Mutant(
        "promise 1 a repair waits for a job",
        f"{ROLLOUT}/turns.py",
        "if turn.repair and reloads(loaded, turn):",
        "if False:",
        f"{HEALTH}::test_a_repair_waits_for_a_job_and_a_pause_as_an_upgrade_does",
    ),
    Mutant(
        "promise 2 the check",
        f"{NODE}/pulling.py",
        "has_passed = not self.checks or",
        "has_passed = True or",
        f"{CHECKS}::test_an_image_that_would_not_load_costs_no_node",
    ),
    Mutant(
        "promise 2 an oops",
        f"{ROLLOUT}/phases.py",
        "if node.kernel_log.oops:",
        "if False:",
        f"{CHECKS}::test_an_oops_fails_the_canary_which_keeps_its_taint_until_it_has_rebooted",
    ),
    Mutant(
        "promise 2 an outbreak",
        f"{ROLLOUT}/admission.py",
        "(window_open and not nodes.in_doubt)",
        "window_open",
        f"{HEALTH}::test_faults_that_cluster_on_the_new_revision_fail_it",
    ),
    Mutant(
        "promise 3 a held node's boot",
        f"{ROLLOUT}/assign.py",
        "return _hold(case, case.selection.held) if",
        "return case.keep(case.selection.held) if",
        f"{HARM}::test_a_node_held_for_removal_boots_another_kernel_with_what_works_there",
    ),
    Mutant(
        "promise 3 an invalid spec",
        f"{ROLLOUT}/assign.py",
        "    joins_or_boots_while_frozen,\n",
        "",
        f"{MODEL}/test_invalid_spec.py",
    ),
    Mutant(
        "promise 3 a cordoned boot",
        f"{NODE}/workers.py",
        "if blocking and kernel_state.rebooted(node):",
        "if False:",
        f"{HEALTH}::test_a_node_that_reboots_while_cordoned_gets_its_kernel_modules_and_nothing_else",
    ),
    Mutant(
        "promise 4 a loss is no fault",
        f"{NODE}/converge.py",
        "leaving or is_looked_for)",
        "leaving)",
        f"{MISHAPS}::test_a_node_that_serves_is_not_repaired_for_a_lost_record",
    ),
    Mutant(
        "promise 5 lost devices",
        f"{NODE}/converge.py",
        "node.devices.shortfall if service.plugin_wanted else",
        "'' if service.plugin_wanted else",
        f"{HEALTH}::test_devices_that_vanish_show_at_once_and_are_a_fault_after_the_deadline",
    ),
    Mutant(
        "1 wait for the plugin",
        f"{NODE}/workers.py",
        "if node.plugins or plugin_may_run:",
        "if False:",
        f"{STORIES}::test_an_unload_waits_for_a_plugin_that_is_slow_to_stop",
    ),
    Mutant(
        "2 keep the driver",
        f"{NODE}/node_labels.py",
        "stopped if stopped and holders(module, node) else None",
        "None",
        f"{DEFAULTS}::test_a_removal_waits_for_the_users_and_evicts_nobody",
    ),
    Mutant(
        "2 look live first",
        f"{NODE}/converge.py",
        "(label_plan.stops and not only_waits)",
        "False",
        f"{DEFAULTS}::test_a_cordon_leaves_a_job_its_plugin",
    ),
    Mutant(
        "3 notice a reboot",
        f"{NODE}/kernel_state.py",
        "return entry.boot_id == node.status.node_info.boot_id",
        "return True",
        f"{DEFAULTS}::test_a_busy_node_is_upgraded_at_its_boot",
    ),
    Mutant(
        "3 own kernel",
        "kmm/rules/module/resolved.py",
        "revision.config.kernel_version == node.kernel",
        "True",
        f"{DEFAULTS}::test_a_node_keeps_the_version_of_its_label_through_a_change_of_kernel",
    ),
    Mutant(
        "4 a taint",
        f"{ROLLOUT}/assign.py",
        "case.own is None and case.spec.has_loader",
        "case.spec.has_loader",
        f"{STORIES}::test_a_taint_unloads_neither_a_module_nor_its_dependent",
    ),
    Mutant(
        "4 a dependency's taint",
        f"{ROLLOUT}/selection.py",
        " if key not in excused",
        "",
        f"{STORIES}::test_a_taint_unloads_neither_a_module_nor_its_dependent",
    ),
    Mutant(
        "5 pull first",
        f"{NODE}/transition.py",
        "if successor_can_load and not",
        "if not",
        "tests/rules/test_transition.py",
    ),
    Mutant(
        "6 others' taints",
        f"{NODE}/node_taints.py",
        "taints=others + ours",
        "taints=ours",
        f"{HARM}::test_canaries_that_an_autoscaler_removes_do_not_stop_the_rollout",
    ),
    Mutant(
        "7 a cancelled loader",
        f"{NODE}/workers.py",
        "stop(pod, StopMode.CANCEL, ",
        "stop(pod, StopMode.DELETE, ",
        f"{STORIES}::test_a_loader_that_finishes_although_it_was_cancelled_is_undone",
    ),
    Mutant(
        "8 converge",
        f"{NODE}/workers.py",
        "in_this_boot = kernel_state.is_current(worker, node.node)",
        "in_this_boot = True",
    ),
    Mutant(
        "9 show a wait",
        f"{NODE}/describe.py",
        "if loaded and not same_driver(loaded, decision.revision):",
        "if False:",
        f"{NODE_RULES}::test_a_driver_goes_on_serving_under_a_dependent_that_never_unloads",
    ),
    Mutant(
        "6 others' classes",
        "controllers/helpers/device_classes.py",
        "if (owner := class_owner(have)) != [module.key]:",
        "if owner := []:",
        f"{SANDBOX}/test_dra.py::"
        "test_a_class_that_is_refused_or_somebody_elses_is_reported_and_stops_nothing",
    ),
    Mutant(
        "7 the finalizer goes last",
        "controllers/module/reconciler.py",
        "self._plan_deletion(module) if module.gone",
        "(list(plan_release(stored, ())), []) if module.gone",
        f"{DEFAULTS}::test_the_default_limit_holds_no_deletion",
    ),
    Mutant(
        "8 write only a difference",
        "controllers/module/plan.py",
        " in fields.items() if have != new}",
        " in fields.items()}",
        f"{SANDBOX}/test_restart.py::test_a_failing_node_is_not_announced_again_after_a_restart",
    ),
    Mutant(
        "9 quote a failure",
        f"{NODE}/workers.py",
        "if message := pods.failure_message(pod):",
        'if message := "":',
        "tests/rules/test_node.py",
    ),
    Mutant(
        "10 the budget",
        f"{ROLLOUT}/admission.py",
        "budget = max_unavailable(module.policy, nodes.total)",
        "budget = 99",
        "tests/rules/test_admission.py",
    ),
    Mutant(
        "10 a node that joins",
        f"{ROLLOUT}/assign.py",
        "first = safe or (",
        "first = case.spec or (",
        f"{HARM}::test_a_kernel_that_a_bad_edit_maps_waits_while_the_rollout_is_halted",
    ),
    Mutant(
        "10 a node's own revision",
        f"{ROLLOUT}/assign.py",
        "if same_revision(runs, case.spec) else None",
        "if same_driver(runs, case.spec) else None",
        f"{DEFAULTS}::test_under_rolling_the_users_stay_through_the_rollback_of_a_plugin",
    ),
    Mutant(
        "10 a pause",
        f"{ROLLOUT}/selection.py",
        "if by_edit and module.paused:",
        "if False:",
        "tests/rules/test_assign.py::test_a_pause_also_holds_an_edit_that_adds_a_dependency",
    ),
    Mutant(
        "10 dependents",
        f"{ROLLOUT}/judge.py",
        "return node.dependent_down",
        'return ""',
        "tests/rules/test_phases.py",
    ),
    Mutant(
        "11 an earlier load",
        f"{NODE}/kernel_state.py",
        "if earlier := report.earlier:",
        "if earlier := None:",
        f"{SANDBOX}/test_kernel_record.py",
    ),
    Mutant(
        "12 one owner",
        f"{ROLLOUT}/snapshot.py",
        "rival=rivalry.rival(module),",
        "",
        f"{STORIES}::test_a_loader_that_is_added_waits_for_the_owner_of_its_kernel_module",
    ),
    Mutant(
        "13 slow down",
        "controllers/runtime/backoff.py",
        "return setback is None or now >= setback.retry_at",
        "return True",
        "tests/framework/test_writer.py",
    ),
    Mutant(
        "13 log each action",
        "controllers/runtime/writer.py",
        "log.info(action.name, **action.fields, reason=action.reason)",
        "pass",
        "tests/framework/test_writer.py",
    ),
    Mutant(
        "health: no unload after an oops",
        f"{ROLLOUT}/assign.py",
        "if case.own and case.own.oops_in(case.node.node) else",
        "if False else",
        f"{MISHAPS}::test_nothing_but_a_reboot_ends_the_wait_after_an_oops",
    ),
    Mutant(
        "health: each repair once",
        f"{NODE}/repair.py",
        "if step not in tried and",
        "if",
        f"{HEALTH}::test_a_node_that_keeps_breaking_runs_out_of_repairs_for_a_week",
    ),
    Mutant(
        "health: maxUnhealthy",
        f"{ROLLOUT}/admission.py",
        "module.paused or nodes.too_many_unhealthy",
        "module.paused",
        f"{HEALTH}::test_with_too_many_unhealthy_nodes_none_is_repaired",
    ),
    Mutant(
        "health: an edit's fault",
        f"{ROLLOUT}/turns.py",
        "(unhealthy and unhealthy.own_fault) or",
        "unhealthy or",
        f"{HEALTH}::test_a_bad_edit_of_the_plugin_is_no_fault_of_the_nodes_and_is_not_repaired",
    ),
    Mutant(
        "health: time to come up",
        f"{ROLLOUT}/turns.py",
        "or unhealthy.may_recover ",
        "",
        f"{MISHAPS}::test_a_node_that_was_mended_by_hand_gets_time_to_come_up",
    ),
    Mutant(
        "health: a new kernel's image",
        f"{NODE}/health.py",
        "was_broken = since and (",
        "was_broken = (",
        f"{MISHAPS}::test_an_image_that_does_not_load_on_a_new_kernel_is_no_fault_of_the_node",
    ),
    Mutant(
        "health: a worker that hangs",
        f"{NODE}/workers.py",
        "and pod.metadata.deleting:\n        abandon",
        "and False:\n        abandon",
        f"{MISHAPS}::test_an_unload_that_hangs_does_not_keep_a_node_from_its_reboot",
    ),
    Mutant(
        "health: one taint follows the other",
        f"{ROLLOUT}/assignment_notes.py",
        " or taints.upgraded_by(case.node.node):",
        ":",
        f"{MISHAPS}::test_it_does_not_return_where_the_upgrade_has_seen_the_node_serve",
    ),
    Mutant(
        "health: the check keeps the taint",
        f"{ROLLOUT}/startup_taints.py",
        "and not is_on_trial ",
        "",
        f"{MISHAPS}::test_a_turn_does_not_lift_the_startup_taint_of_a_node_that_fails_its_check",
    ),
    Mutant(
        "12 a hand-over",
        f"{NODE}/transition.py",
        "if cause is Cause.NOT_WANTED and (heir := node.heir):",
        "if heir := None:",
        f"{HEALTH}::test_a_node_that_moves_to_a_module_with_the_same_driver_reloads_nothing",
    ),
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
    print(f"{mutant.invariant:36} {verdict}  {cause[1:90].strip()}", flush=True)
    return run.returncode == 1


if __name__ == "__main__":
    chosen = [each for each in MUTANTS if any(w in each.invariant for w in sys.argv[1:] or [""])]
    # A test that fails as it is would seem to catch anything.
    tests = sorted({each.test for each in chosen})
    subprocess.run([sys.executable, "-m", "pytest", "-xq", *tests], cwd=ROOT, check=True)
    sys.exit(list(map(caught, chosen)).count(False))
