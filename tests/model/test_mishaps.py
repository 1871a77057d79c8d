"""Unlucky sequences under default settings, each with what is promised all the same."""

import pytest
from msgspec.structs import replace

from informers.client import Client
from informers.resource import Key
from kmm import labels
from kmm.cli.plan import proposal
from kmm.cli.plan.model import Action
from kmm.cli.plan.nodes import change_on
from tests.model.cluster import SELECTOR, loader, plugin
from tests.model.kube_controllers import collect_garbage
from tests.model.objects import GPU, READY, RESOURCE, owner_of
from tests.model.story import DefaultStory, Story
from tests.model.test_defaults import ever_tainted, forget_resources
from tests.model.world import DEVICES, Defect


def test_a_deferred_node_that_boots_gets_a_driver():
    story = DefaultStory(2, busy=1)
    stuck = story.nodes[1]
    story.world.busy_nodes.add(stuck)
    story.set_release("v2")
    story.run_past_deadlines()
    assert story.devices() == [DEVICES] * 2
    story.boot(stuck)
    story.run()
    story.run(after=120)
    assert story.devices() == [DEVICES] * 2


def test_in_tree_modules_that_an_edit_adds_to_a_failed_first_install_go_on_one_node_first():
    story = DefaultStory(0)
    story.world.broken_images.add("gpu:v1")
    story.nodes = [story.join() for _ in range(3)]
    story.run()
    story.edit(moduleLoader=loader("gpu", "v2", in_tree=True))
    story.run_until(lambda: any(story.releases()))
    story.round()
    assert story.releases().count("v2") == 1


def test_a_module_that_cannot_take_over_does_not_lift_the_hold():
    story = DefaultStory(5)
    other = loader("old", "v1", module_name="gpu", regexp="^4")
    story.add_module("old", SELECTOR, moduleLoader=other)
    story.apply(selector={"gpu": "yse"})
    assert story.releases() == ["v1"] * 5


def test_a_bad_plugin_that_is_updated_in_place_taints_no_busy_node():
    story = DefaultStory(3, busy=3)
    story.world.broken_images.add("plugin:2")
    story.apply(**plugin("devicePlugin", "plugin:2"))
    story.run_past_deadlines()
    assert (ever_tainted(story), story.module["status"]["rollout"].get("failure")) == ([], None)


def test_a_mistyped_dependency_stays_held_when_the_annotations_are_lost():
    story = DefaultStory(5)
    story.apply(selector={labels.ready(GPU[0], "typo"): ""})
    assert story.releases() == ["v1"] * 5
    story.lose("annotations")
    story.run()
    assert story.releases() == ["v1"] * 5


@pytest.mark.parametrize("rounds", range(4))
def test_a_stopped_plugins_stale_count_is_not_taken_for_another_vendors(rounds):
    """The edit turns the first node round at about the time when its resource is learnt."""
    story = DefaultStory(0, moduleLoader=loader("gpu", "v1", in_tree=True))
    story.world.allocatable_lag = 10
    story.nodes = [story.join()]
    story.run_until(lambda: story.releases() == ["v1"])
    for _ in range(rounds):
        story.round()
    story.edit(moduleLoader=loader("gpu", "v2", in_tree=True))
    story.run_past_deadlines()
    assert (story.degraded(), story.releases(), story.devices()) == (None, ["v2"], [DEVICES])
    assert story.module["status"]["resourceNames"] == [RESOURCE]


def test_the_resource_that_outlasts_a_stopped_plugin_is_not_learnt_as_its_own():
    story = DefaultStory(0)
    story.nodes = [story.join() for _ in range(3)]
    story.run_until(lambda: story.releases() == ["v1"] * 3)
    for name in story.nodes:
        story.world.offer_other_resource(name)
    story.run()
    assert not story.module["status"].get("resourceNames")
    story.set_release("v2")
    story.run_past_deadlines()
    learnt = story.module["status"]["resourceNames"]
    story.world.spoil("gpu:v3", Defect.NO_DEVICES)
    story.set_release("v3")
    story.run_past_deadlines()
    assert (story.devices(), learnt) == ([DEVICES] * 3, [RESOURCE])


