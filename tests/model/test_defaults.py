"""A Module that names no safety option keeps the promises. The referee judges each step."""

import pytest

from kmm import labels
from tests.model.cluster import SELECTOR, loader, plugin, tolerating
from tests.model.objects import GPU, OTHER_RESOURCE, READY, RESOURCE, is_tainted, rollout_of
from tests.model.story import DefaultStory
from tests.model.world import DEVICES, Defect

ROLLING = {"strategy": "Rolling"}
VERSION = labels.version_module(*GPU)
either_plugin = pytest.mark.parametrize("field", ["dra", "devicePlugin"])
either_rollout = pytest.mark.parametrize("policy", [{}, ROLLING], ids=["unset", "Rolling"])
any_strategy = pytest.mark.parametrize("strategy", [None, "Rolling", "Manual"])


def with_a_parameter():
    edited = loader("gpu", "v1")
    edited["container"]["modprobe"]["parameters"] = ["debug=1"]
    return edited


def parameters(story):
    loaded = (story.world.machines[name].loaded["gpu"] for name in story.nodes)
    return [bool(each["config"]["modprobe"].get("parameters")) for each in loaded]


def plugin_pods(story, names):
    return [pod["metadata"]["name"] for name in names for pod in story.world.plugins(name)]


def ever_tainted(story):
    written = (node for node, _ in story.storage.changes["nodes"])
    return sorted({node["metadata"]["name"] for node in written if is_tainted(node)})


def message(story):
    return story.ready()["message"]


def forget_resources(story):
    """As after an upgrade of the operator: nobody saw the plugin start."""
    story.lose("status", "annotations")
    story.run()
    assert "resourceNames" not in story.module["status"]


def versioned(nodes, field, **more):
    story = DefaultStory(nodes, field, moduleLoader=loader("gpu", "v1", versioned=True), **more)
    ask_for(story, "v1")
    return story


def ask_for(story, version):
    for name in story.nodes:
        story.label(name, VERSION, version)
    story.run()


# An edit of the kernel module.


@either_plugin
def test_idle_nodes_upgrade_and_busy_ones_keep_everything_and_name_their_pods(field):
    story = DefaultStory(4, field, busy=2)
    story.add_module("fs", {READY: ""})
    before = plugin_pods(story, story.busy)
    story.apply(moduleLoader=with_a_parameter())
    assert parameters(story) == [False, False, True, True]
    assert ever_tainted(story) == story.nodes[2:]
    assert (story.jobs(), plugin_pods(story, story.busy)) == (story.busy, before)
    assert all("fs" in story.world.machines[name].loaded for name in story.nodes)
    assert not rollout_of(story.module).get("nodes")
    assert all(f"ns/job-{name}" in message(story) for name in story.busy)
    assert "drain: Evict" in message(story)
    story.end_jobs()
    assert (parameters(story), story.ready()["status"]) == ([True] * 4, "True")


@either_plugin
@pytest.mark.parametrize("defect", [Defect.FAILS_TO_LOAD, Defect.NO_DEVICES])
def test_a_bad_edit_costs_one_node_and_is_rolled_back(field, defect):
    story = DefaultStory(2, field)
    story.world.spoil("gpu:v2", defect)
    story.set_release("v2")
    story.run_past_deadlines()
    assert (story.degraded(), story.devices()) == ("RolloutFailed", [DEVICES] * 2)


def test_a_driver_without_devices_fails_although_the_plugins_resources_are_unknown():
    story = DefaultStory(2, other_vendor=True)
    forget_resources(story)
    story.world.spoil("gpu:v2", Defect.NO_DEVICES)
    story.set_release("v2")
    story.run_past_deadlines()
    assert (story.degraded(), story.devices()) == ("RolloutFailed", [DEVICES] * 2)


@either_plugin
@pytest.mark.parametrize("nodes", [2, 3], ids=["as the canary", "after a canary"])
def test_a_busy_node_is_upgraded_at_its_boot(field, nodes):
    story = DefaultStory(nodes, field, busy=2)
    story.apply(moduleLoader=loader("gpu", "v2"))
    story.boot(story.nodes[0])
    story.run()
    assert (story.releases()[:2], story.jobs()) == (["v2", "v1"], story.busy)


