"""The node's own modules get the options of the node's modprobe.d, whoever loads them."""

import pytest

from tests.kernel.support import load_from_distribution, parameter, write
from tests.kernel.vm import kernel_release

OFF = "options rfkill \\\n  default_state=0"


@pytest.mark.parametrize("folder", ["/etc", "/run", "/usr/lib"])
def test_they_apply_to_a_dependency(node, folder):
    write(node, f"{folder}/modprobe.d/radio.conf", OFF)
    assert node.load("v1", "radio").code == 0
    assert parameter(node, "rfkill", "default_state") == "0"


def test_they_apply_to_one_that_the_image_links_to_and_through_a_link(node, image):
    write(node, "/etc/alternatives/radio", OFF)
    node.sh("mkdir /etc/modprobe.d; ln -s /etc/alternatives/radio /etc/modprobe.d/radio.conf")
    linked = image(script=f"ln -s /lib/modules/{kernel_release()}/kernel/net/rfkill host")
    assert node.load(linked, "radio", modulesLoadingOrder=["radio", "core"]).code == 0
    assert parameter(node, "rfkill", "default_state") == "0"


def test_the_modules_own_options_come_last_and_the_nodes_commands_do_not_run(node, image):
    write(node, "/etc/modprobe.d/z.conf", f"{OFF}\ninstall rfkill false\noptions radio text=node")
    own = image(files={"conf/a.conf": "options rfkill default_state=1"})
    assert node.load(own, "radio", modprobedDir="/conf").code == 0
    assert parameter(node, "rfkill", "default_state") == "1"
    assert parameter(node, "radio", "text") == ""


def test_they_apply_to_a_module_that_comes_back(node):
    load_from_distribution(node, "rfkill")
    write(node, "/etc/modprobe.d/radio.conf", OFF)
    config = {"inTreeModulesToRemove": ["rfkill"]}
    node.load("v1", config=config)
    node.unload("v1", config=config)
    assert parameter(node, "rfkill", "default_state") == "0"