def test_a_learnt_resource_that_is_another_vendors_does_not_pass_a_driver_without_devices():
    story = DefaultStory(0)
    story.world.spoil("gpu:v1", Defect.NO_DEVICES)  # The plugin is ready, and slow to register.
    story.nodes = [story.join() for _ in range(3)]
    story.run()
    for name in story.nodes:
        story.world.offer_other_resource(name)
    story.run()
    story.world.mend("gpu:v1")
    story.run()
    learnt = story.module["status"].get("resourceNames")
    story.world.spoil("gpu:v2", Defect.NO_DEVICES)
    story.set_release("v2")
    story.run_past_deadlines()
    assert story.devices() == [DEVICES] * 3, learnt


@pytest.mark.parametrize("fault", ["missing_images", "broken_images"])
def test_a_busy_node_that_boots_into_a_driver_that_has_gone_bad_gets_its_own_back(fault):
    story = DefaultStory(3, busy=2)
    story.apply(moduleLoader=loader("gpu", "v2"))
    getattr(story.world, fault).add("gpu:v2")
    for name in story.busy:
        story.boot(name)
        story.run_past_deadlines(2)
    assert story.devices() == [DEVICES] * 3, story.degraded()


@pytest.mark.parametrize("canary", ["boots", "is dead"])
def test_with_unknown_resources_a_canary_that_offers_nothing_proves_nothing(canary):
    story = DefaultStory(3, busy=3 if canary == "boots" else 0)
    forget_resources(story)
    story.world.spoil("gpu:v2", Defect.NO_DEVICES)
    if canary == "is dead":
        story.world.dead_nodes.add(story.nodes[0])
        story.run()
    story.apply(moduleLoader=loader("gpu", "v2"))
    if canary == "boots":
        story.boot(story.nodes[0])
        story.run()
        story.end_jobs()
    story.run_past_deadlines(2)
    assert story.devices()[1:] == [DEVICES] * 2


def test_after_the_canary_in_tree_drivers_are_replaced_within_the_budget():
    story = DefaultStory(0, moduleLoader=loader("gpu", "v1", in_tree=True))
    story.nodes = [story.join() for _ in range(5)]
    story.run_until(lambda: story.releases().count("v1") > 1)
    story.round()
    assert story.releases().count("v1") == 2


def test_a_slow_dependency_does_not_fail_a_canary_that_has_booted():
    story = DefaultStory(2)
    story.add_module("base", SELECTOR)
    story.apply(selector={labels.ready(GPU[0], "base"): ""})
    for name in story.nodes:
        story.start_user(name)
    story.apply(moduleLoader=loader("gpu", "v2"))
    story.world.broken_images.add("base:v1")
    story.boot(story.nodes[0])
    story.run_past_deadlines()
    assert not story.module["status"]["rollout"].get("failure")


def test_after_an_abort_busy_nodes_that_boot_are_taken_back():
    story = DefaultStory(3)
    story.apply(moduleLoader=loader("gpu", "v2"))
    for name in story.nodes[1:]:
        story.start_user(name)
    story.command(labels.ROLLOUT_ABORT)
    story.run()
    for name in story.nodes[1:]:
        story.boot(name)
    story.run_past_deadlines()
    assert story.releases() == ["v1"] * 3


def test_a_canary_that_cannot_pull_does_not_hold_up_a_boot():
    story = DefaultStory(3, busy=2)
    story.world.missing_images.add("gpu:v2")
    story.apply(moduleLoader=loader("gpu", "v2"))
    story.boot(story.nodes[0])
    story.run()
    assert story.devices() == [DEVICES] * 3


def test_a_kept_node_does_not_get_the_plugin_of_a_combined_edit():
    story = DefaultStory(1, busy=1)
    story.label(story.nodes[0], "gpu", None)
    story.run()
    story.apply(moduleLoader=loader("gpu", "v2"), **plugin("devicePlugin", "plugin:2"))
    assert story.world.revision_on(story.nodes[0]) == ("gpu:v1", "plugin:1")