@either_plugin
@pytest.mark.parametrize("defect", [Defect.FAILS_TO_LOAD, Defect.NO_DEVICES, Defect.FEWER_DEVICES])
def test_of_busy_nodes_that_boot_together_only_one_tries_a_bad_driver(field, defect):
    story = DefaultStory(3, field, busy=3)
    story.world.spoil("gpu:v2", defect)
    story.apply(moduleLoader=loader("gpu", "v2"))
    for name in story.nodes:
        story.boot(name)
    story.run()
    assert story.devices().count(DEVICES) == 2
    story.run_past_deadlines()
    assert (story.releases(), story.jobs()) == (["v1"] * 3, story.busy)


@either_plugin
def test_asking_for_evictions_finishes_the_rollout(field):
    story = DefaultStory(2, field, busy=2)
    story.apply(moduleLoader=loader("gpu", "v2"))
    story.apply(upgradePolicy={"drain": "Evict"})
    assert (story.releases(), story.jobs()) == (["v2"] * 2, [])


def test_a_pause_holds_the_rollout_and_an_abort_takes_only_idle_nodes_back():
    story = DefaultStory(3, busy=1, policy={"paused": True})
    story.apply(moduleLoader=loader("gpu", "v2"))
    assert story.releases() == ["v1"] * 3
    story.apply(upgradePolicy={"paused": False})
    story.start_user(story.nodes[1])
    story.command(labels.ROLLOUT_ABORT)
    story.run()
    assert (story.releases(), story.tainted()) == (["v1", "v2", "v1"], [])
    story.end_jobs()
    assert story.releases() == ["v1"] * 3


@either_plugin
def test_a_job_that_lands_just_before_the_taint_frees_the_node_again(field):
    story = DefaultStory(2, field)
    story.set_release("v2")
    story.run_until(story.tainted)
    [late] = story.tainted()
    story.start_user(late)
    story.run()
    assert (story.tainted(), story.jobs(), story.releases()) == ([], [late], ["v1", "v2"])


def test_the_user_of_a_dependent_modules_device_keeps_its_node():
    story = DefaultStory(2, field=None)
    story.add_module(
        "fs", {READY: ""}, upgradePolicy={"podSelector": {"matchLabels": {"uses": "fs"}}}
    )
    story.world.start_user(story.nodes[0], None, {"uses": "fs"})
    story.apply(moduleLoader=loader("gpu", "v2"))
    assert (story.releases(), story.tainted()) == (["v1", "v2"], [])
    story.end_jobs()
    assert story.releases() == ["v2"] * 2


# An edit of the plugin.


@either_plugin
def test_an_edit_of_the_plugin_alone_updates_its_daemon_set_in_place(field):
    story = DefaultStory(2, field, busy=1)
    before = list(story.world["daemonsets"])
    story.apply(**plugin(field, "plugin:2"))
    assert (story.plugins(), list(story.world["daemonsets"])) == (["plugin:2"] * 2, before)
    assert (story.jobs(), story.ready()["status"]) == (story.busy, "True")


@pytest.mark.parametrize("edit", [plugin("dra", "plugin:2"), plugin("devicePlugin")])
def test_it_taints_no_node_although_the_plugin_fails_or_there_is_a_health_check(edit):
    story = DefaultStory(2, "dra", busy=2, policy={"healthCheck": {"container": {"image": "c:1"}}})
    story.world.broken_images.add("plugin:2")
    story.apply(**edit)
    assert (ever_tainted(story), story.ready()["status"]) == ([], "False")


@either_plugin
@pytest.mark.parametrize("in_steps", [False, True], ids=["one edit", "two edits"])
def test_a_new_plugin_never_runs_on_the_old_kernel_module(field, in_steps):
    story = DefaultStory(2, field, busy=1)
    story.set_release("v2")
    if in_steps:
        story.run()
    story.apply(**plugin(field, "plugin:2"))
    assert (story.releases(), story.plugins()) == (["v1", "v2"], ["plugin:1", "plugin:2"])
    story.end_jobs()
    assert (story.plugins(), len(story.world["daemonsets"])) == (["plugin:2"] * 2, 1)


def test_removing_dra_deletes_its_daemon_set_and_classes_once_its_users_have_gone():
    dra = plugin("dra")["dra"] | {"deviceClasses": [{"name": "gpu"}]}
    story = DefaultStory(5, "dra", busy=1, dra=dra)
    story.apply(dra=None)
    assert (story.plugins(), story.jobs()) == (["plugin:1"], story.busy)
    story.end_jobs()
    assert (story.world["daemonsets"], story.world["deviceclasses"]) == ({}, {})
    assert (story.releases(), story.ready()["status"]) == (["v1"] * 5, "True")


