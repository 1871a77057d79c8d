"""A kernel module goes by the name inside its file, whatever the file is called."""

import pytest

from tests.kernel.support import drivers, insmod, mount, set_busy

RENAME = "mv gpu.ko gpu-current.ko; mv core.ko core-current.ko"
RAW = {"load": ["-d", "/tmp/opt", "gpu-current"], "unload": ["-rd", "/tmp/opt", "gpu-current"]}


@pytest.mark.parametrize(
    "modprobe",
    [
        pytest.param({"moduleName": "gpu-current"}, id="by the file's name"),
        pytest.param({"moduleName": "graphics"}, id="by alias"),
        pytest.param({"moduleName": "", "rawArgs": RAW}, id="with rawArgs"),
    ],
)
def test_renamed_files_load_and_unload(node, image, modprobe):
    assert node.load(image(script=RENAME), **modprobe).report.warning == ""
    assert drivers(node) == {"gpu": "1", "core": "1"}
    assert (node.unload("pruned", **modprobe).code, drivers(node)) == (0, {})


def test_renamed_files_that_were_loaded_without_a_record_unload(node, image):
    insmod(node, "v1", "core", "gpu")
    unloaded = node.unload(image(script=RENAME), unload_from="", moduleName="gpu-current")
    assert (unloaded.code, drivers(node)) == (0, {})


def test_another_build_of_a_renamed_file_is_noticed(node, image):
    insmod(node, "v2", "core")
    failed = node.load(image(script="mv core.ko core-current.ko"))
    assert "another build of core is loaded" in failed.message
    assert drivers(node) == {"core": "2"}


def test_the_loading_order_and_remove_commands_may_name_the_file(node, image):
    command = "remove dummy-next echo ran >> /run/kmm/log && rmmod dummy"
    renamed = image(script="mv dummy.ko dummy-next.ko", files={"conf/a.conf": command})
    modprobe = {"modulesLoadingOrder": ["gpu", "dummy-next"], "modprobedDir": "/conf"}
    node.load(renamed, **modprobe)
    set_busy(node, "dummy", True)
    assert node.unload(renamed, **modprobe).code == 3
    set_busy(node, "dummy", False)
    assert (node.unload(renamed, **modprobe).code, drivers(node)) == (0, {})
    assert node.sh("cat /run/kmm/log").split() == ["ran", "ran"]


@pytest.mark.parametrize("listed", ["gpu", "gpu-current"])
def test_a_renamed_module_of_the_nodes_own_goes_and_comes_back(node, image, listed):
    packaged = node.image_root(image(script="mv gpu.ko gpu-current.ko; rm nic.ko"))
    mount(node, f"--bind {packaged}/opt/lib/modules", "/lib/modules")
    insmod(node, "v1", "core", "gpu")
    config = {"inTreeModulesToRemove": [listed, "core"]}
    assert (node.load("v2", config=config).code, drivers(node)) == (0, {"gpu": "2", "core": "2"})
    assert (node.unload("v2", config=config).code, drivers(node)) == (0, {"gpu": "1", "core": "1"})
