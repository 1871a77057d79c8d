"""A parameter that is written MODULE.NAME=VALUE goes to that module."""

from tests.kernel.support import parameter, write


def test_one_for_a_module_of_the_node_wins_over_the_nodes_options(node):
    write(node, "/etc/modprobe.d/z.conf", "options rfkill default_state=0")
    given = ["rfkill.default_state=1", "radio.text=a \\ b"]
    assert node.load("v1", "radio", parameters=given).code == 0
    assert parameter(node, "rfkill", "default_state") == "1"
    assert parameter(node, "radio", "text") == "a \\ b"


def test_a_dependency_gets_its_own_unless_it_is_already_loaded(node):
    assert node.load("v1", "gpu", parameters=["core.text=shared", "text=own"]).code == 0
    assert (parameter(node, "core", "text"), parameter(node, "gpu", "text")) == ("shared", "own")
    late = node.load("v1", "nic", parameters=["core.text=late"])
    assert "core was already loaded, so it did not get text" in late.log