@either_plugin
def test_under_rolling_the_users_stay_through_an_edit_of_the_plugin(field):
    story = DefaultStory(2, field, busy=2, policy=ROLLING)
    story.apply(**plugin(field, "plugin:2"))
    assert (story.plugins(), story.jobs()) == (["plugin:2"] * 2, story.busy)


@either_plugin
def test_under_rolling_the_users_stay_through_the_rollback_of_a_plugin(field):
    story = DefaultStory(2, field, busy=2, policy=ROLLING)
    story.world.broken_images.add("plugin:2")
    story.apply(**plugin(field, "plugin:2"))
    assert story.plugins() == ["plugin:2", "plugin:1"]
    story.run_past_deadlines()
    assert (story.plugins(), story.jobs()) == (["plugin:1"] * 2, story.busy)


@pytest.mark.parametrize(
    ("field", "edit"),
    [
        pytest.param("dra", {"dra": {"driverName": "new.example.com"}}, id="driverName"),
        pytest.param("dra", plugin("devicePlugin"), id="kind of plugin"),
        pytest.param(
            "devicePlugin",
            plugin("devicePlugin", "plugin:2")
            | {"upgradePolicy": {"resourceNames": [RESOURCE, "example.com/slice"]}},
            id="resources",
        ),
        pytest.param(
            "dra",
            plugin("dra", "plugin:2")
            | {
                "upgradePolicy": {
                    "healthCheck": {
                        "container": {"image": "check:1"},
                        "resourceClaimTemplateName": "one-gpu",
                    }
                }
            },
            id="a health check that needs a device",
        ),
    ],
)
def test_under_rolling_the_users_leave_for_a_plugin_that_cannot_serve_them(field, edit):
    story = DefaultStory(1, field, busy=1, policy=ROLLING | {"resourceNames": [RESOURCE]})
    story.apply(**edit)
    assert story.jobs() == []


@pytest.mark.parametrize("strategy", [None, "Manual"])
@pytest.mark.parametrize(
    ("field", "edit"),
    [
        pytest.param("dra", {"dra": {"driverName": "new.example.com"}}, id="driverName"),
        pytest.param("dra", plugin("devicePlugin"), id="to a device plugin"),
        pytest.param("devicePlugin", plugin("dra"), id="to DRA"),
        pytest.param("dra", {"moduleLoader": None}, id="no kernel module"),
    ],
)
def test_otherwise_such_an_edit_waits_for_them(strategy, field, edit):
    story = DefaultStory(1, field, busy=1, policy={"strategy": strategy})
    story.apply(**edit)
    assert (story.devices(), story.releases(), story.jobs()) == ([DEVICES], ["v1"], story.busy)
    assert f"ns/job-{story.busy[0]}" in message(story)


# Where the user moves the nodes.


@either_plugin
def test_a_version_label_moves_any_number_of_nodes_and_waits_for_known_users(field):
    story = versioned(5, field)
    story.start_user(story.nodes[0])
    story.apply(moduleLoader=loader("gpu", "v2", versioned=True))
    assert story.releases() == ["v1"] * 5
    ask_for(story, "v2")
    assert story.releases() == ["v1", *["v2"] * 4]
    ask_for(story, None)
    assert (story.releases(), story.plugins()) == (["v1", *[None] * 4], ["plugin:1"])
    story.end_jobs()
    assert story.releases() == [None] * 5


def test_a_version_label_does_not_wait_for_a_pod_that_only_may_be_a_user():
    story = versioned(1, "devicePlugin", other_vendor=True)
    forget_resources(story)
    story.world.start_user(story.nodes[0], "other")
    story.edit(moduleLoader=loader("gpu", "v2", versioned=True))
    ask_for(story, "v2")
    assert (story.releases(), story.jobs()) == (["v2"], story.nodes)


def test_a_node_keeps_the_version_of_its_label_through_a_change_of_kernel():
    story = versioned(1, "dra")
    story.apply(moduleLoader=loader("gpu", "v2", versioned=True))
    story.boot(story.nodes[0], "6.8.0")
    story.run()
    assert story.world.machines[story.nodes[0]].image("gpu") == "gpu:v1-6.8.0"


