"""How an edit moves from cluster to cluster."""

import random

import msgspec
import pytest

from kmm import labels
from kmm.rules.hub.plan import plan_fleet
from kmm.sandbox.ocm.work_status import feedback_on, work_status
from tests.hub.manifests import K1, K2, image, loader, module_status, progressive
from tests.hub.world import World

GO_SPOKE = {"moduleLoader": {"desiredNumber": 2, "availableNumber": 2}}


def upgrading(clusters="abcd", **settings):
    """Return a fleet that is healthy with v1, and has just been edited to v2."""
    world = World(clusters, progressive(**settings)).install()
    assert world.condition("Ready").reason == "AllClustersReady"
    world.upgrade_to("v2")
    return world


def test_all_gives_every_cluster_the_edit_at_once_and_still_names_a_failure():
    world = World().install()
    assert world.upgrade_to("v2") == set("abc")
    assert world.condition("Progressing").status == "True"
    world.report("b", failure="Exec format error")
    assert "b (node-1: Exec format error)" in world.condition("Degraded").message
    world.retry()
    assert labels.ROLLOUT_RETRY in world.manifest("b")["metadata"]["annotations"]


@pytest.mark.parametrize(
    ("concurrency", "after_canary"), [(1, "ab"), (2, "abc"), ("50%", "abc"), ("1%", "ab")]
)
def test_one_cluster_goes_first_and_then_as_many_as_allowed(concurrency, after_canary):
    world = upgrading(maxConcurrency=concurrency)
    assert world.having("v2") == "a"
    world.report("a", ready=False, upgraded=True)
    assert world.having("v2") == "a"
    world.succeed("a")
    assert world.having("v2") == after_canary
    for name in "bcd":
        world.succeed(name)
    assert world.condition("Ready").message == "ready on 4 clusters"
    assert world.status.rollout.proven_revision == world.status.rollout.revision
    assert len(world.revisions) == 1


def test_a_report_about_an_earlier_generation_proves_nothing():
    world = upgrading("ab")
    world.succeed("a")
    world.succeed("b")
    world.upgrade_to("v3")
    world.fetch("a")
    world.run()
    assert world.having("v3") == "a", "the feedback is about the Module before"
    world.poll("a")
    assert world.having("v3") == "a", "the spoke has not observed the edit"
    world.modules["a"]["status"]["observedGeneration"] += 1
    world.poll("a")
    assert world.having("v3") == "a", "its rollout has not"
    world.modules["a"]["status"]["rollout"]["observedGeneration"] += 1
    world.poll("a")
    assert world.having("v3") == "ab"


def test_a_cluster_that_upgraded_no_node_hands_the_canarys_part_on():
    world = upgrading(maxConcurrency=3)
    world.report("a")
    world.join("e")
    world.run()
    assert (world.having("v2"), world.having("v1")) == ("ab", "cde")


@pytest.mark.parametrize(
    ("report", "reason", "quoted"),
    [
        ({"failure": "Exec format error"}, "RolloutFailed", "a (node-1: Exec format error)"),
        ({"degraded": "PullFailed"}, "ClusterDegraded", "a (PullFailed: its words)"),
    ],
)
def test_a_failure_halts_the_fleet_and_new_clusters_get_the_proven_spec(report, reason, quoted):
    world = upgrading()
    world.report("a", **report)
    world.join("e")
    world.wait(hours=100)
    assert (world.having("v2"), world.having("v1")) == ("a", "bcde")
    assert world.condition("Degraded").reason == reason
    assert quoted in world.condition("Degraded").message
    assert (world.condition("Progressing").reason, world.status.number_failed) == ("Applying", 1)
    world.report("e")
    assert (world.condition("Progressing").status, world.condition("Progressing").reason) == (
        "False",
        "Halted",
    )


def test_a_module_that_the_spoke_refuses_halts_the_fleet_with_the_cause():
    world = upgrading()
    world.fetch("a", refusal='namespaces "drivers" not found')
    world.run()
    assert world.status.rollout.halted
    assert 'a (namespaces "drivers" not found)' in world.condition("Degraded").message


def test_a_first_module_that_the_spoke_refuses_is_failing_and_not_progressing():
    world = World("a")
    world.run()
    world.fetch("a", refusal="no")
    world.run()
    assert (world.state("a"), world.condition("Progressing").status) == ("ApplyFailed", "False")