def test_a_new_kernel_whose_first_driver_fails_gets_a_mended_one_while_all_others_are_busy():
    story = DefaultStory(2, busy=2)
    story.world.spoil("gpu:v1", Defect.FAILS_TO_LOAD, "6.8.0")
    story.boot(story.nodes[0], "6.8.0")
    story.run()
    story.apply(moduleLoader=loader("gpu", "v2"))
    story.run_past_deadlines()
    assert story.devices() == [DEVICES] * 2


def test_a_node_that_joins_after_the_revisions_are_lost_in_a_failed_rollout_serves():
    story = DefaultStory(2)
    story.world.spoil("gpu:v2", Defect.FAILS_TO_LOAD)
    story.set_release("v2")
    story.run_past_deadlines()
    story.lose("controllerrevisions")
    story.run()
    story.nodes.append(story.join())
    story.run_past_deadlines()
    assert story.devices() == [DEVICES] * 3


def test_plan_says_that_a_narrower_selector_unloads_nodes():
    story = DefaultStory(3)
    story.label(story.nodes[0], "pool", "a")
    story.run()
    present, key = story.manager.caches, Key(*GPU)
    stored = present.modules.get(key)
    spec = replace(stored.spec, selector=SELECTOR | {"pool": "a"})
    edited = replace(stored, spec=spec, metadata=replace(stored.metadata, generation=9))
    after = proposal.caches_with(Client(story.storage), present, [proposal.without_guards(edited)])
    changes = [change_on(present.snapshot(n), after.snapshot(n), key) for n in present.nodes.all()]
    assert [each.action for each in changes].count(Action.UNLOAD) == 2, changes


def test_a_job_gets_a_dropped_plugin_back_from_a_manager_that_starts_in_a_foreground_deletion():
    story = DefaultStory(1, busy=1)
    story.apply(**plugin(None))
    story.delete(foreground=True)
    for _ in range(3):
        collect_garbage(story.world)
    story.restart_manager()
    story.run()
    assert story.plugins() == ["plugin:1"]


def test_revisions_outlive_a_module_that_is_removed_by_force_for_an_hour():
    story = DefaultStory(1)
    (revision,) = story.world["controllerrevisions"].values()
    assert owner_of(revision)["kind"] == "Namespace"
    story.storage.patch("modules", "gpu", {"metadata": {"finalizers": None}})
    story.delete()
    story.run()
    assert story.world["controllerrevisions"]
    story.run(after=3600)
    assert not story.world["controllerrevisions"]


@pytest.mark.parametrize("field", ["devicePlugin", "dra"])
def test_a_first_driver_that_offers_nothing_costs_one_node_its_in_tree_driver(field):
    story = DefaultStory(0, field, moduleLoader=loader("gpu", "v1", in_tree=True))
    story.world.spoil("gpu:v1", Defect.NO_DEVICES)
    story.nodes = [story.join() for _ in range(3)]
    story.run_past_deadlines(2)
    assert story.degraded() == "RolloutFailed"
    assert ever_tainted(story) == story.nodes[:1]


def test_a_node_that_cannot_leave_yet_gets_no_new_plugin_on_its_old_driver():
    story = DefaultStory(1, "dra", policy={"maxRemovals": "100%"})
    story.world.set_disk_pressure(story.nodes[0], True)
    story.apply(
        selector={"gpu": "no"}, moduleLoader=loader("gpu", "v2"), **plugin("dra", "plugin:2")
    )
    assert (story.releases(), story.plugins()) == (["v1"], ["plugin:1"])


INVALID = {"windows": [{"schedule": "never", "duration": "1h"}]}


def plugin_pods(story):
    return [pod["metadata"]["uid"] for name in story.nodes for pod in story.world.plugins(name)]


def unidentify_daemon_sets(story):
    for each in list(story.world["daemonsets"]):
        unidentified = {"metadata": {"annotations": {labels.PLUGIN_REVISION: None}}}
        story.storage.patch("daemonsets", each, unidentified)


