"""The cases of the node rules that the seeded histories do not reach."""

import pytest
from msgspec.structs import replace

from informers.resource import Meta
from kmm import labels
from kmm.api.core import NodeInfo, NodeStatus, Pod, PodStatus
from kmm.api.nmc import NmcSpec, NmcStatus, NodeModulesConfig
from kmm.rules.node.model import ModuleOnNode, StartWorker, StopMode
from kmm.rules.pods import Worker
from kmm.rules.rollout.snapshot import plan_node
from kmm.rules.states import State
from tests.harness import build
from tests.rules.values import (
    KERNEL,
    KEY,
    READY,
    entry,
    exited,
    loaded,
    module_of,
    node,
    snapshot,
    with_loader,
)


def actions(plan):
    return [step.action if isinstance(step, StartWorker) else step.mode for step in plan.steps]


def config_with(*modules):
    entries = tuple(map(loaded, modules))
    return NodeModulesConfig(Meta("n"), NmcSpec(entries), NmcStatus(entries))


@pytest.mark.parametrize(
    ("modprobe", "reloads"),
    [
        pytest.param({"dirName": "/opt/", "firmwarePath": "fw"}, False, id="another spelling"),
        pytest.param({"args": {"unload": ["-f"]}}, False, id="arguments for unloading"),
        pytest.param({"args": {"load": ["-f"]}}, True, id="arguments for loading"),
        pytest.param({"parameters": ["debug=1"]}, True, id="a parameter"),
    ],
)
def test_only_a_change_to_what_is_loaded_reloads(modprobe, reloads):
    base = {"moduleName": "gpu", "firmwarePath": "/fw"}
    view = ModuleOnNode(node(READY), recorded=loaded(with_loader(modprobe=base)))
    assert plan_node(with_loader(modprobe=base | modprobe), view).leaving is reloads


@pytest.mark.parametrize(
    ("change", "state"),
    [
        ({"kernelMappings": [{"literal": "7.0"}]}, State.NO_KERNEL_MAPPING),
        ({"kernelMappings": [{"regexp": "("}]}, State.READY),
    ],
    ids=["its mapping is gone", "the spec is invalid"],
)
def test_a_broken_edit_leaves_a_working_driver_alone(change, state):
    before = with_loader()
    plan = plan_node(
        with_loader(**change), ModuleOnNode(node(READY), entry(before), loaded(before))
    )
    assert (plan.state, plan.labels, plan.steps) == (state, {}, ())
    assert plan.wanted == entry(before)


@pytest.mark.parametrize(("since", "steps"), [("2030-03", []), ("2030-01", ["Load"])])
def test_a_record_without_a_boot_is_judged_by_when_the_node_came_up(since, steps):
    old = replace(entry(with_loader()), last_transition_time=since)
    assert actions(plan_node(with_loader(), ModuleOnNode(node(READY), old, old))) == steps


@pytest.mark.parametrize(
    ("code", "still_loaded"), [(1, True), (3, False), (137, False), (0, False)]
)
def test_a_cancelled_unloader_is_believed_only_if_it_changed_nothing(code, still_loaded):
    meta = Meta(deletion_timestamp="now", finalizers=(labels.WORKER_FINALIZER,))
    module = with_loader()
    worker = Worker(Pod(meta, status=exited(code)), "Unload", loaded(module))
    plan = plan_node(module, ModuleOnNode(node(), recorded=loaded(module), worker=worker))
    assert [(step.pod, step.mode) for step in plan.steps] == [(worker.pod, StopMode.DELETE)]
    assert (plan.recorded is not None, READY in plan.labels) == (still_loaded, still_loaded)


def test_a_worker_that_the_kubelet_rejected_is_retried_and_says_why():
    rejected = Pod(Meta(), status=PodStatus("Failed", "OutOfpods", "the node is full"))
    worker = Worker(rejected, "Load", loaded(with_loader()))
    plan = plan_node(with_loader(), ModuleOnNode(node(), worker=worker))
    assert actions(plan) == [StopMode.RETRY]
    assert plan.reason == (State.LOAD_FAILED, "OutOfpods the node is full")


def test_removing_an_in_tree_module_waits_for_the_plugin_except_after_a_reboot():
    module, plugins = with_loader(inTreeModulesToRemove=["gpu"]), (Pod(Meta("plugin", "ns")),)
    assert plan_node(module, ModuleOnNode(node(), plugins=plugins)).state is State.STOPPING_PLUGIN
    rebooted = ModuleOnNode(
        node(), recorded=replace(loaded(module), boot_id="old"), plugins=plugins
    )
    assert actions(plan_node(module, rebooted)) == ["Load"]


