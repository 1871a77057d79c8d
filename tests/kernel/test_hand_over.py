"""A node that moves to another Module with the same driver reloads nothing."""

import pytest

from tests.kernel.support import DISTRIBUTION, drivers, firmware_files, load_from_distribution

SPEC = {
    "moduleName": "gpu",
    "firmwarePath": "/firmware",
    "config": {"inTreeModulesToRemove": ["dummy"]},
}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param({}, {"takesOver": "drivers/gpu"}, id="named"),
        pytest.param({"keepLoaded": True}, {}, id="kept"),
    ],
)
def test_the_load_becomes_the_new_modules_with_its_firmware_and_in_tree_modules(node, old, new):
    load_from_distribution(node, "dummy")
    node.load("v1", fields=old, **SPEC)
    taken = node.load("v1", "pool", fields={"version": "2", **new}, **SPEC)
    again = node.load("v1", "pool", fields={"version": "2"}, **SPEC)
    assert "+ modprobe" not in taken.log + again.log
    assert (taken.report.earlier, again.report.earlier) == (None, None)
    assert taken.report.firmware_folder == node.firmware_host_path

    assert (node.unload("v1", **SPEC).code, drivers(node)) == (0, {"gpu": "1", "core": "1"})
    assert "firmware 1" in firmware_files(node)
    assert (node.unload("v1", "pool", **SPEC).code, drivers(node)) == (0, {"dummy": DISTRIBUTION})
    assert firmware_files(node) == ""