def test_the_last_report_of_a_module_that_was_deleted_on_the_spoke_proves_nothing():
    world = upgrading(minSuccessTime="1m")
    world.succeed("a")
    [manifest] = world.works["a"]["status"]["resourceStatus"]["manifests"]
    manifest["conditions"][-1] = {"type": "Available", "status": "False"}
    world.wait(hours=1)
    assert world.having("v2") == "a"


def test_new_clusters_get_the_edit_after_its_canary_but_not_after_a_later_failure():
    world = upgrading()
    world.succeed("a")
    world.join("e")
    world.report("b", ready=False)
    world.report("b", failure="broken")
    world.join("f")
    world.run()
    assert (world.having("v2"), world.having("v1")) == ("abe", "cdf")


@pytest.mark.parametrize("tolerated", [1, "25%"])
def test_max_failures(tolerated):
    world = upgrading(maxFailures=tolerated, maxConcurrency=3)
    world.report("a", failure="broken")
    assert world.having("v2") == "ab"
    world.report("b", failure="broken")
    assert (world.having("v2"), world.status.rollout.halted) == ("ab", True)


def test_a_retry_goes_to_the_failed_cluster_and_its_old_failure_does_not_count():
    world = upgrading()
    world.report("a", failure="broken")
    assert world.retry() == {"a"}
    world.report("a", failure="broken")
    assert (world.state("a"), world.status.rollout.halted) == ("Upgrading", False)
    world.report("a", failure="broken", attempt="2")
    assert world.status.rollout.halted
    world.retry()
    world.succeed("a")
    assert world.having("v2") == "ab"


@pytest.mark.parametrize(("version", "having"), [("v3", "b"), ("v1", "abcd")])
def test_the_next_edit_goes_first_to_the_cluster_that_failed(version, having):
    world = upgrading()
    world.report("a", upgraded=False)
    world.report("b", failure="broken")
    world.upgrade_to(version)
    if version == "v1":
        world.succeed("b")
    assert world.having(version) == having
    assert not world.status.rollout.halted


def test_an_edit_that_changes_nothing_for_the_failed_cluster_keeps_the_halt():
    world = upgrading()
    world.report("a", failure="broken")
    world.upgrade_to("v2", kernelMappings=[{"literal": "other"}, {"regexp": "^.+$"}])
    assert (world.having("v2"), world.status.rollout.halted) == ("a", True)


def test_the_halt_lasts_until_the_failed_clusters_fix_has_its_image():
    world = World("a", progressive())
    world.join("b", K2)
    world.install().upgrade_to("v2")
    world.report("a", failure="broken")
    world.image_states = {image("v3"): {}}
    world.upgrade_to("v3")
    assert (world.having("v3"), world.status.rollout.halted) == ("", True)
    world.image_states = {}
    world.run()
    assert world.having("v3") == "a"


def test_a_mistyped_selector_empties_one_cluster_unless_a_retry_accepts_it():
    world = World("abc", progressive()).install()
    for typo in ("ture", "treu"):
        assert world.edit(selector={"example.com/gpu": typo}) == {"a"}
        assert world.report("a", nodes=0) == {"a"}
        assert (world.state("a"), world.status.rollout.halted) == ("NoNodesLeft", True)
    world.retry()
    for name in "abc":
        world.report(name, nodes=0)
    assert world.condition("Ready").message == "ready on 3 clusters"


def test_helm_and_flux_wait_for_a_rollout_and_give_up_on_a_failed_one():
    def flags():
        return world.condition("Reconciling").status, world.condition("Stalled").status

    world = upgrading("a")
    assert flags() == ("True", "False")
    world.report("a", failure="broken")
    assert flags() == ("False", "True")
    world.retry()
    world.succeed("a")
    assert flags() == ("False", "False")


def test_an_edit_that_is_only_planned_is_not_shown_as_delivered():
    world = upgrading("ab")
    world.fetch("a")
    world.modules["a"]["status"] = module_status(2, upgraded=True)
    world.works["a"]["status"] = work_status(
        2, "", feedback_on(world.works["a"]["spec"], world.modules["a"])
    )
    _, waiting = plan_fleet(world.view()).results
    assert waiting.revision == world.status.rollout.proven_revision
    assert waiting.findings == (("Upgrading", "the hub has yet to write its ManifestWork"),)


