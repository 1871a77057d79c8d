"""What a spoke's broken nodes mean for the fleet. Its status comes from the spoke's own rules."""

import pytest
from msgspec import to_builtins

from kmm.api.module import MODULES
from kmm.rules.module.conditions import conditions
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.health import Vitals
from kmm.rules.rollout.summary import ModuleSummary, NodeResult, Trait
from kmm.rules.states import Reason, State
from tests.hub.manifests import progressive
from tests.hub.server import decode
from tests.hub.world import World

BROKEN = (Trait.FAULTY, Trait.OWN_FAULT)
NODES = {
    "ready": NodeResult(reason=Reason(State.READY)),
    "waiting": NodeResult(reason=Reason(State.WAITING_FOR_TURN)),
    "dead": NodeResult(reason=Reason(State.UNHEALTHY, "no devices"), traits=BROKEN),
    "dying": NodeResult(
        reason=Reason(State.WAITING_FOR_DEVICES),
        traits=(Trait.FAULTY,),
        vitals=Vitals(own_fault=True),
    ),
    "dead-in-its-turn": NodeResult(
        reason=Reason(State.PLUGIN_FAILED), traits=(*BROKEN, Trait.UPGRADING)
    ),
    "unloadable": NodeResult(reason=Reason(State.LOAD_FAILED, "no")),
    "oopsed": NodeResult(reason=Reason(State.NEEDS_REBOOT, "an oops")),
}


def report(world, cluster, nodes, upgraded=False):
    world.fetch(cluster)
    summary, module = ModuleSummary(), decode(MODULES, world.modules[cluster] | {"status": {}})
    for number, kind in enumerate(nodes.split(), 1):
        summary.file(f"node-{number}", NODES[kind])
    resolved, generation = ResolvedModule(module.metadata.key, module), module.metadata.generation
    now, count = f"{world.now:%FT%TZ}", len(summary.results)
    status = {
        "observedGeneration": generation,
        "moduleLoader": {"desiredNumber": count, "availableNumber": count},
        "rollout": {"observedGeneration": generation, "attempt": "1", "canaryPassed": upgraded},
        "conditions": conditions(resolved, [], summary.reasons, now, summary.own_faults()),
        "nodeFaults": summary.node_faults(),
    }
    world.report(cluster, to_builtins(status))


def edited(nodes, **settings):
    """Return a fleet whose canary, a, had these nodes before the edit."""
    world = World("abc", progressive(**settings)).install()
    for cluster in "abc":
        report(world, cluster, nodes)
    world.upgrade_to("v2")
    assert world.having("v2") == "a"
    return world


def truths(world):
    return {each.type for each in world.status.conditions if each.status == "True"}


@pytest.mark.parametrize("before", ["dead", "dying"])
def test_a_node_that_was_broken_before_neither_fails_nor_holds_a_turn_and_is_named(before):
    world = edited(f"{before} ready")
    for nodes in ("dead waiting", "dead-in-its-turn waiting"):
        report(world, "a", nodes)
        assert (world.state("a"), world.status.rollout.halted) == ("Upgrading", False)
    for cluster in "abc":
        report(world, cluster, "dead ready", upgraded=True)
    assert world.status.rollout.proven_revision == world.status.rollout.revision
    assert truths(world) == {"Degraded"}
    assert world.condition("Degraded").reason == "NodesUnhealthy"
    assert "node-1 (no devices)" in world.condition("Degraded").message


def test_a_cluster_whose_node_awaits_its_deadline_is_not_called_ready():
    world = World("a").install()
    report(world, "a", "dying ready")
    assert "Ready" not in truths(world)


def test_an_old_fault_hides_no_failure_of_the_edit():
    world = edited("dead ready")
    report(world, "a", "dead unloadable")
    assert (world.state("a"), world.status.rollout.halted) == ("ClusterDegraded", True)


def test_a_node_that_breaks_in_the_soak_fails_the_turn_until_a_retry_accepts_it():
    world = edited("dead ready ready", minSuccessTime="1h")
    report(world, "a", "dead ready ready", upgraded=True)
    report(world, "a", "dead dying ready", upgraded=True)
    world.wait(hours=2)
    assert (world.having("v2"), world.status.rollout.halted) == ("a", False)
    report(world, "a", "dead dead ready", upgraded=True)
    assert world.status.rollout.halted
    world.retry()
    report(world, "a", "dead dead ready", upgraded=True)
    world.wait(hours=2)
    assert (world.having("v2"), world.status.rollout.canary_passed) == ("ab", True)


@pytest.mark.parametrize("upgraded", [False, True])
def test_a_cluster_without_a_healthy_node_proves_nothing_and_holds_nobody(upgraded):
    world = edited("dead dead", maxConcurrency=3)
    report(world, "a", "dead dead", upgraded)
    assert (world.having("v2"), world.status.rollout.canary_passed) == ("ab", False)


def test_repair_takes_turns_and_a_cluster_with_a_healthy_node_proves_it():
    world = World("abc", progressive(maxConcurrency=3)).install()
    assert world.edit(repair={"steps": ["Reboot"]}) == {"a"}
    report(world, "a", "ready")
    assert all(world.manifest(each)["spec"]["repair"]["steps"] for each in "abc")


def test_a_node_that_needs_a_reboot_stalls_the_fleet():
    world = edited("ready ready")
    report(world, "a", "oopsed ready")
    assert (world.condition("Stalled").reason, world.status.rollout.halted) == ("NeedsReboot", True)
