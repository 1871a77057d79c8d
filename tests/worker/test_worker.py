"""What the worker refuses before it runs modprobe. `make test-kernel` covers the rest."""

import os
import subprocess
import sys

import pytest
import yaml

from kmm.worker.main import main

KERNEL = os.uname().release
WORKER = (
    "import os, pathlib, sys; from kmm.worker.main import main;"
    "sys.exit(main(sys.argv[1:], pathlib.Path(os.environ['NODE'])))"
)
REACHED_MODPROBE = "No such file or directory: 'modprobe'"


class Node:
    """A folder in place of a node's /proc, /tmp and the rest."""

    def __init__(self, root):
        self.root = root
        (root / "firmware").mkdir()
        self.write("proc/modules", "")
        self.write(f"tmp/opt/lib/modules/{KERNEL}/modules.dep", "")
        self.write("dev/termination-log", "")
        self.write("proc/sys/kernel/random/boot_id", "this-boot\n")

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def run(self, *args, boot="this-boot"):
        """Return the exit code and the termination message."""
        # Nothing is on PATH, so this machine's modprobe cannot run.
        env = {"PATH": str(self.root / "empty"), "NODE": str(self.root), "KMM_BOOT_ID": boot}
        code = subprocess.run([sys.executable, "-c", WORKER, *args], env=env).returncode
        return code, (self.root / "dev/termination-log").read_text()

    def refusal(self, action="load", text=None, kernel=KERNEL, boot="this-boot", **modprobe):
        config = {
            "kernelVersion": kernel,
            "containerImage": "example.org/gpu:1",
            "insecurePull": False,
            "modprobe": {"moduleName": "gpu", **modprobe},
        }
        file = self.write("config.yaml", yaml.safe_dump(config) if text is None else text)
        firmware = ("--firmware-path", self.root / "firmware")
        code, message = self.run("kmod", action, file, *firmware, boot=boot)
        assert code == 1
        return message


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_an_image_for_another_kernel_is_refused_before_anything_changes(node):
    node.write("tmp/fw/gpu.bin", "new")
    message = node.refusal(kernel="1.2.3", firmwarePath="/fw")
    assert "1.2.3" in message
    assert KERNEL in message
    assert not list((node.root / "firmware").iterdir())


@pytest.mark.parametrize("action", ["load", "unload"])
def test_a_worker_of_an_earlier_boot_touches_nothing(node, action):
    assert "rebooted" in node.refusal(action, boot="an-earlier-boot")


def test_a_worker_that_is_told_no_boot_runs_in_any(node):
    assert REACHED_MODPROBE in node.refusal(boot="")


@pytest.mark.parametrize("plus", ["", "+"])
def test_a_trailing_plus_names_the_same_kernel(node, plus):
    assert REACHED_MODPROBE in node.refusal(kernel=KERNEL.removesuffix("+") + plus)


@pytest.mark.parametrize("path", ["/fw", "fw", "fw/", "/../fw", "//fw"])
def test_the_firmware_path_is_read_inside_the_image(node, path):
    assert node.refusal(firmwarePath=path) == f"the image has no firmware in {path}"
    node.write("tmp/fw/a.bin", "a")
    assert REACHED_MODPROBE in node.refusal(firmwarePath=path)


def test_a_firmware_file_never_replaces_a_folder(node):
    node.write("tmp/fw/vendor", "a file")
    node.write("firmware/vendor/other.bin", "other")
    assert "is a folder on the node" in node.refusal(firmwarePath="/fw")


def test_an_empty_modprobed_dir_is_refused(node):
    (node.root / "tmp/conf").mkdir(parents=True)
    assert node.refusal(modprobedDir="/conf") == "modprobedDir: /conf holds no files"


def test_the_users_softdep_conf_is_refused_only_beside_a_loading_order(node):
    node.write("tmp/conf/softdep.conf", "")
    assert REACHED_MODPROBE in node.refusal(modprobedDir="/conf")
    order = ["gpu", "core"]
    assert "rename softdep.conf" in node.refusal(modprobedDir="/conf", modulesLoadingOrder=order)


def test_a_long_message_keeps_its_end(node):
    message = node.refusal(kernel="1" * 5000)
    assert len(message) == 4096
    assert message.endswith(KERNEL)


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "not a worker config"), ("kernelVersion: [1]", "kernelVersion")]
)
def test_a_bad_config_is_explained(node, text, cause):
    assert cause in node.refusal(text=text)


# No case here gets as far as the signal; `make e2e` sends it, in its VM.
@pytest.mark.parametrize(
    ("boot", "code", "cause"),
    [
        pytest.param("an-earlier-boot", 0, "", id="the node has rebooted already"),
        pytest.param("", 1, "KMM_BOOT_ID is not set", id="no boot is named"),
        pytest.param("this-boot", 1, "is machined, not systemd", id="another init"),
    ],
)
def test_no_reboot_is_asked_for_when(node, monkeypatch, boot, code, cause):
    node.write("proc/1/comm", "machined\n")
    monkeypatch.setenv("KMM_BOOT_ID", boot)
    monkeypatch.setattr(os, "kill", lambda *_: pytest.fail("it sent a signal"))
    assert main(["reboot"], node.root) == code
    assert cause in (node.root / "dev/termination-log").read_text()


def test_the_worker_imports_no_client():
    command = [sys.executable, "-X", "importtime", "-m", "kmm.worker", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "kmm.worker.load" in imports
    assert "kubernetes" not in imports
    assert "urllib3" not in imports
