"""An unload undoes what the load did, and nothing else."""

import pytest

from tests.kernel.support import DISTRIBUTION, drivers, insmod, load_from_distribution, set_busy
from tests.kernel.vm import kernel_release

RAW = {
    "moduleName": "",
    "rawArgs": {"load": ["-d", "/tmp/opt", "gpu"], "unload": ["-r", "-d", "/tmp/opt", "gpu"]},
}
WAYS_TO_NAME = [
    pytest.param({}, id="by name"),
    pytest.param({"moduleName": "graphics"}, id="by alias"),
    pytest.param(RAW, id="with rawArgs"),
]


@pytest.mark.parametrize("modprobe", WAYS_TO_NAME)
def test_an_unload_needs_no_image(node, modprobe):
    node.load("v1", **modprobe)
    assert drivers(node) == {"gpu": "1", "core": "1"}
    assert (node.unload("pruned", **modprobe).code, drivers(node)) == (0, {})


@pytest.mark.parametrize("modprobe", WAYS_TO_NAME)
def test_what_was_loaded_without_a_record_unloads_with_its_image(node, modprobe):
    insmod(node, "v1", "core", "gpu")
    assert (node.unload("v1", unload_from="", **modprobe).code, drivers(node)) == (0, {})


def test_with_neither_record_nor_image_the_kernel_says_what_to_unload(node):
    insmod(node, "v1", "core", "gpu")
    assert (node.unload("pruned", unload_from="Kernel").code, drivers(node)) == (0, {})


@pytest.mark.parametrize("unload_from", ["", "Record"])
def test_unloading_what_is_not_loaded_succeeds(node, unload_from):
    assert node.unload("v1", unload_from=unload_from).code == 0


def test_an_idle_dependency_that_was_there_before_stays(node):
    insmod(node, "v1", "core")
    node.load("v1")
    assert (node.unload("v1").code, drivers(node)) == (0, {"core": "1"})


def test_a_busy_dependency_keeps_out_another_build_until_it_is_idle(node):
    node.load("v1")
    set_busy(node, "core", True)
    unloaded = node.unload("v1")
    failed = node.load("v2")
    assert (failed.code, drivers(node)) == (1, {"core": "1"})
    assert "another build of core is loaded, and held by 1 open file" in failed.message
    assert "core stays loaded" in unloaded.report.warning
    set_busy(node, "core", False)
    assert (node.load("v2").code, drivers(node)) == (0, {"gpu": "2", "core": "2"})


def test_two_modules_share_a_core_which_goes_with_the_last(node):
    gpu, nic = ({"name": name, "modulesLoadingOrder": [name, "core"]} for name in ("gpu", "nic"))
    node.load("v1", **gpu)
    node.load("v1", **nic)
    assert (node.unload("v1", **gpu).code, drivers(node)) == (0, {"nic": "1", "core": "1"})
    failed = node.load("v2", **gpu)
    assert (failed.code, drivers(node)) == (1, {"nic": "1", "core": "1"})
    assert "held by nic, the Module drivers/nic" in failed.message
    assert (node.unload("v1", **nic).code, drivers(node)) == (0, {})


def test_modules_without_a_record_that_share_a_core_can_each_be_unloaded(node):
    insmod(node, "v1", "core", "gpu", "nic")
    for name in ("gpu", "nic"):
        assert node.unload("v1", name, "", modulesLoadingOrder=[name, "core"]).code == 0
    assert drivers(node) == {}


@pytest.mark.parametrize(
    ("busy", "code", "left"),
    [
        pytest.param("gpu", 1, {"gpu", "core", "dummy"}, id="1 while the main module stays"),
        pytest.param("dummy", 3, {"dummy"}, id="3 when only a listed one does"),
    ],
)
def test_a_failed_unload_can_be_tried_again(node, busy, code, left):
    order = {"modulesLoadingOrder": ["gpu", "dummy"]}
    node.load("v1", **order)
    set_busy(node, busy, True)
    failed = node.unload("v1", **order)
    assert (failed.code, set(drivers(node))) == (code, left)
    assert f"Module {busy} is in use" in failed.message
    set_busy(node, busy, False)
    assert (node.unload("v1", **order).code, drivers(node)) == (0, {})


