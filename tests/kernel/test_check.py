"""The check refuses a load before the in-tree driver goes, and only one that the kernel refuses."""

import lzma

import pytest

from tests.kernel.support import (
    DISTRIBUTION,
    drivers,
    insmod,
    link_number,
    load_from_distribution,
    make_read_only,
    mount,
)
from tests.kernel.vm import kernel_release, toolchain

REPLACES = {"config": {"inTreeModulesToRemove": ["dummy"]}}
OTHER_RELEASE = "sed -i s/vermagic=./vermagic=1/ *.ko"
OTHER_FLAGS = "sed -i 's/ SMP / XMP /' *.ko"


def other_version(module, symbol):
    """The version stands in the eight bytes before the symbol's name."""
    return f"""objcopy --dump-section __versions=table {module}.ko
        at=$(grep -obUaw {symbol} table | cut -d: -f1)
        printf XXXX | dd of=table bs=1 seek=$((at - 8)) conv=notrunc
        objcopy --update-section __versions=table {module}.ko"""


@pytest.fixture
def refusal(node):
    """Loads in place of the in-tree dummy, and returns the log if dummy has stayed untouched."""
    load_from_distribution(node, "dummy")
    link = link_number(node)

    def load(image, name="gpu", **options):
        before = drivers(node)
        failed = node.load(image, name, **(REPLACES | options))
        assert (failed.code, drivers(node), link_number(node)) == (1, before, link)
        assert failed.log.partition(": ")[2].startswith(failed.message[:40])
        return failed.log

    return load


@pytest.mark.parametrize(
    ("name", "script", "finding", "kernels_line"),
    [
        pytest.param(
            "gpu",
            r"printf '\267' | dd of=gpu.ko bs=1 seek=18 conv=notrunc",
            "gpu was built for aarch64, but the node is x86_64",
            "Invalid architecture in ELF header",
            id="another architecture",
        ),
        pytest.param("gpu", OTHER_FLAGS, "core has the vermagic", "version magic", id="vermagic"),
        pytest.param(
            "gpu",
            other_version("gpu", "module_layout"),
            "disagrees with this one about module_layout",
            "gpu: disagrees about version of symbol module_layout",
            id="another kernel",
        ),
        pytest.param(
            "gpu",
            "objcopy --redefine-sym _printk=no_such_symbol gpu.ko",
            "gpu needs no_such_symbol, which neither",
            "gpu: Unknown symbol no_such_symbol",
            id="a symbol that nothing has",
        ),
        pytest.param(
            "gpu",
            "objcopy --redefine-sym _printk=do_init_module gpu.ko",
            "gpu needs do_init_module, which neither",
            "gpu: Unknown symbol do_init_module",
            id="a symbol that the kernel does not export",
        ),
        pytest.param(
            "gpu",
            "rm core.ko",
            "gpu needs core_answer, which neither",
            "gpu: Unknown symbol core_answer",
            id="a missing dependency",
        ),
        pytest.param(
            "gpu",
            other_version("gpu", "__fentry__"),
            "gpu was built against another version of __fentry__",
            "gpu: disagrees about version of symbol __fentry__",
            id="the version of the kernel's symbol",
        ),
        pytest.param(
            "gpu",
            other_version("gpu", "core_answer"),
            "gpu was built against another version of core_answer",
            "gpu: disagrees about version of symbol core_answer",
            id="the version of the image's symbol",
        ),
        pytest.param(
            "summer",
            other_version("summer", "crc8_populate_msb"),
            "summer was built against another version of crc8_populate_msb",
            "summer: disagrees about version of symbol crc8_populate_msb",
            id="the version of an in-tree module's symbol",
        ),
    ],
)
def test_what_the_kernel_refuses_is_a_fault_of_the_image(
    node, image, refusal, name, script, finding, kernels_line
):
    bad = image(script=script)
    log = refusal(bad, name)
    assert log.startswith("a fault of the image: ")
    assert finding in log
    assert kernels_line in node.load(bad, name).message.partition("the kernel says: ")[2]


@pytest.mark.parametrize(
    ("change", "options", "finding"),
    [
        pytest.param("", {"dirName": "/usr"}, "has no modules for this kernel", id="no folder"),
        pytest.param("", {"moduleName": "gpv"}, "Module gpv not found", id="no such module"),
        pytest.param("", {"firmwarePath": "/fw"}, "has no firmware in /fw", id="no firmware"),
        pytest.param("rm gpu.ko", {}, "gpu.ko, which modules.dep lists", id="a lost file"),
        pytest.param("truncate -s 2000 gpu.ko", {}, "gpu is not a kernel module", id="half a file"),
    ],
)
def test_so_is_what_the_image_lacks(node, image, refusal, change, options, finding):
    bad = image()
    node.sh(f"cd {node.image_root(bad)}/opt/lib/modules/*; {change}")
    log = refusal(bad, **options)
    assert log.startswith("a fault of the image: ")
    assert finding in log


