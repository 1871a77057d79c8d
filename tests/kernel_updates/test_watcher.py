"""The kernel watcher's own command, on folders that are laid out as each distribution does it."""

import shutil
import subprocess
from contextlib import contextmanager

import msgspec
import pytest

from kmm.manifests.kernel_watcher import POLL_SECONDS, kernel_watcher
from kmm.manifests.settings import Settings
from kmm.rules import taints
from kmm.rules.kernel_updates.watchers import Watcher
from kmm.rules.kernel_versions import MAX_COMING, coming, is_newer
from tests.harness.waiting import consistently, eventually
from tests.rules.values import NEW, table

POD = kernel_watcher(NEW, Settings("worker:1", "", "", 0, "", "", 0))["spec"]["template"]["spec"]
# The worker's image has BusyBox.
SHELL = [busybox, "sh"] if (busybox := shutil.which("busybox")) else ["/bin/sh"]

PACKAGED = (
    "lib/modules/K/kernel/fs/xfs.ko lib/modules/K/modules.builtin lib/modules/K/modules.order"
)
DEPMOD = "lib/modules/K/modules.dep lib/modules/K/modules.dep.bin lib/modules/K/modules.alias"
MODULES = f"{PACKAGED} {DEPMOD}"
HEADERS = "lib/modules/K/build->/usr/src/linux-headers-K"
DEB = f"{MODULES} boot/vmlinuz-K boot/initrd.img-K boot/config-K boot/System.map-K"
RPM = f"{MODULES} lib/modules/K/vmlinuz boot/vmlinuz-K lib/modules/K/build->/usr/src/kernels/K"
SUSE = f"{MODULES} lib/modules/K/vmlinuz boot/vmlinuz-K->../usr/lib/modules/K/vmlinuz"

# In each row, the first kernel runs. Then come the kernels that must be found to be coming.
LAYOUTS = {
    "Debian: a removed kernel leaves depmod's files, DKMS's modules and its headers": (
        {
            "6.1.0-18-amd64": DEB,
            "6.1.0-9-amd64": DEB,
            "6.1.0-21-amd64": f"{DEB} {HEADERS}",
            "6.1.0-22-amd64": f"{DEPMOD} lib/modules/K/updates/dkms/zfs.ko boot/initrd.img-K.old",
            "6.1.0-23-amd64": HEADERS,
        },
        ["6.1.0-21-amd64"],
    ),
    "Debian: a kernel that is unpacked and not yet configured": (
        {"6.12.38+deb13-amd64": DEB, "6.12.41+deb13-amd64": f"{PACKAGED} boot/vmlinuz-K"},
        [],
    ),
    "Ubuntu: linux-modules outlasts its linux-image, and so do NVIDIA's modules": (
        {
            "6.8.0-40-generic": DEB,
            "6.8.0-100-generic": DEB,
            "6.8.0-101-generic": f"{MODULES} boot/config-K boot/System.map-K",
            "6.8.0-102-generic": f"{DEPMOD} lib/modules/K/kernel/nvidia-550/nvidia.ko",
        },
        ["6.8.0-100-generic"],
    ),
    "Ubuntu on POWER": (
        {
            "6.8.0-40-generic": f"{MODULES} boot/vmlinux-K",
            "6.8.0-45-generic": f"{MODULES} boot/vmlinux-K",
        },
        ["6.8.0-45-generic"],
    ),
    "RHEL: a removed kernel leaves weak-updates, and a kmod makes a folder for an absent one": (
        {
            "5.14.0-427.el9.x86_64": f"{RPM} boot/vmlinuz-0-rescue-0123",
            "5.14.0-427.13.1.el9_4.x86_64": RPM,
            "5.14.0-362.24.1.el9_3.x86_64": RPM,
            "5.14.0-503.el9.x86_64": f"{DEPMOD} lib/modules/K/weak-updates/a.ko->../../x/a.ko",
            "5.14.0-570.el9.x86_64": "lib/modules/K/extra/drbd/drbd.ko",
        },
        ["5.14.0-427.13.1.el9_4.x86_64"],
    ),
    "Fedora with a unified image, and nothing in /boot": (
        {
            "6.10.3-200.fc40.x86_64": f"{MODULES} lib/modules/K/vmlinuz-virt.efi",
            "6.10.3-200.fc41.x86_64": f"{MODULES} lib/modules/K/vmlinuz-virt.efi",
            "6.11.0-63.fc41.x86_64": MODULES,
        },
        ["6.10.3-200.fc41.x86_64"],
    ),
    "Amazon Linux": (
        {"6.1.79-99.164.amzn2023.x86_64": DEB, "6.1.102-108.177.amzn2023.x86_64": DEB},
        ["6.1.102-108.177.amzn2023.x86_64"],
    ),
    "SUSE: /boot links into /usr, and a KMP has its own kernel's folder": (
        {
            "6.4.0-150600.21-default": SUSE,
            "6.4.0-150600.23.7-default": SUSE,
            "6.4.0-150600.23.9-default": f"{DEPMOD} lib/modules/K/updates/nvidia.ko",
        },
        ["6.4.0-150600.23.7-default"],
    ),
    "SUSE on Arm": (
        {
            "5.14.21-150500.55.7-default": f"{MODULES} boot/Image-K",
            "5.14.21-150500.55.65-default": f"{MODULES} boot/Image-K",
            "5.14.21-150500.55.68-default": MODULES,
        },
        ["5.14.21-150500.55.65-default"],
    ),
    "Arch: an update removes the running kernel": (
        {
            "6.6.30-arch1-1": DEPMOD,
            "6.6.30-arch1-2": f"{MODULES} lib/modules/K/vmlinuz boot/vmlinuz-linux",
            "extramodules-6.6-arch": MODULES,
        },
        ["6.6.30-arch1-2"],
    ),
    "Alpine names no image after its version": (
        {"6.6.31-0-lts": DEPMOD, "6.6.32-0-lts": f"{MODULES} boot/vmlinuz-lts"},
        ["6.6.32-0-lts"],
    ),
    "an image-based system shows only what it runs": ({"6.6.21-flatcar": MODULES}, []),
    "a kernel that was built by hand ends in a plus sign": (
        {"6.9.0": DEB, "6.10.0+": f"{MODULES} boot/kernel-K"},
        ["6.10.0"],
    ),
    "a folder's name stays text": (
        {"6.1.0": DEB, "7.0$(reboot)": DEB, "7.1#9": DEB, "7.*": DEB, "7.2\n7.3": DEB},
        [],
    ),
}