def test_min_success_time_starts_again_when_the_cluster_stumbles():
    world = upgrading(minSuccessTime="10m", progressDeadline="1h")
    world.succeed("a")
    assert (world.state("a"), world.plan.seconds_until_due) == ("Soaking", 600)
    world.wait(minutes=9)
    world.report("a", ready=False, upgraded=True)
    world.succeed("a")
    world.wait(minutes=9)
    assert world.having("v2") == "a"
    world.wait(minutes=1)
    assert world.having("v2") == "ab"


def test_progress_deadline_halts_until_the_cluster_is_healthy_after_all():
    world = upgrading(progressDeadline="30m")
    world.report("a", ready=False)
    world.wait(minutes=29)
    assert (world.state("a"), world.plan.seconds_until_due) == ("Upgrading", 60)
    world.wait(minutes=1)
    world.report("a", ready=False)
    assert (world.state("a"), world.having("v2")) == ("ProgressDeadlineExceeded", "a")
    world.succeed("a")
    assert world.having("v2") == "ab"


def test_a_pause_reaches_the_clusters_starts_none_and_stops_the_deadline():
    world = upgrading(progressDeadline="30m")
    revision = world.status.rollout.revision
    world.edit(upgradePolicy={"paused": True})
    assert world.manifest("a")["spec"]["upgradePolicy"]["paused"]
    world.wait(hours=5)
    assert (world.state("a"), world.status.rollout.revision) == ("Upgrading", revision)
    for name in "abcd":
        world.succeed(name)
    assert (world.having("v2"), world.condition("Progressing").reason) == ("a", "Paused")
    world.edit(upgradePolicy={"paused": None})
    assert world.having("v2") == "ab"
    assert "paused" not in world.manifest("b")["spec"]["upgradePolicy"]


def test_an_unreachable_cluster_is_skipped_and_named_and_takes_its_turn_when_it_is_back():
    world = World("ab", progressive()).install()
    world.set_reachable("a", False)
    world.upgrade_to("v2")
    world.succeed("b")
    assert world.having("v2") == "b"
    ready = world.condition("Ready")
    assert (ready.reason, ready.message) == ("Unreachable", "1 cluster: a (it is skipped)")
    world.set_reachable("a", True)
    world.run()
    assert world.having("v2") == "ab"


def test_an_edit_that_a_silent_cluster_never_fetched_is_withdrawn():
    world = upgrading(maxConcurrency=3)
    world.set_reachable("a", False)
    world.run()
    assert (world.having("v2"), world.having("v1")) == ("b", "acd")


def test_a_cluster_that_goes_silent_in_its_turn_holds_the_rollout_until_a_retry():
    world = upgrading(maxConcurrency=3, minSuccessTime="1m")
    world.succeed("a")
    world.set_reachable("a", False)
    world.wait(hours=1)
    assert world.having("v2") == "a"
    assert world.condition("Progressing").status == "False"
    world.retry()
    assert world.having("v2") == "ab"


def test_a_new_cluster_that_only_the_edit_serves_is_not_left_without_a_driver():
    world = World(
        "a", progressive(), moduleLoader=loader(kernelMappings=[{"literal": K1}])
    ).install()
    del world.clusters["a"]
    world.join("b", K2)
    world.upgrade_to("v2")
    assert world.images("b") == {K2: image("v2", K2)}


def test_a_go_spoke_is_no_canary():
    world = World("abc", progressive(maxConcurrency=2)).install()
    world.report("a", GO_SPOKE)
    world.upgrade_to("v2")
    world.report("b")
    world.report("c")
    assert (world.having("v2"), world.state("a")) == ("bc", "NoCanary")
    world.upgrade_to("v3")
    world.succeed("b")
    assert world.having("v3") == "abc"
    world.report("a", GO_SPOKE)
    assert world.state("a") == "Ready"


def test_a_node_without_a_mapping_does_not_keep_its_cluster_from_finishing():
    world = upgrading()
    world.report("a", upgraded=True, degraded="NoKernelMapping")
    assert (world.having("v2"), world.state("a")) == ("ab", "NoKernelMapping")


def test_a_cluster_that_waits_for_its_window_has_not_finished_whatever_else_it_lacks():
    world = upgrading()
    status = module_status(2, upgraded=True, degraded="NoKernelMapping")
    status["conditions"][1]["reason"] = "WaitingForWindow"
    world.report("a", status)
    assert (world.having("v2"), world.status.rollout.halted) == ("a", False)