def test_manual_reloads_every_idle_node_at_once():
    story = DefaultStory(3, busy=1, policy={"strategy": "Manual"})
    story.set_release("v2")
    story.run_until(lambda: None in story.releases())
    assert story.releases() == ["v1", None, None]
    story.end_jobs()
    assert story.releases() == ["v2"] * 3


# Long jobs under Rolling.


@either_plugin
@pytest.mark.parametrize("drain", ["Evict", "Wait"])
def test_a_node_that_waits_for_its_users_yields_its_place_and_zone(field, drain):
    story = DefaultStory(3, field, busy=3, policy=ROLLING | {"drain": drain, "topologyKey": "zone"})
    for name, zone in zip(story.nodes, "abb", strict=True):
        story.label(name, "zone", zone)
    story.protected.update(story.nodes)
    story.apply(moduleLoader=loader("gpu", "v2"))
    for name in story.nodes[1:]:
        story.world.end_user(name)
    story.run(after=10)
    assert (story.releases(), story.jobs()) == (["v1", "v2", "v2"], story.nodes[:1])
    story.end_jobs()
    assert story.releases() == ["v2"] * 3


@either_plugin
def test_a_protected_job_does_not_hold_up_the_nodes_whose_jobs_can_be_evicted(field):
    story = DefaultStory(3, field, busy=3, policy=ROLLING)
    story.protected.update(story.nodes[:2])
    story.set_release("v2")
    for _ in range(4):
        story.run(after=31)
    assert (story.releases(), story.jobs()) == (["v1", "v1", "v2"], story.nodes[:2])


def test_nor_does_it_hold_up_an_abort():
    story = DefaultStory(3, "dra", policy=ROLLING)
    story.apply(moduleLoader=loader("gpu", "v2"))
    for name in story.nodes:
        story.start_user(name)
    story.protected.add(story.nodes[0])
    story.command(labels.ROLLOUT_ABORT)
    story.run()
    story.run(after=31)
    assert (story.releases(), story.jobs()) == (["v2", "v1", "v1"], story.nodes[:1])


# A device plugin's resources.


def test_the_plugins_resources_are_learnt_and_another_vendors_jobs_are_left_alone():
    story = DefaultStory(3, busy=2, policy=ROLLING, other_vendor=True)
    assert story.module["status"]["resourceNames"] == [RESOURCE]
    protected, _, other = story.nodes
    story.protected.add(protected)
    story.world.start_user(other, "other")
    story.apply(moduleLoader=loader("gpu", "v2"))
    story.run(after=31)
    assert (story.releases(), story.jobs()) == (["v1", "v2", "v2"], [protected, other])


@either_rollout
def test_until_they_are_known_any_extended_resource_is_waited_for(policy):
    story = DefaultStory(2, busy=1, policy=policy, other_vendor=True)
    story.world.start_user(story.nodes[1], "other")
    forget_resources(story)
    story.apply(moduleLoader=loader("gpu", "v2"))
    assert (story.releases(), story.jobs()) == (["v1"] * 2, story.nodes)
    assert "resourceNames" in message(story)
    story.apply(upgradePolicy={"resourceNames": [RESOURCE], "drain": "Wait"})
    assert (story.releases(), story.jobs()) == (["v1", "v2"], story.nodes)


def test_a_resource_that_appears_along_with_the_plugins_is_not_taken_for_its_own():
    story = DefaultStory(0, policy=ROLLING)
    story.nodes.append(name := story.join())
    story.run_until(story.plugins)
    story.world.offer_other_resource(name)
    story.kubelet.run_pod(story.world["pods"][plugin_pods(story, [name])[0]])
    story.run()
    assert OTHER_RESOURCE not in story.module["status"].get("resourceNames", ())
    story.world.start_user(name, "other")
    story.apply(moduleLoader=loader("gpu", "v2"))
    assert story.jobs() == [name]


@either_rollout
@pytest.mark.parametrize("resource", ["example.com/a-share", "example.com/gpu.shared"])
def test_resources_that_a_new_plugin_renames_are_learnt_again(policy, resource):
    story = DefaultStory(2, policy=policy)
    story.world.resources["plugin:2"] = resource
    story.apply(**plugin("devicePlugin", "plugin:2"))
    assert (story.plugins(), story.ready()["status"]) == (["plugin:2"] * 2, "True")
    story.world.spoil("gpu:v2", Defect.NO_DEVICES)
    story.set_release("v2")
    story.run_past_deadlines()
    assert (story.degraded(), story.devices()) == ("RolloutFailed", [DEVICES] * 2)