def test_the_kernel_packages_list_tells_the_versions_that_no_loaded_module_does(
    node, image, refusal
):
    bad = image(script=other_version("fwuser", "request_firmware_direct"))
    symvers = toolchain() / f"usr/src/linux-headers-{kernel_release()}/Module.symvers"
    (node.vm.share / "symvers.xz").write_bytes(lzma.compress(symvers.read_bytes(), preset=0))
    modules = f"/lib/modules/{kernel_release()}"
    node.sh("mkdir /run/package; cp /share/symvers.xz /run/package")
    mount(node, f"-t overlay -o lowerdir=/run/package:{modules} overlay", modules)
    assert "another version of request_firmware_direct" in refusal(bad, "fwuser")
    assert node.load("v1", "fwuser", firmwarePath="/firmware", **REPLACES).code == 0


def test_a_build_for_another_release_is_compared_with_every_loaded_module(node, image, refusal):
    # Only the first of these, which the kernel lists last, uses that symbol.
    for name in ("cfg80211", "crc7", "crc8", "libarc4"):
        load_from_distribution(node, name)
    bad = image(script=f"{OTHER_RELEASE}\n{other_version('faulty', 'param_ops_charp')}")
    assert "faulty was built against another version of param_ops_charp" in refusal(bad, "faulty")


def test_a_firmware_folder_that_cannot_be_written_is_a_fault_of_the_node(node, refusal):
    node.sh(f"mkdir -p {node.firmware_host_path}")
    make_read_only(node, node.firmware_host_path)
    log = refusal("v1", firmwarePath="/firmware")
    assert log.startswith("a fault of the node: the firmware folder /var/lib/firmware cannot be")


def test_so_is_a_holder_that_stays(node, refusal):
    node.load("v1", "summer")
    log = refusal("v1", config={"inTreeModulesToRemove": ["dummy", "crc8"]})
    assert log == "a fault of the node: cannot remove the in-tree modules: crc8 is held by summer"


def test_so_is_another_modules_build_of_a_dependency(node, refusal):
    node.load("v1", "nic")
    assert refusal("v2").startswith("a fault of the node: another build of core is loaded, and he")


@pytest.mark.parametrize(
    ("name", "script", "options"),
    [
        pytest.param("gpu", OTHER_RELEASE, {}, id="another release with the same ABI"),
        pytest.param("gpu", OTHER_FLAGS, {"args": {"load": ["-f"]}}, id="a forced load"),
        pytest.param("gpu", "strip --strip-unneeded *.ko", {}, id="stripped files"),
        pytest.param("gpu", "objcopy -R __versions gpu.ko", {}, id="no versions"),
        pytest.param("radio", "xz radio.ko", {}, id="a weak symbol, and an in-tree dependency"),
        pytest.param(
            "gpu",
            other_version("nic", "module_layout"),
            {"modulesLoadingOrder": ["gpu", "nic"]},
            id="a softdep that fails",
        ),
    ],
)
def test_what_the_kernel_accepts_passes(node, image, name, script, options):
    load_from_distribution(node, "dummy")
    assert node.load(image(script=script), name, **REPLACES, **options).code == 0
    assert drivers(node)[name] == "1"
    assert drivers(node).get("dummy") != DISTRIBUTION


def test_a_real_driver_with_hundreds_of_symbols_passes(node, image):
    load_from_distribution(node, "dummy")
    net = f"/lib/modules/{kernel_release()}/kernel/net"
    wireless = image(script=f"cp {net}/mac80211/*.xz {net}/wireless/cfg80211* .; unxz *.xz")
    assert node.load(wireless, "mac80211", **REPLACES).code == 0
    assert set(drivers(node)) == {"mac80211", "cfg80211", "rfkill", "libarc4"}


def test_a_symbol_may_come_from_a_loaded_module_that_has_no_file_anywhere(node, image):
    load_from_distribution(node, "dummy")
    insmod(node, image(script="strip --strip-unneeded core.ko"), "core")
    assert node.load(image(script="rm core.ko"), **REPLACES).code == 0


def test_a_holder_that_goes_as_an_idle_dependency_is_no_obstacle(node):
    load_from_distribution(node, "mac80211")
    config = {"inTreeModulesToRemove": ["mac80211", "rfkill"]}
    assert (node.load("v1", config=config).code, set(drivers(node))) == (0, {"gpu", "core"})