class Host:
    """The Pod's mounts, as folders under one root."""

    def __init__(self, root):
        self.root = root
        for mount in POD["containers"][0]["volumeMounts"]:
            (root / mount["mountPath"].lstrip("/")).mkdir(parents=True)
        (root / "dev").mkdir()

    def install(self, kernel, files):
        for each in files.split():
            name, _, target = each.replace("K", kernel).partition("->")
            path = self.root / "host" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(target) if target else path.touch()

    @contextmanager
    def running(self, kind):
        [container] = POD[kind]
        script, *arguments = container["args"]
        moved = [f"{self.root}{each}" if each.startswith("/") else each for each in arguments]
        quick = ["0.05" if each == str(POLL_SECONDS) else each for each in moved]
        (self.root / "dev/termination-log").write_text("")
        # The kubelet makes one $ of two.
        command = [*SHELL, *container["command"][1:], script.replace("$$", "$"), *quick]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                process.kill()

    def ended(self, process):
        assert process.wait(60) == 0
        return {"terminated": {"message": (self.root / "dev/termination-log").read_text()}}

    def run(self, kind):
        with self.running(kind) as process:
            return self.ended(process)


def heard(init, main=None):
    status = {
        "initContainerStatuses": [{"state": init}],
        "containerStatuses": [{"lastState": main or {}}],
    }
    return msgspec.convert({"metadata": {}, "status": status}, Watcher).installed


@pytest.mark.parametrize(("kernels", "expected"), table(LAYOUTS))
def test_only_installed_and_newer_kernels_are_coming(tmp_path, kernels, expected):
    host = Host(tmp_path)
    for kernel, files in kernels.items():
        host.install(kernel, files)
    assert coming(heard(host.run("initContainers")), next(iter(kernels))) == expected


