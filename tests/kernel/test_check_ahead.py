"""The check of a pull Pod, while the old driver serves, and that for a kernel yet to boot."""

import shutil

import pytest

from tests.kernel.support import drivers, insmod, load_from_distribution, make_read_only, set_busy
from tests.kernel.test_check import OTHER_FLAGS, OTHER_RELEASE, REPLACES, other_version
from tests.kernel.vm import kernel_release, toolchain

UNKNOWN_SYMBOL = "objcopy --redefine-sym _printk=no_such_symbol gpu.ko"
COMING = "7.0.0-coming"


def test_a_good_image_passes_beside_a_busy_driver_and_nothing_changes(node):
    options = {"firmwarePath": "/firmware", **REPLACES}
    load_from_distribution(node, "dummy")
    node.load("v1", **options)
    set_busy(node, "gpu", True)
    state = f"cut -d' ' -f1,3 /proc/modules; find /run/kmm {node.firmware_host_path} -type f"
    before = node.sh(f"{state} -exec md5sum {{}} +")
    assert node.check("v2", **options) == []
    assert node.sh(f"{state} -exec md5sum {{}} +") == before
    make_read_only(node, node.firmware_host_path)
    assert node.check("v2", **options)[0].startswith("node: the firmware folder")


def test_the_old_drivers_symbols_go_with_it(node, image):
    node.load("v1")
    [finding] = node.check(image("2", script="rm core.ko"))
    assert finding.startswith("image: gpu needs core_answer")


def test_a_namesake_of_an_in_tree_module_replaces_its_own_old_build(node):
    load_from_distribution(node, "dummy")
    node.load("v1", "dummy", **REPLACES)
    assert node.check("v2", "dummy", **REPLACES) == []


def test_a_holder_is_a_fault_of_the_node_unless_it_leaves_first_or_the_node_reboots(node, image):
    node.load("v1", "core")
    node.load(image(script="rm core.ko"), "nic")
    assert node.check("v2", "core") == ["node: cannot unload the driver: core is held by nic"]
    assert node.check("v2", "core", leaving=["nic"]) == []
    assert node.check("v2", "core", reload="Reboot") == []
    assert node.unload("v1", "core").code == 1


def test_a_shared_dependency_is_in_the_way_only_of_another_build(node):
    node.load("v1", "gpu")
    node.load("v1", "nic")
    assert node.check("v1", parameters=["text=new"]) == []
    [finding] = node.check("v2")
    assert finding.startswith("node: another build of core is loaded, and held by")


def test_a_symbol_that_another_module_may_bring_is_no_fault_of_the_image(node, image):
    node.load("v1", "core")
    newer = image(script="rm core.ko; objcopy --redefine-sym core_answer=core_reply gpu.ko")
    [finding] = node.check(newer)
    assert finding.startswith("node: gpu needs core_reply")
    assert node.check(newer, reload="Reboot") == []


def test_a_load_without_a_record_is_taken_to_leave(node, image):
    insmod(node, "v1", "core", "gpu", "nic")
    assert node.check("v2") == []
    assert node.check(image("2", script=UNKNOWN_SYMBOL))[0].startswith("image: gpu needs no_such")
    assert drivers(node) == {"core": "1", "gpu": "1", "nic": "1"}


def install_headers(node):
    headers = f"usr/src/linux-headers-{kernel_release()}"
    shutil.copy(toolchain() / headers / "Module.symvers", node.vm.share)
    node.sh(f"mkdir -p /{headers}; cp /share/Module.symvers /{headers}")


@pytest.mark.parametrize(
    ("name", "script", "finding"),
    [
        pytest.param("summer", "", "", id="good, with an in-tree dependency"),
        pytest.param("gpu", "rm core.ko", "", id="another Module may bring its dependency"),
        pytest.param("gpu", OTHER_FLAGS, "core has the vermagic", id="vermagic"),
        pytest.param("gpu", UNKNOWN_SYMBOL, "gpu needs no_such_symbol", id="an unknown symbol"),
        pytest.param(
            "fwuser",
            other_version("fwuser", "request_firmware_direct"),
            "fwuser was built against another version of request_firmware_direct",
            id="a symbol's version",
        ),
    ],
)
def test_an_installed_kernel_is_judged_by_its_files(node, image, name, script, finding):
    install_headers(node)
    report = node.check_kernel(image(script=script), name)
    assert [each.message[: len(finding)] for each in report.findings] == [finding] * bool(finding)
    assert not report.warning


def test_a_kernel_that_is_not_installed(node, image):
    def check(image_name, name="gpu"):
        node.sh(f"cd {node.image_root(image_name)}/opt/lib/modules; mv * {COMING}")
        report = node.check_kernel(image_name, name, kernel=COMING)
        return [each.message for each in report.findings], report.warning

    [missing] = node.check_kernel("v1", kernel=COMING).findings
    assert missing.message.endswith(f"no modules for this kernel in /opt/lib/modules/{COMING}")
    findings, warning = check(image(script=OTHER_RELEASE))
    assert (findings, warning.endswith("loads only if their ABIs agree")) == ([], True)
    unversioned = "objcopy -R __versions core.ko; sed -i s/modversions/noversions_/ core.ko"
    built_for = f"core was built for kernel {kernel_release()}, not for {COMING}"
    assert check(image(script=unversioned))[0] == [built_for]

    linked = image(script=f"cp /lib/modules/{kernel_release()}/kernel/lib/crc8.ko.xz .; unxz *.xz")
    folder = f"{node.image_root(linked)}/opt/lib/modules/{kernel_release()}"
    node.sh(f"ln -sf /host/lib/modules/{COMING}/crc8.ko {folder}/crc8.ko")
    assert check(linked, "summer")[0] == []