def test_a_pod_selector_names_a_user_that_requests_nothing():
    story = DefaultStory(2, policy={"podSelector": {"matchLabels": {"opens": "gpu"}}})
    story.world.start_user(story.nodes[0], None, {"opens": "gpu"})
    story.apply(moduleLoader=loader("gpu", "v2"))
    assert (story.releases(), story.tainted()) == (["v1", "v2"], [])
    story.delete()
    story.run()
    assert story.releases() == ["v1", None]
    story.end_jobs()
    assert story.module is None


@either_rollout
def test_a_daemon_set_that_has_a_device_and_selects_ready_goes_with_the_label(policy):
    story = DefaultStory(1, policy=policy)
    limits = {"limits": {RESOURCE: "1"}}
    pod = {
        "nodeSelector": {READY: ""},
        "containers": [{"image": "exporter:1", "resources": limits}],
    }
    spec = {"template": {"metadata": {}, "spec": pod}, "updateStrategy": {"type": "OnDelete"}}
    story.storage.create("daemonsets", {"metadata": {"name": "exporter"}, "spec": spec})
    story.run()
    [before] = (name for name in story.world["pods"] if name.startswith("exporter"))
    story.apply(moduleLoader=loader("gpu", "v2"))
    [after] = (name for name in story.world["pods"] if name.startswith("exporter"))
    assert (story.releases(), story.ready()["status"]) == (["v2"], "True")
    assert after != before


# Removals.

REMOVALS = {
    "deletion": lambda story: story.delete(),
    "foreground deletion": lambda story: story.delete(foreground=True),
    "label": lambda story: story.label(story.nodes[0], "gpu", None),
    "plugin dropped": lambda story: story.edit(**plugin(None)),
    "spec emptied": lambda story: story.edit(**plugin(None), moduleLoader=None),
}


@any_strategy
@either_plugin
@pytest.mark.parametrize("route", REMOVALS)
def test_a_removal_waits_for_the_users_and_evicts_nobody(strategy, field, route):
    story = DefaultStory(1, field, busy=1, policy={"strategy": strategy})
    REMOVALS[route](story)
    story.run()
    assert (story.releases(), story.plugins(), story.jobs()) == (["v1"], ["plugin:1"], story.busy)
    assert f"ns/job-{story.busy[0]}" in message(story)
    story.storage.delete("pods", f"job-{story.busy[0]}")
    story.run()
    assert (story.plugins(), story.releases()) == ([], ["v1" if "plugin" in route else None])
    assert (story.module is None) == ("deletion" in route)


@either_plugin
def test_a_foreground_deletion_in_mid_rollout_gives_a_job_its_own_plugin_back(field):
    story = DefaultStory(2, field, busy=1)
    story.apply(moduleLoader=loader("gpu", "v2"), **plugin(field, "plugin:2"))
    story.delete(foreground=True)
    story.run()
    assert (story.releases(), story.plugins()) == (["v1", None], ["plugin:1"])
    story.end_jobs()
    assert story.module is None


def test_a_node_whose_load_fails_settles_when_the_plugin_is_dropped():
    story = DefaultStory(1)
    story.world.spoil("gpu:v1", Defect.FAILS_TO_LOAD, where="large")
    for _ in range(2):
        story.join(("6.1.0", "amd64", "large"))
    story.run()
    story.apply(devicePlugin=None)
    assert not story.round()


def test_a_node_that_is_down_does_not_keep_the_plugin_from_coming_back_to_the_others():
    story = DefaultStory(2, "dra", busy=1)
    story.world.set_up(story.nodes[1], False)
    story.delete(foreground=True)
    story.run()
    assert story.devices() == [DEVICES, 0]


@either_plugin
def test_a_toleration_that_is_dropped_waits_for_the_users(field):
    story = DefaultStory(2, field, busy=1, tolerations=tolerating("gpu"))
    story.set_taints(story.nodes[0], "NoExecute", "gpu")
    story.run()
    story.apply(tolerations=None)
    assert story.devices() == [DEVICES] * 2
    story.end_jobs()
    assert story.devices() == [0, DEVICES]


@either_plugin
def test_a_cordon_leaves_a_job_its_plugin(field):
    story = DefaultStory(1, field, busy=1)
    story.world.set_cordon(story.nodes[0], True)
    story.run()
    assert story.devices() == [DEVICES]


