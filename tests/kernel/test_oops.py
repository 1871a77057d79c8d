"""Real oopses, BUGs and warnings. They leave modules stuck, so they have a VM of their own."""

import pytest

from kmm.api.worker_report import WorkerReport
from tests.kernel.drivers import make_image
from tests.kernel.node import booted_node, entry
from tests.kernel.support import DISTRIBUTION, load_from_distribution


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with booted_node() as node:
        node.add_image("v1", make_image(tmp_path_factory.mktemp("image") / "root", "1"))
        alone = make_image(tmp_path_factory.mktemp("image") / "root", "1", script="rm faulty.ko")
        node.add_image("caller", alone)
        yield node


@pytest.fixture
def faulty(node):
    assert node.load("v1", "faulty").code == 0
    yield
    assert node.unload("v1", "faulty").code == 0


@pytest.fixture
def name(node, tmp_path_factory):
    """A new module like faulty, in an image of the same name. One that has oopsed is spent."""
    folder = tmp_path_factory.mktemp("flaw")
    name = f"flaw{int(folder.name.removeprefix('flaw')):02}"
    script = f"sed s/faulty/{name}/g faulty.ko > {name}.ko; rm faulty.ko caller.ko"
    node.add_image(name, make_image(folder / "root", "1", script=script))
    return name


def provoke(node, how, module="faulty"):
    node.vm.try_sh(f"sh -c 'echo {how} > /sys/module/{module}/parameters/now'")


def test_a_warning_is_only_quoted_and_only_until_the_next_load(node, faulty):
    provoke(node, "warn")
    report = node.read_log("faulty")
    assert (report.oops, report.warning[:9]) == ("", "WARNING: ")
    assert "faulty_do+" in report.warning
    node.unload("v1", "faulty")
    node.load("v1", "faulty")
    assert node.read_log("faulty") == WorkerReport()


def test_what_a_program_writes_into_the_log_is_no_oops(node, faulty):
    node.sh("echo 'BUG: made up at f+0x1/0x2 [faulty]' > /dev/kmsg")
    assert node.read_log("faulty") == WorkerReport()


@pytest.mark.parametrize(
    ("how", "headline"),
    [
        ("null", "BUG: kernel NULL pointer dereference"),
        ("bug", "kernel BUG at "),
        ("in-kernel", "BUG: kernel NULL pointer dereference"),
    ],
)
def test_an_oops_after_the_load_is_the_modules_own_and_no_bystanders(node, name, how, headline):
    assert (node.load("v1").code, node.load(name, name).code) == (0, 0)
    provoke(node, how, name)
    oops = node.read_log(name).oops
    assert oops.startswith(headline)
    assert oops.endswith(f"[{name}]")
    assert "gpu(OE)" in node.sh("dmesg | grep 'Modules linked in' | tail -1")
    assert node.read_log("gpu") == WorkerReport()


def test_an_oops_in_init_is_quoted_by_each_try_and_the_in_tree_driver_comes_back(node, name):
    load_from_distribution(node, "dummy")
    config = {"inTreeModulesToRemove": ["dummy"]}
    pod = node.start("Load", entry(name, name, config=config, parameters=["in_init=null"]))
    first, second = node.finish(pod), node.restart(pod)
    assert (first.code, second.code, second.message) == (1, 1, first.message)
    assert "needs a reboot; the kernel says: BUG: kernel NULL pointer" in first.message
    assert first.message.endswith(node.read_log(name).oops)
    assert node.loaded()["dummy"] == DISTRIBUTION


def test_a_fault_in_another_modules_code_is_not_its_callers(node):
    assert (node.load("v1", "faulty").code, node.load("caller", "caller").code) == (0, 0)
    provoke(node, "bug", "caller")
    assert "[caller]" in node.sh("dmesg")
    assert node.read_log("caller") == WorkerReport()
    assert node.read_log("faulty").oops.startswith("kernel BUG at ")