def test_corrected_arguments_reach_the_unload(node):
    node.load("v1", args={"unload": ["--no-such-option"]})
    assert "no-such-option" in node.unload("v1", args={"unload": ["--no-such-option"]}).message
    assert (node.unload("v1", args={"unload": ["-q"]}).code, drivers(node)) == (0, {})


def test_a_namesake_that_has_replaced_ours_stays(node):
    node.load("v1", "dummy")
    node.sh("rmmod dummy")
    load_from_distribution(node, "dummy")
    assert (node.unload("v1", "dummy").code, drivers(node)) == (0, {"dummy": DISTRIBUTION})


def test_an_unloader_that_runs_twice_spares_the_namesake_that_came_between(node):
    node.load("v1", "dummy")
    node.unload("v1", "dummy")
    load_from_distribution(node, "dummy")
    assert (node.unload("v1", "dummy").code, drivers(node)) == (0, {"dummy": DISTRIBUTION})


def test_a_failed_load_takes_back_only_what_it_inserted(node):
    insmod(node, "v1", "dummy")
    failed = node.load("v1", parameters=["fail=1"], modulesLoadingOrder=["gpu", "dummy"])
    assert failed.message.startswith("modprobe: ERROR: could not insert 'gpu': No such device")
    assert drivers(node) == {"dummy": "1"}


@pytest.mark.parametrize("there_before", [False, True])
@pytest.mark.parametrize("linked", [False, True], ids=["unknown to the image", "linked from it"])
def test_a_dependency_from_the_distribution_is_left_as_it_was(node, image, linked, there_before):
    link = f"ln -s /lib/modules/{kernel_release()}/kernel/lib host"
    name = image(script=link) if linked else "v1"
    if there_before:
        load_from_distribution(node, "crc8")
    before = drivers(node)
    node.load(name, "summer")
    assert drivers(node) == {"summer": "1", "crc8": DISTRIBUTION}
    assert (node.unload(name, "summer").code, drivers(node)) == (0, before)


@pytest.mark.parametrize(
    "config",
    [
        {"inTreeModulesToRemove": ["crc8", "crc7", "nic"]},
        {"inTreeModuleToRemove": "crc8"},
    ],
)
def test_in_tree_modules_go_first_if_they_are_loaded_and_the_nodes_own(node, config):
    load_from_distribution(node, "crc8")
    insmod(node, "v1", "core", "nic")
    assert node.load("v1", "dummy", config=config).code == 0
    assert set(drivers(node)) == {"dummy", "core", "nic"}


def test_a_busy_in_tree_module_stops_the_load(node):
    load_from_distribution(node, "crc8")
    insmod(node, "v1", "summer")
    failed = node.load("v1", config={"inTreeModulesToRemove": ["crc8"]})
    assert failed.message == "cannot remove the in-tree modules: crc8 is held by summer"
    assert set(drivers(node)) == {"crc8", "summer"}


BASE_FIRST = {"name": "core", "modulesLoadingOrder": ["core", "gpu", "nic"]}
WHOLE = {"core": "1", "gpu": "1", "nic": "1"}


@pytest.mark.parametrize("unload_from", ["Record", "", "Kernel"])
def test_a_base_that_is_listed_first_goes_after_its_holders(node, unload_from):
    assert (node.load("v1", **BASE_FIRST).code, drivers(node)) == (0, WHOLE)
    if unload_from != "Record":
        node.sh("rm -r /run/kmm")
    assert (node.unload("v1", unload_from=unload_from, **BASE_FIRST).code, drivers(node)) == (0, {})


def test_a_base_that_somebody_elses_module_holds_keeps_our_holders_too(node):
    order = {"name": "core", "modulesLoadingOrder": ["core", "gpu"]}
    node.load("v1", **order)
    insmod(node, "v1", "nic")
    assert (node.unload("v1", **order).code, drivers(node)) == (1, WHOLE)


def test_holders_that_a_failed_unload_took_are_reported_and_can_be_loaded_again(node):
    node.load("v1", **BASE_FIRST)
    set_busy(node, "core", True)
    for _ in range(2):
        assert (node.unload("v1", **BASE_FIRST).code, drivers(node)) == (3, {"core": "1"})
    assert (node.load("v1", **BASE_FIRST).report.earlier, drivers(node)) == (None, WHOLE)