@any_strategy
@pytest.mark.parametrize("nodes", [1, 4])
def test_a_mistyped_selector_is_held_until_it_is_approved(strategy, nodes):
    story = DefaultStory(nodes, policy={"strategy": strategy})
    story.apply(selector={"gpu": "yse"})
    assert (story.devices(), story.ready()["reason"]) == ([DEVICES] * nodes, "RemovalHeld")
    story.command(labels.APPROVE_REMOVAL)
    story.run()
    assert story.releases() == [None] * nodes


def test_three_nodes_may_lose_their_label_and_a_fourth_is_held():
    story = DefaultStory(5)
    for name in story.nodes[:3]:
        story.label(name, "gpu", None)
    story.run()
    story.label(story.nodes[3], "gpu", None)
    story.run()
    assert (story.releases(), story.degraded()) == ([None] * 3 + ["v1"] * 2, "RemovalHeld")


def test_the_default_limit_holds_no_deletion():
    story = DefaultStory(5)
    story.delete()
    story.run()
    assert (story.module, story.releases()) == (None, [None] * 5)


def test_nor_a_dependent_that_was_still_loading_when_its_dependency_was_deleted():
    story = DefaultStory(1)
    story.create_module("fs", {"selector": {READY: ""}, "moduleLoader": loader("fs", "v1")})
    story.run_until(lambda: "fs" in story.world.machines[story.nodes[0]].loaded)
    story.delete()
    story.run()
    assert (story.module, story.world.machines[story.nodes[0]].loaded) == (None, {})


def test_the_default_limit_holds_no_node_that_another_module_takes_over():
    story = DefaultStory(5)
    story.add_module("twin", {"gpu": "new"}, moduleLoader=loader("twin", "v2", module_name="gpu"))
    for name in story.nodes:
        story.label(name, "gpu", "new")
    story.run()
    assert story.releases() == ["v2"] * 5


@any_strategy
def test_a_limit_that_the_user_has_set_counts_a_dropped_plugin(strategy):
    story = DefaultStory(3, "dra", busy=1, policy={"strategy": strategy, "maxRemovals": 1})
    story.apply(dra=None)
    assert (story.devices(), story.degraded()) == ([DEVICES] * 3, "RemovalHeld")
    story.command(labels.APPROVE_REMOVAL)
    story.run()
    assert (story.devices(), story.jobs()) == ([DEVICES, 0, 0], story.busy)


def test_a_deleted_module_that_stays_in_the_kernel_keeps_the_driver_that_it_needs():
    story = DefaultStory(1)
    spec = {"moduleLoader": loader("fs", "v1"), "upgradePolicy": {"strategy": "OnReboot"}}
    story.create_module("fs", spec | {"selector": {READY: ""}}, keeps_loaded=True)
    story.run()
    story.storage.delete("modules", "fs")
    story.run()
    story.apply(moduleLoader=loader("gpu", "v2"))
    assert (story.releases(), story.devices()) == (["v1"], [DEVICES])
    assert "ns/fs" in message(story)
    story.boot(story.nodes[0])
    story.run()
    assert story.releases() == ["v2"]


# A first install in place of an in-tree driver.


@pytest.mark.parametrize("field", [None, "devicePlugin"])
def test_one_node_gives_up_its_in_tree_driver_first(field):
    story = DefaultStory(0, field, moduleLoader=None)
    story.delete()
    story.nodes = [story.join() for _ in range(3)]
    story.run()
    story.world.spoil("gpu:v1", Defect.FAILS_TO_LOAD)
    spec = {"selector": SELECTOR, "moduleLoader": loader("gpu", "v1", in_tree=True)}
    story.create_module("gpu", spec | plugin(field) | {"upgradePolicy": {}})
    story.run_past_deadlines(2)
    untouched = [story.referee.seen.nodes[name].has_in_tree_driver for name in story.nodes]
    assert (untouched, story.degraded()) == ([False, True, True], "RolloutFailed")
    story.apply(moduleLoader=loader("gpu", "v2", in_tree=True))
    assert (story.releases(), story.ready()["status"]) == (["v2"] * 3, "True")


def test_any_other_first_install_goes_to_all_nodes_at_once():
    story = DefaultStory(0)
    story.nodes = [story.join() for _ in range(3)]
    story.run_until(lambda: "v1" in story.releases())
    assert story.releases() == ["v1"] * 3
