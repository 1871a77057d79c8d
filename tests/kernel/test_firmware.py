"""The kernel finds the image's firmware, and the node gets its own back."""

import pytest

from tests.kernel.node import FIRMWARE
from tests.kernel.support import (
    SEARCH_PATH,
    age_records,
    drivers,
    firmware_files,
    insmod,
    make_read_only,
    parameter,
    set_busy,
    write,
)

DEFAULT = "/lib/firmware"
FWUSER = {"name": "fwuser", "firmwarePath": "/firmware"}
GPU = {"name": "gpu", "firmwarePath": "firmware/"}


def give_the_node_firmware(node):
    node.sh(f"mkdir -p {FIRMWARE}/vendor; echo the node has this > {FIRMWARE}/vendor/gpu.bin")
    return firmware_files(node)


def test_the_nodes_file_of_the_same_name_comes_back(node):
    before = give_the_node_firmware(node)
    node.load("v1", **FWUSER)
    assert parameter(node, "fwuser", "firmware") == "firmware 1"
    assert node.unload("v1", **FWUSER).code == 0
    assert (firmware_files(node), node.sh(f"cat {SEARCH_PATH}")) == (before, "")


def test_another_drivers_path_is_reported_and_comes_back_after_the_last_module(node):
    node.sh(f"printf /run/vendor/firmware > {SEARCH_PATH}")
    first = node.load("v1", **FWUSER)
    node.load("v1", **GPU)
    node.unload("v1", **FWUSER)
    assert node.sh(f"cat {SEARCH_PATH}") == FIRMWARE
    node.unload("v1", **GPU)
    assert (node.sh(f"cat {SEARCH_PATH}"), firmware_files(node)) == ("/run/vendor/firmware", "")
    assert "firmware_class.path was /run/vendor/firmware" in first.report.warning


def test_a_failed_load_leaves_the_files_and_the_path_as_they_were(node):
    before = give_the_node_firmware(node)
    assert node.load("v1", parameters=["fail=1"], **GPU).code == 1
    assert (firmware_files(node), node.sh(f"cat {SEARCH_PATH}")) == (before, "")


def test_firmware_stays_while_the_module_does(node):
    node.load("v1", **FWUSER)
    set_busy(node, "fwuser", True)
    assert node.unload("v1", **FWUSER).code == 1
    assert node.sh(f"cat {FIRMWARE}/vendor/gpu.bin") == "firmware 1"


def test_firmware_that_was_copied_without_a_record_is_removed(node):
    node.sh(f"mkdir -p {FIRMWARE}; cp -R {node.image_root('v1')}/firmware/. {FIRMWARE}")
    node.sh(f"printf {FIRMWARE} > {SEARCH_PATH}")
    insmod(node, "v1", "fwuser")
    assert node.unload("v1", unload_from="", **FWUSER).code == 0
    assert (drivers(node), firmware_files(node)) == ({}, "")


def test_the_default_folder_may_be_read_only(node):
    node.firmware_host_path = DEFAULT
    write(node, f"{DEFAULT}/vendor/gpu.bin", "the node has this")
    make_read_only(node, DEFAULT)
    assert node.load("v1", **FWUSER).report.warning == ""
    assert parameter(node, "fwuser", "firmware") == "firmware 1"
    assert node.unload("v1", **FWUSER).report.warning == ""
    assert (firmware_files(node), node.sh(f"cat {SEARCH_PATH}")) == ("", "")


@pytest.mark.parametrize("read_only", [False, True], ids=["writable", "read-only"])
def test_another_driver_still_gets_the_nodes_updated_firmware(node, image, read_only):
    node.firmware_host_path = DEFAULT
    write(node, f"{DEFAULT}/vendor/gpu.bin", "outdated")
    write(node, f"{DEFAULT}/updates/vendor/gpu.bin", "updated")
    if read_only:
        make_read_only(node, DEFAULT)
    assert node.load(image(files={"firmware/other.bin": "other"}), **GPU).code == 0
    insmod(node, "v1", "fwuser")
    assert parameter(node, "fwuser", "firmware") == "updated"


def test_the_modules_driver_gets_its_own_firmware_rather_than_the_nodes_update(node):
    node.firmware_host_path = DEFAULT
    write(node, f"{DEFAULT}/updates/vendor/gpu.bin", "updated")
    before = firmware_files(node, DEFAULT)
    node.load("v1", **FWUSER)
    assert parameter(node, "fwuser", "firmware") == "firmware 1"
    node.unload("v1", **FWUSER)
    assert (firmware_files(node, DEFAULT), node.sh(f"cat {SEARCH_PATH}")) == (before, "")


@pytest.mark.parametrize("first", [DEFAULT, "/var/firmware"])
def test_the_unload_cleans_where_the_loader_wrote(node, first):
    node.firmware_host_path = first
    folder = node.load("v1", **FWUSER).report.firmware_folder
    assert node.sh(f"cat {first}/vendor/gpu.bin") == "firmware 1"
    node.firmware_host_path = FIRMWARE
    assert node.unload("v1", fields={"firmwareFolder": folder}, **FWUSER).report.warning == ""
    assert (firmware_files(node, first), node.sh(f"cat {SEARCH_PATH}")) == ("", "")


def test_the_path_goes_back_to_the_folder_of_a_module_that_stays(node):
    node.firmware_host_path = "/var/firmware"
    node.load("v1", **GPU)
    node.firmware_host_path = FIRMWARE
    node.load("v1", **FWUSER)
    node.unload("v1", **FWUSER)
    assert node.sh(f"cat {SEARCH_PATH}") == "/var/firmware"
    node.unload("v1", fields={"firmwareFolder": "/var/firmware"}, **GPU)
    assert node.sh(f"cat {SEARCH_PATH}") == ""


@pytest.mark.parametrize(
    ("setting", "warning"),
    [
        pytest.param(FIRMWARE, "", id="is cleaned"),
        pytest.param(DEFAULT, "", id="is cleaned in the default's spare folder"),
        pytest.param("/var/other", f"firmware was left in {FIRMWARE}", id="or else is named"),
    ],
)
def test_the_folder_of_a_record_that_names_none(node, setting, warning):
    node.load("v1", **FWUSER)
    age_records(node)
    node.firmware_host_path = setting
    assert node.unload("v1", **FWUSER).report.warning.partition(":")[0] == warning
    assert (bool(firmware_files(node)), node.sh(f"cat {SEARCH_PATH}")) == (bool(warning), "")
