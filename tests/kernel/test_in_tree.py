"""A node is never left with neither the Module's driver nor its own."""

import pytest

from tests.kernel.node import entry
from tests.kernel.support import (
    DISTRIBUTION,
    age_records,
    drivers,
    insmod,
    link_number,
    load_from_distribution,
    write,
)

REPLACES = {"config": {"inTreeModulesToRemove": ["dummy", "crc7"]}}
IN_TREE, V1, V2 = {"dummy": DISTRIBUTION}, {"gpu": "1", "core": "1"}, {"gpu": "2", "core": "2"}
UPGRADE = {"fields": {"upgrading": True}, **REPLACES}


@pytest.fixture
def node(node):
    load_from_distribution(node, "dummy")
    return node


@pytest.mark.parametrize("name", ["gpu", "dummy"], ids=["another name", "a namesake"])
def test_what_was_removed_comes_back_when_the_module_leaves(node, name):
    node.load("v1", name, **REPLACES)
    assert DISTRIBUTION not in drivers(node).values()
    assert (node.unload("v1", name, **REPLACES).report.warning, drivers(node)) == ("", IN_TREE)


def test_it_comes_back_after_a_failed_load_and_stays_while_the_pod_retries(node):
    pod = node.start("Load", entry("v1", parameters=["fail=1"], **REPLACES))
    assert (node.finish(pod).code, drivers(node)) == (1, IN_TREE)
    link = link_number(node)
    again = node.restart(pod)
    assert (again.code, link_number(node)) == (1, link)
    assert "No such device" in again.message
    assert (node.load("v1", **REPLACES).code, drivers(node)) == (0, V1)


def test_a_busy_one_does_not_make_the_others_flap_and_the_load_goes_on_once_it_is_idle(node):
    load_from_distribution(node, "binfmt_misc")
    node.sh("mount -t binfmt_misc none /proc/sys/fs/binfmt_misc")
    config = {"inTreeModulesToRemove": ["dummy", "binfmt_misc"]}
    pod = node.start("Load", entry("v1", config=config))
    try:
        assert "binfmt_misc is in use" in node.finish(pod).message
        link = link_number(node)
        assert (node.restart(pod).code, link_number(node)) == (1, link)
    finally:
        node.sh("umount /proc/sys/fs/binfmt_misc")
    assert (node.restart(pod).code, drivers(node)) == (0, V1)


def test_it_stays_out_during_an_upgrade_and_comes_back_after_the_last_version(node):
    node.load("v1", **REPLACES)
    assert (node.unload("v1", **UPGRADE).code, drivers(node)) == (0, {})
    assert (node.load("v2", **REPLACES).code, drivers(node)) == (0, V2)
    assert (node.unload("v2", **REPLACES).code, drivers(node)) == (0, IN_TREE)


@pytest.mark.parametrize(
    ("script", "parameters"),
    [
        pytest.param("", ["fail=1"], id="the kernel refuses it"),
        pytest.param("rm gpu.ko", [], id="the image lacks it"),
    ],
)
def test_it_comes_back_when_the_load_of_an_upgrade_fails(node, image, script, parameters):
    node.load("v1", **REPLACES)
    node.unload("v1", **UPGRADE)
    failed = node.load(image(script=script), parameters=parameters, **REPLACES)
    assert (failed.code, drivers(node)) == (1, IN_TREE)


def test_it_comes_back_when_the_upgrades_image_has_nothing_for_this_kernel(node):
    node.load("v1", **REPLACES)
    node.unload("v1", **UPGRADE)
    failed = node.load("v2", dirName="/elsewhere", firmwarePath="/missing", **REPLACES)
    assert (failed.code, drivers(node)) == (1, IN_TREE)


def test_it_comes_back_when_the_module_leaves_between_the_unload_and_the_load(node):
    node.load("v1", **REPLACES)
    node.unload("v1", **UPGRADE)
    left = node.unload("gone", unload_from="RecordIfAny", **REPLACES)
    assert (left.code, drivers(node)) == (0, IN_TREE)


def test_it_comes_back_with_a_version_that_no_longer_lists_it(node):
    node.load("v1", **REPLACES)
    node.unload("v1", **UPGRADE)
    assert (node.load("v2").code, drivers(node)) == (0, V2 | IN_TREE)


def test_it_comes_back_after_the_last_module_that_lists_it(node):
    for name in ("gpu", "nic"):
        node.load("v1", name, **REPLACES)
    node.unload("v1", "gpu", **REPLACES)
    assert "dummy" not in drivers(node)
    assert (node.unload("v1", "nic", **REPLACES).code, drivers(node)) == (0, IN_TREE)


@pytest.mark.parametrize("recorded", [True, False], ids=["an old record", "no record"])
def test_where_nobody_noted_what_was_removed_the_nodes_blacklist_decides(node, recorded):
    write(node, "/etc/modprobe.d/unwanted.conf", "blacklist crc7")
    if recorded:
        node.load("v1", **REPLACES)
        age_records(node)
        assert (node.load("v1", **REPLACES).report.earlier, drivers(node)) == (None, V1)
    else:
        node.sh("rmmod dummy")
        insmod(node, "v1", "core", "gpu")
    unloaded = node.unload("v1", unload_from="Record" if recorded else "", **REPLACES)
    assert (unloaded.code, drivers(node)) == (0, IN_TREE)


def test_they_may_be_listed_base_first(node):
    load_from_distribution(node, "rfkill")
    load_from_distribution(node, "cfg80211")
    config = {"inTreeModulesToRemove": ["rfkill", "cfg80211"]}
    assert (node.load("v1", config=config).code, drivers(node)) == (0, V1 | IN_TREE)
