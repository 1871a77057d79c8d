import dataclasses

from msgspec.structs import replace

from controllers.module.plan import Findings, plan_status
from informers.resource import Key, Meta
from kmm import labels
from kmm.api.core import DaemonSet, DaemonSetSpec, LabelSelector, Template, TemplateSpec
from kmm.api.module import Counts, Module, ModuleSpec, ModuleStatus
from kmm.rules.module.conditions import conditions
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.states import Reason, State
from tests.rules.values import rolling

MODULE = Module(Meta("gpu", "ns", finalizers=(labels.MODULE_FINALIZER,)), ModuleSpec({}))


def summed_up(nodes, module=MODULE, now="then"):
    return {c.type: c for c in conditions(ResolvedModule(Key("ns", "gpu"), module), [], nodes, now)}


def test_a_failure_quotes_its_cause_and_names_its_nodes():
    found = summed_up({(State.READY, ""): {"a"}, (State.LOAD_FAILED, "modprobe: no"): {"c", "b"}})
    assert {kind: each.status for kind, each in found.items()} == {
        "Ready": "False",
        "Progressing": "False",
        "Degraded": "True",
        "Reconciling": "True",
        "Stalled": "False",
    }
    assert found["Degraded"].message == "2 nodes: b, c (modprobe: no)"


def test_a_tainted_node_is_named_and_does_not_hold_ready_back():
    ready = summed_up({(State.READY, ""): {"a"}, (State.TAINTED, "x:NoSchedule"): {"b"}})["Ready"]
    assert ready.status == "True"
    assert "b (x:NoSchedule)" in ready.message


def test_messages_are_bounded_at_any_cluster_size():
    states = list(State)
    nodes = {
        (states[n % len(states)], f"{n} {'long ' * 500}"): {f"{n}-{i}{'x' * 245}" for i in range(9)}
        for n in range(500)
    }
    assert max(len(each.message) for each in summed_up(nodes).values()) <= 8000


def test_a_condition_keeps_its_time_while_its_status_stays():
    before = tuple(summed_up({(State.LOADING, ""): {"a"}}).values())
    module = replace(MODULE, status=ModuleStatus(conditions=before))
    after = summed_up({(State.LOAD_FAILED, "no"): {"a"}}, module, "now")
    times = {kind: each.last_transition_time for kind, each in after.items()}
    assert times == {"Ready": "then", "Progressing": "now", "Degraded": "now"} | {
        "Reconciling": "then",
        "Stalled": "then",
    }


def test_terminal_escapes_are_quoted():
    found = summed_up({(State.NO_KERNEL_MAPPING, "6.8\x1b[2J\x9b"): {"a"}})
    assert found["Degraded"].message == r"1 node: a (6.8\x1b[2J\x9b)"


def test_the_event_and_the_log_do_not_quote_a_builder():
    nodes = {Reason(State.IMAGE_FAILED, "the build Pod failed: hunter2"): {"a"}}
    for more in ({}, {Reason(State.LOAD_FAILED, "modprobe: no"): {"b"}}):
        found = Findings(nodes | more, Counts(), [], None)
        (write,) = plan_status(ResolvedModule(Key("ns", "gpu"), MODULE), found, "now")
        assert "hunter2" in repr(write.request)
        assert "ImageFailed" in repr(write.actions)
        assert "hunter2" not in repr(write.actions)


def test_a_module_is_not_ready_before_its_daemon_sets_are_taken_over():
    template = Template(Meta(), TemplateSpec())
    inherited = DaemonSet(Meta("gpu-dra-x"), DaemonSetSpec(LabelSelector(), template))
    module = dataclasses.replace(rolling(), daemon_sets=(inherited,))
    ready, *_ = conditions(module, [], {}, "2030-01-01T12:00:00Z")
    assert (ready.status, ready.reason) == ("False", "UpdatingPlugin")
