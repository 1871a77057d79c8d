"""A failed load quotes the kernel's own line. test_check.py has those of the kernel's loader."""

from tests.kernel.support import drivers


def test_the_drivers_own_complaint_is_quoted_and_nothing_from_before(node):
    node.load("v1", parameters=["fail=maybe"])
    assert node.load("v1", parameters=["fail=1"]).message == (
        "modprobe: ERROR: could not insert 'gpu': No such device; "
        "the kernel says: no adapter answers"
    )


def test_a_bad_parameter_is_named_and_other_peoples_lines_are_left_out(node, image):
    noise = "mknod /dev/kmsg c 1 11; echo '<4>firewall: SRC=192.0.2.1' > /dev/kmsg"
    noisy = image(files={"conf/a.conf": f"install core {noise}; modprobe -id /tmp/opt core"})
    failed = node.load(noisy, parameters=["fail=maybe"], modprobedDir="/conf")
    assert "firewall" in node.sh("dmesg")
    assert failed.message.endswith("the kernel says: gpu: `maybe' invalid for parameter `fail'")


def test_a_listed_module_that_modprobe_passes_over_is_a_warning(node, image):
    fails = image(files={"conf/a.conf": "options nic fail=1"})
    loaded = node.load(fails, modulesLoadingOrder=["gpu", "nic"], modprobedDir="/conf")
    assert drivers(node) == {"gpu": "1", "core": "1"}
    assert loaded.report.warning == (
        "nic of modulesLoadingOrder did not load; the kernel says: no adapter answers"
    )