@pytest.mark.parametrize("field", ["dra", "devicePlugin"])
def test_an_inherited_plugin_runs_on_while_an_invalid_spec_delays_its_take_over(field):
    story = Story(1, has_loader=False, **plugin(field))
    before = plugin_pods(story)
    story.edit(upgradePolicy=INVALID)
    story.lose("annotations")
    unidentify_daemon_sets(story)
    story.run()
    assert story.degraded() == "InvalidSpec"
    assert plugin_pods(story) == before
    story.apply(upgradePolicy={"windows": None})
    assert plugin_pods(story) == before
    assert story.ready()["status"] == "True"


def test_a_node_that_proved_nothing_boots_into_the_good_revision():
    story = DefaultStory(2, "dra", busy=1)
    dead = story.nodes[1]
    story.world.dead_nodes.add(dead)
    story.world.spoil("gpu:v2", Defect.NO_DEVICES)
    story.set_release("v2")
    story.run_past_deadlines()
    assert story.releases() == ["v1", "v2"]
    story.apply(upgradePolicy={"windows": [{"schedule": "0 0 1 6 *", "duration": "1h"}]})
    story.world.dead_nodes.clear()
    story.boot(dead)
    story.run()
    assert (story.releases(), story.devices()) == (["v1", "v1"], [DEVICES] * 2)


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("policy", [INVALID, {}], ids=["invalid", "valid"])
def test_a_rollouts_second_daemon_set_serves_on_while_it_is_not_identified(policy, versioned):
    story = Story(0, moduleLoader=loader("gpu", "v1", versioned))
    story.nodes = [story.join()]
    story.run()
    story.apply(**plugin("dra", "plugin:2"))
    before = plugin_pods(story)
    story.edit(upgradePolicy=policy)
    story.lose("annotations", "status")
    unidentify_daemon_sets(story)
    story.run()
    assert plugin_pods(story) == before
    story.apply(upgradePolicy={"windows": None})
    assert (plugin_pods(story), story.ready()["status"]) == (before, "True")


def test_a_node_whose_records_are_all_lost_serves_on_under_an_invalid_spec():
    story = DefaultStory(1)
    before = plugin_pods(story)
    story.edit(upgradePolicy=INVALID)
    story.lose("annotations", "nodemodulesconfigs", "controllerrevisions")
    story.run()
    assert plugin_pods(story) == before
    story.apply(upgradePolicy={"windows": None})
    assert (plugin_pods(story), story.ready()["status"]) == (before, "True")


@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.parametrize("event", ["cordon", "deletion", "later deletion"])
def test_a_job_keeps_a_device_plugin_of_the_go_operators_until_its_take_over(event, has_loader):
    story = DefaultStory(1, busy=1, moduleLoader=loader("gpu", "v1") if has_loader else None)
    (name,), (daemon_set,) = story.nodes, story.world["daemonsets"]
    before, target = plugin_pods(story), labels.plugin_target(*GPU, "device-plugin")
    story.lose("annotations", "status", "controllerrevisions")
    unidentify_daemon_sets(story)
    selects = {"nodeSelector": {target: None} | ({} if has_loader else SELECTOR)}
    story.storage.patch("daemonsets", daemon_set, {"spec": {"template": {"spec": selects}}})
    for pod in story.world.plugins(name):
        story.storage.patch("pods", pod["metadata"]["name"], {"spec": selects})
    story.label(name, target, None)
    story.restart_manager()
    if event == "later deletion":
        story.apply(upgradePolicy=INVALID)
    story.world.set_cordon(name, True) if event == "cordon" else story.delete()
    story.run()
    # A take-over gives the DaemonSet our node selector, and so replaces its Pods once.
    assert story.devices() == [DEVICES] if event == "cordon" else plugin_pods(story) == before
    story.end_jobs()
    assert (story.module is None) == (event != "cordon")


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_dependent_serves_on_while_its_drivers_lost_record_is_looked_for(has_loader):
    story = DefaultStory(1, **plugin(None))
    peer = loader("peer", "v1") if has_loader else None
    story.add_module("peer", {READY: ""}, moduleLoader=peer, **plugin("devicePlugin"))
    before = set(story.world["pods"])
    story.edit(upgradePolicy=INVALID)
    story.lose("annotations", "nodemodulesconfigs", "controllerrevisions")
    story.run()
    story.apply(upgradePolicy={"windows": None})
    assert set(story.world["pods"]) == before