def test_a_new_kernel_waits_for_no_turn_and_gets_its_own_clusters_revision():
    world = upgrading()
    world.report("a", failure="broken")
    world.claim("a", K1, K2)
    world.claim("d", K1, K2)
    world.run()
    assert world.images("d") == {K1: image("v1"), K2: image("v1", K2)}
    assert (world.having("v2"), world.status.rollout.halted) == ("a", True)


@pytest.mark.parametrize("strategy", [None, progressive()], ids=["All", "Progressive"])
def test_a_failed_cluster_is_not_edited_for_a_new_kernel_but_its_proven_image_is_made(strategy):
    world = World("a", strategy).install()
    world.upgrade_to("v2")
    world.report("a", failure="broken")
    world.claim("a", K1, K2)
    assert world.run() == set()
    assert image("v1", K2) in [each["image"] for each in world.wanted_images()]
    world.retry()
    assert world.images("a")[K2] == image("v2", K2)


def test_a_halt_outlasts_a_report_that_is_out_of_date():
    world = upgrading()
    world.report("a", degraded="LoadFailed")
    world.claim("a", K1, K2)
    world.run()
    world.fetch("a")
    world.poll("a")
    assert (world.having("v2"), world.status.rollout.halted) == ("a", True)


def test_the_canarys_proof_outlasts_a_change_of_its_kernels():
    world = upgrading(maxConcurrency=2)
    world.report("a", ready=False, upgraded=True)
    world.claim("a", K1, K2)
    world.run()
    world.report("a", upgraded=False)
    assert world.having("v2") == "abc"


def test_a_mapping_that_the_user_adds_for_a_new_kernel_takes_no_turn():
    world = World("abc", progressive(), moduleLoader=loader(kernelMappings=[{"literal": K1}]))
    for name in "abc":
        world.claim(name, K1, K2)
    world.install().upgrade_to("v1", kernelMappings=[{"literal": K1}, {"literal": K2}])
    assert all(K2 in world.images(name) for name in "abc")


def test_an_edit_for_another_kernel_takes_no_turn_and_is_not_trusted_for_that():
    world = World("a", progressive())
    world.join("b", K2)
    world.install()
    world.upgrade_to(
        "v1", kernelMappings=[{"literal": K2, "containerImage": image("v2")}, {"regexp": "^.+$"}]
    )
    assert (world.having("v2"), world.state("a")) == ("b", "Ready")
    world.claim("a", K1, K2)
    world.run()
    assert world.images("a")[K2] == image("v1", K2)


def test_the_status_stays_small_with_many_failing_clusters():
    world = World([f"cluster-{number}" for number in range(300)])
    world.run()
    for name in world.works:
        world.fetch(name, refusal=name + "x" * 5000)
    world.run()
    assert world.status.number_failed == 300
    assert len(msgspec.json.encode(world.status)) < 8000


@pytest.mark.parametrize("seed", range(12))
def test_a_bad_driver_reaches_one_cluster_whatever_else_happens(seed):
    chance = random.Random(seed)
    world = upgrading("abcde", maxConcurrency=3, progressDeadline=chance.choice(["None", "5m"]))
    fetched = set()
    for step in range(40):
        name = chance.choice(sorted(world.works))
        reachable = world.clusters[name]["status"]["conditions"][0]["status"] == "True"
        match chance.randrange(8):
            case 0 | 1 | 2 if reachable:
                bad = name in world.having("v2")
                fetched |= {name} if bad else set()
                outcomes = [{"ready": False}, {"failure": "broken"}, {"degraded": "LoadFailed"}]
                world.report(name, **chance.choice(outcomes) if bad else {})
            case 3:
                world.set_reachable(name, not reachable)
            case 4 if reachable:
                world.claim(name, *chance.sample([K1, K2], chance.randrange(3)))
            case 5:
                world.join(chr(ord("A") + step % 26) + "-" * (step // 26), chance.choice([K1, K2]))
            case 6:
                world.edit(upgradePolicy={"paused": chance.choice([True, None])})
        world.wait(minutes=1)
        assert len(fetched) <= 1
        assert (
            sum(any(i.endswith("v2") for i in world.images(n).values()) for n in world.works) <= 1
        )