def test_a_worker_whose_deletion_was_cut_short_is_deleted_again():
    marked = Meta(deletion_timestamp="now", deletion_grace_period_seconds=0)
    worker = Worker(Pod(marked, status=exited(0)), "Load", loaded(with_loader()))
    plan = plan_node(with_loader(), ModuleOnNode(node(), worker=worker))
    assert actions(plan) == [StopMode.DELETE]


def test_a_node_keeps_its_earlier_version_through_a_boot_into_an_unmapped_kernel():
    old = with_loader(version="1", kernelMappings=[{"literal": KERNEL}])
    module, home = with_loader([old], version="2"), node()
    home.metadata.labels.update({labels.version_module(*KEY): "1"})
    assert plan_node(module, ModuleOnNode(home)).wanted is None

    home.metadata.labels.update({labels.version_worker_pod(*KEY): "1"})
    away = plan_node(
        module, ModuleOnNode(replace(home, status=NodeStatus(NodeInfo("7.0", "next"))))
    )
    assert (away.state, away.labels) == (State.NO_KERNEL_MAPPING, {})
    assert plan_node(module, ModuleOnNode(home)).wanted == entry(old)


def test_the_image_that_an_unloader_will_need_is_still_needed():
    old = with_loader(image="old:1")
    plan = plan_node(
        with_loader([old], image="new:1"), ModuleOnNode(node(READY), recorded=loaded(old))
    )
    assert [each.image for each in plan.images] == ["new:1", "old:1"]


def above(name, other, strategy="Manual"):
    needs = {"selector": {labels.ready("ns", other): ""}, "moduleLoader": build.loader()}
    return module_of(name, upgradePolicy={"strategy": strategy}, **needs)


@pytest.mark.parametrize(
    ("strategy", "state"), [("Manual", State.WAITING_FOR_REBOOT), ("Rolling", State.SKIPPED)]
)
def test_a_driver_goes_on_serving_under_a_dependent_that_never_unloads(strategy, state):
    edited = build.loader(modprobe={"moduleName": "gpu", "parameters": ["debug=1"]})
    gpu = module_of(moduleLoader=edited, upgradePolicy={"strategy": strategy})
    modules = gpu, middle, top = gpu, above("middle", "gpu"), above("top", "middle", "OnReboot")
    served = node(*(labels.ready(*each.key) for each in modules))
    seen = snapshot(served, config_with(with_loader(), middle, top), *modules)

    assert seen.plan(KEY).state is state
    assert [(seen.plan(m.key).labels, seen.plan(m.key).steps) for m in modules] == [({}, ())] * 3


def test_modules_wait_in_a_chain_for_a_dependency_that_has_not_loaded():
    modules = with_loader(), above("middle", "gpu"), above("top", "middle")
    seen = snapshot(node(), None, *modules)
    assert [seen.plan(each.key).reason for each in modules[1:]] == [
        (State.WAITING_FOR_DEPENDENCY, "ns/gpu"),
        (State.WAITING_FOR_DEPENDENCY, "ns/middle"),
    ]


def test_a_kernel_module_has_one_owner_whichever_way_its_name_is_spelt():
    first, second = (
        module_of(
            name,
            moduleLoader=build.loader(modprobe={"moduleName": kernel_module}),
            upgradePolicy={"strategy": "Manual"},
        )
        for name, kernel_module in (("a", "my-gpu"), ("b", "my_gpu"))
    )
    waits = (State.WAITING_FOR_OWNER, "the Module ns/a has the kernel module my_gpu")
    fresh = snapshot(node(), None, first, second)
    assert (actions(fresh.plan(first.key)), fresh.plan(second.key).reason) == (["Load"], waits)

    taken = snapshot(node(labels.ready("ns", "b")), config_with(second), first, second)
    assert [taken.plan(m.key).state for m in (first, second)] == [
        State.WAITING_FOR_OWNER,
        State.READY,
    ]

    both = node(labels.ready("ns", "a"), labels.ready("ns", "b"))
    twins = snapshot(both, config_with(first, second), first, second)
    for plan in map(twins.plan, (first.key, second.key)):
        assert (plan.state, plan.labels, plan.steps) == (State.SHARED_DRIVER, {}, ())