def test_it_is_silent_until_the_kernels_change_and_the_latest_report_counts(tmp_path):
    host = Host(tmp_path)
    host.install("6.1.0", DEB)
    first = host.run("initContainers")
    with host.running("containers") as process:
        host.install("6.3.0", HEADERS)
        consistently(lambda: process.poll() is None, 0.5)
        host.install("6.2.0", DEB)
        changed = host.ended(process)
    assert heard(first, changed) == ["6.1.0", "6.2.0"]

    with host.running("containers") as process:
        eventually(lambda: (tmp_path / "dev/termination-log").read_text())
        consistently(lambda: process.poll() is None, 0.3)
        process.terminate()
        stopped = host.ended(process)
    assert heard(first, stopped) == ["6.1.0", "6.2.0"]

    # After a reboot the init container runs again, while the other's last state is old.
    (tmp_path / "host/boot/vmlinuz-6.1.0").unlink()
    assert heard(host.run("initContainers"), stopped) == ["6.2.0"]


def test_a_watcher_that_sees_no_kernel_at_all_vouches_for_nothing(tmp_path):
    assert heard(Host(tmp_path).run("initContainers")) is None


def test_what_the_kubelet_or_a_runtime_writes_is_no_report():
    lost = {"terminated": {"message": "The container could not be located"}}
    assert heard(lost, {"terminated": {"message": "#0\n"}}) is None


def test_the_first_report_is_not_taken_for_a_later_one_that_the_kubelet_has_forgotten():
    status = {
        "initContainerStatuses": [{"state": {"terminated": {"message": "6.1.0 #1\n"}}}],
        "containerStatuses": [{"restartCount": 1, "state": {"running": {}}, "lastState": {}}],
    }
    watcher = msgspec.convert({"metadata": {}, "status": status}, Watcher)
    assert (watcher.installed, watcher.has_lost_report) == (None, True)


def test_none_of_our_own_taints_keeps_it_off_a_node():
    assert {taints.UPGRADING, taints.QUARANTINED} <= set(POD["tolerations"])


def test_it_has_no_credentials_no_privilege_and_writes_nothing_on_the_node():
    assert POD["automountServiceAccountToken"] is False
    on_node = {each["name"] for each in POD["volumes"] if "hostPath" in each}
    for container in POD["initContainers"] + POD["containers"]:
        rights = container["securityContext"]
        assert (rights["runAsNonRoot"], rights["capabilities"]) == (True, {"drop": ["ALL"]})
        assert all(m["readOnly"] for m in container["volumeMounts"] if m["name"] in on_node)


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("6.8.0-40-generic", "6.8.0-1010-aws"),
        ("6.12.43+deb13-amd64", "6.12.43+deb13+1-amd64"),
        ("6.1.0-0.deb11.9-amd64", "6.1.0-0.deb11.17-amd64"),
        ("6.1.0-26-amd64", "6.12.9+bpo-amd64"),
        ("6.9.0-rc3", "6.9.0-rc10"),
        ("6.9.0-rc7", "6.9.0"),
        ("6.9.12", "6.10.0-rc1"),
        ("6.6.30-arch1-1", "6.6.30-arch2-1"),
        ("5.15.0-205.149.5.1.el9uek.x86_64", "5.15.0-206.153.7.el9uek.x86_64"),
        ("6.6.47.1-1.azl3", "6.6.47.1-2.azl3"),
    ],
)
def test_the_order_of_releases(older, newer):
    assert (is_newer(newer, older), is_newer(older, newer)) == (True, False)


def test_the_running_flavour_goes_first_and_another_of_its_version_is_coming_but_not_newer():
    installed = [f"6.6.{n}+rpt-rpi-{board}" for n in (20, 31, 51) for board in ("2712", "v8")]
    expected = ["6.6.51+rpt-rpi-v8", "6.6.51+rpt-rpi-2712", "6.6.31+rpt-rpi-2712"]
    assert coming(installed, "6.6.31+rpt-rpi-v8") == expected
    assert not is_newer(expected[-1], "6.6.31+rpt-rpi-v8")


def test_a_node_that_is_pinned_to_an_old_kernel_costs_few_builds():
    found = coming((f"6.1.{n}" for n in range(30)), "6.1.0")
    assert (len(found), found[0]) == (MAX_COMING, "6.1.29")
