"""The worker as a process, on a node that is a folder. `make e2e` runs it on a real kernel."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

KERNEL = os.uname().release
WORKER = (
    "import os, pathlib, sys; from kmm.worker.main import main;"
    "sys.exit(main(sys.argv[1:], pathlib.Path(os.environ['NODE'])))"
)
SEARCH_PATH = "sys/module/firmware_class/parameters/path"
BAD_FORMAT = "modprobe: ERROR: could not insert 'gpu': Exec format error"
IN_USE = "modprobe: FATAL: Module is in use."


class Node:
    def __init__(self, root):
        self.root = root
        self.modules_dir = str(root / "tmp/opt")
        (root / "firmware").mkdir()
        for path in ("proc/modules", "dev/termination-log", "calls", SEARCH_PATH):
            self.write(path, "")
        for program in ("modprobe", "rmmod"):
            script = [sys.executable, "-S", str(Path(__file__).with_name("modprobe.py")), program]
            self.write(f"bin/{program}", f'#!/bin/sh\nexec {shlex.join(script)} "$@"\n').chmod(
                0o755
            )
        self.write("proc/sys/kernel/random/boot_id", "this-boot\n")
        self.given()

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def given(self, loaded=(), **scenario):
        self.write("proc/modules", "".join(f"{name} 4096 0 - Live 0x0\n" for name in loaded))
        self.write("scenario.json", json.dumps(scenario))

    def start(self, action, text=None, config=None, boot="this-boot", **modprobe):
        whole = {
            "kernelVersion": KERNEL,
            "containerImage": "example.org/gpu:1",
            "insecurePull": False,
            "modprobe": {"moduleName": "gpu", "dirName": "/opt", **modprobe},
            **(config or {}),
        }
        file = self.write("config.yaml", yaml.safe_dump(whole) if text is None else text)
        args = ["kmod", action, file, "--firmware-path", self.root / "firmware"]
        # Nothing else is on PATH, so the real modprobe cannot run.
        env = {"PATH": str(self.root / "bin"), "NODE": str(self.root), "KMM_BOOT_ID": boot}
        return subprocess.Popen([sys.executable, "-c", WORKER, *args], env=env)

    def run(self, action, **settings):
        return self.start(action, **settings).wait()

    def read(self, path):
        return (self.root / path).read_text()

    @property
    def calls(self):
        return [json.loads(line) for line in self.read("calls").splitlines()]

    @property
    def loaded(self):
        return {line.split()[0] for line in self.read("proc/modules").splitlines()}

    @property
    def message(self):
        return self.read("dev/termination-log")

    @property
    def firmware(self):
        folder = self.root / "firmware"
        return {
            str(path.relative_to(folder)): path.read_text() if path.is_file() else None
            for path in folder.rglob("*")
        }


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_load_passes_arguments_and_keeps_parameters_as_data(node):
    parameters = ["a=1 2", "b=$(reboot)", "--force"]
    assert node.run("load", args={"load": ["--first-time"]}, parameters=parameters) == 0
    assert node.calls == [
        ["modprobe", "-vd", node.modules_dir, "--first-time", "--", "gpu", *parameters]
    ]
    assert node.message == ""


@pytest.mark.parametrize("action", ["load", "unload"])
def test_raw_arguments_replace_all_others(node, action):
    raw = {"load": ["-v", "nic"], "unload": ["-r", "nic"]}
    assert node.run(action, moduleName="", rawArgs=raw, parameters=["a=1"]) == 0
    assert node.calls == [["modprobe", *raw[action]]]


def test_an_image_for_another_kernel_is_refused_before_anything_changes(node):
    node.write("tmp/fw/gpu.bin", "new")
    assert node.run("load", config={"kernelVersion": "1.2.3"}, firmwarePath="/fw") == 1
    assert "1.2.3" in node.message
    assert KERNEL in node.message
    assert (node.calls, node.firmware) == ([], {})


@pytest.mark.parametrize("action", ["load", "unload"])
def test_a_worker_of_an_earlier_boot_touches_nothing(node, action):
    node.given(loaded=["gpu"])
    assert node.run(action, boot="an-earlier-boot") == 1
    assert "rebooted" in node.message
    assert node.calls == []


def test_a_worker_that_is_told_no_boot_runs_in_any(node):
    assert node.run("load", boot="") == 0
    assert node.loaded == {"gpu"}


@pytest.mark.parametrize("plus", ["", "+"])
def test_a_trailing_plus_names_the_same_kernel(node, plus):
    assert node.run("load", config={"kernelVersion": KERNEL.removesuffix("+") + plus}) == 0
    assert node.loaded == {"gpu"}


@pytest.mark.parametrize(
    "config",
    [
        {"inTreeModulesToRemove": ["old-gpu", "not_loaded", "not_on_host"]},
        {"inTreeModuleToRemove": "old-gpu"},
    ],
)
def test_in_tree_modules_go_first_if_loaded_and_on_the_host(node, config):
    node.given(loaded=["old_gpu", "not_on_host"])
    node.write(f"lib/modules/{KERNEL}/modules.dep", "k/old_gpu.ko.zst: k/drm.ko\nnot_loaded.ko:\n")
    assert node.run("load", config=config) == 0
    assert node.calls[0] == ["modprobe", "-rv", "--", "old-gpu"]
    assert node.loaded == {"gpu", "not_on_host"}


def test_a_busy_in_tree_module_stops_the_load(node):
    node.given(loaded=["old"], errors={"old": IN_USE})
    node.write(f"lib/modules/{KERNEL}/modules.dep", "old.ko:\n")
    assert node.run("load", config={"inTreeModulesToRemove": ["old"]}) == 1
    assert node.message == f"cannot remove the in-tree modules: {IN_USE}"
    assert node.loaded == {"old"}


@pytest.mark.parametrize("path", ["/fw", "fw", "fw/", "/../fw"])
def test_firmware_comes_and_goes_with_the_module(node, path):
    node.write("tmp/fw/vendor/gpu/a.bin", "a")
    (node.root / "tmp/fw/latest.bin").symlink_to("vendor/gpu/a.bin")
    node.write("firmware/vendor/other.bin", "other")
    before = node.firmware

    assert node.run("load", firmwarePath=path) == 0
    added = {"vendor/gpu": None, "vendor/gpu/a.bin": "a", "latest.bin": "a"}
    assert node.firmware == before | added
    assert node.read(SEARCH_PATH) == str(node.root / "firmware")

    assert node.run("unload", firmwarePath=path) == 0
    assert (node.loaded, node.firmware) == (set(), before)


def test_firmware_is_not_written_through_a_link_on_the_node(node):
    node.write("tmp/fw/gpu.bin", "new")
    node.write("firmware/shared.bin", "shared")
    (node.root / "firmware/gpu.bin").symlink_to("shared.bin")
    assert node.run("load", firmwarePath="/fw") == 0
    assert node.firmware == {"gpu.bin": "new", "shared.bin": "shared"}


def test_a_firmware_file_never_replaces_a_folder(node):
    node.write("tmp/fw/a.bin", "a")
    node.write("tmp/fw/vendor", "a file")
    node.write("firmware/vendor/other.bin", "other")
    before = node.firmware
    assert node.run("load", firmwarePath="/fw") == 1
    assert "is a folder on the node" in node.message
    assert (node.calls, node.firmware) == ([], before)


def test_missing_firmware_is_named(node):
    assert node.run("load", firmwarePath="/fw") == 1
    assert node.message == "the image has no firmware in /fw"


def test_a_failed_load_reports_modprobe_and_leaves_the_node_as_it_was(node):
    node.given(
        loaded=["drm"], needs={"gpu": ["drm", "bus", "gpu_core"]}, errors={"gpu": BAD_FORMAT}
    )
    node.write("tmp/fw/gpu.bin", "new")
    node.write("tmp/fw/vendor/extra.bin", "new")
    node.write("firmware/gpu.bin", "the distribution's")

    assert node.run("load", firmwarePath="/fw") == 1
    assert node.message == BAD_FORMAT
    assert node.calls[1:] == [["rmmod", "--", "gpu_core"], ["rmmod", "--", "bus"]]
    assert (node.loaded, node.firmware) == ({"drm"}, {"gpu.bin": "the distribution's"})


def test_a_long_message_keeps_its_end(node):
    node.given(errors={"gpu": "warning\n" * 1000 + BAD_FORMAT})
    assert node.run("load") == 1
    assert len(node.message) == 4096
    assert node.message.endswith(BAD_FORMAT)


def test_unload_follows_the_loading_order(node):
    node.given(loaded=["bus", "gpu_core", "gpu"])
    order = ["gpu", "gpu-core", "bus"]
    assert node.run("unload", modulesLoadingOrder=order, args={"unload": ["-f"]}) == 0
    assert node.calls == [["modprobe", "-rvd", node.modules_dir, "-f", "--", *order]]
    assert node.loaded == set()


def test_unloading_what_is_not_loaded_succeeds(node):
    node.given(errors={"gpu": "modprobe: FATAL: Module gpu not found."})
    assert node.run("unload") == 0
    assert node.calls == []


def test_a_module_named_by_an_alias_is_unloaded(node):
    node.given(loaded=["real_gpu"], aliases={"gpu": "real_gpu"})
    assert node.run("unload") == 0
    assert node.loaded == set()


@pytest.mark.parametrize(
    ("busy", "code", "firmware"),
    [
        pytest.param("gpu", 1, {"gpu.bin": "a"}, id="1 while the main module stays"),
        pytest.param("bus", 3, {}, id="3 when the main module is gone"),
    ],
)
def test_a_failed_unload_exits_with(node, busy, code, firmware):
    node.given(loaded=["bus", "gpu"], errors={busy: IN_USE})
    node.write("tmp/fw/gpu.bin", "a")
    node.write("firmware/gpu.bin", "a")
    assert node.run("unload", modulesLoadingOrder=["gpu", "bus"], firmwarePath="/fw") == code
    assert (node.message, node.firmware) == (IN_USE, firmware)


def test_sigterm_does_not_interrupt_a_load(node):
    node.given(hold=True)
    worker = node.start("load")
    while not node.read("calls") and worker.poll() is None:
        time.sleep(0.01)
    worker.terminate()
    node.write("go", "")
    assert worker.wait() == 0
    assert node.loaded == {"gpu"}


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "not a worker config"), ("kernelVersion: [1]", "kernelVersion")]
)
def test_a_bad_config_is_explained(node, text, cause):
    assert node.run("load", text=text) == 1
    assert cause in node.message


def test_the_worker_imports_no_client():
    command = [sys.executable, "-X", "importtime", "-m", "kmm.worker", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "kmm.worker.kmod" in imports
    assert "kubernetes" not in imports
    assert "urllib3" not in imports
