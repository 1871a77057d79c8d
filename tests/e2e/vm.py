"""A Debian guest in QEMU that runs a real kubelet and containerd."""

import base64
import hashlib
import json
import os
import random
import shutil
import socket
import subprocess
import time
from pathlib import Path

from kmm.sandbox import SandboxError
from kmm.sandbox.binaries import program
from kmm.sandbox.processes import wait_for

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kmm/e2e"
NODE = "guest"
# The guest's network is the Service range, so Pods reach the API server without kube-proxy.
API_SERVER = "10.96.0.1:443"
REGISTRY = "10.96.0.5:80"
# With fixed addresses the emulator translates a program once, not at each start.
FASTER = "norandmaps mitigations=off init_on_alloc=0 audit=0"
# Under QEMU 7.2, kernels have crashed with garbage in their flags just after a CMPXCHG16B.
EMULATED_CPU = "Westmere,-cx16"


def run(*command, timeout=900):
    """Run a program on the host and return its output."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    if result.returncode:
        raise SandboxError(f"{command} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
    return result.stdout.strip()


def debian(flavour):
    run(HERE / "debian.sh", flavour, CACHE)
    return CACHE / flavour


def guest_kernels():
    """Return the kernel that the guest is born with, and the newer one that waits in /update."""
    debian("base")
    (first,) = (debian("node") / "usr/lib/modules").iterdir()
    (second,) = (debian("node") / "update/modules").iterdir()
    return first.name, second.name


def _disk(seeds):
    """The guest's disk, made again when the kernel, the kubelet or a file in guest/ changes."""
    kubelet = program("kubelet")
    files = sorted(path for path in (HERE / "guest").rglob("*") if path.is_file())
    inputs = [guest_kernels(), kubelet, *((path, path.read_text()) for path in files)]
    disk = CACHE / f"disk-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}.raw"
    if not disk.exists():
        for stale in CACHE.glob("disk-*"):
            stale.unlink()
        root = debian("node")
        shutil.copytree(HERE / "guest", root, dirs_exist_ok=True)
        shutil.copy(kubelet, root / "usr/local/bin")
        run("chroot", root, "systemctl", "enable", "systemd-networkd")
        _seed(root, seeds)
        run("mkfs.ext4", "-q", "-d", root, disk.with_suffix(".partial"), "8G")
        disk.with_suffix(".partial").rename(disk)
    return disk


def _seed(root, images):
    """Unpack these images at the host's speed, so that the guest's pulls skip their layers."""
    shutil.rmtree(root / "var/lib/containerd", ignore_errors=True)
    for number, image in enumerate(images):
        run(
            "buildah",
            "push",
            image,
            f"oci-archive:{root}/seed-{number}.tar:localhost/seed:{number}",
        )
    script = """
        mount -t proc proc /proc
        mount -t tmpfs tmpfs /run
        printf 'version = 2\\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]' > /run/config
        containerd --config /run/config &
        until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
        for archive in /seed-*.tar; do
            ctr --namespace k8s.io images import "$archive"
            rm "$archive"
        done
        kill $!
        wait
    """
    run("unshare", "--mount", "--net", "--pid", "--kill-child", "chroot", root, "sh", "-ec", script)


class Guest:
    """Lives as long as the control plane's workspace, and reaches only it and the registry."""

    def __init__(self, plane, registry_port, seeds):
        self._workspace = plane.workspace
        self._socket = plane.workspace.path / "agent.sock"
        self.kernel, self.next_kernel = guest_kernels()
        changes = plane.workspace.path / "disk.qcow2"
        run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", _disk(seeds), changes)
        forwards = ",".join(
            f"guestfwd=tcp:{address}-cmd:socat STDIO TCP:127.0.0.1:{port}"
            for address, port in ((API_SERVER, plane.port), (REGISTRY, registry_port))
        )
        kvm = os.environ.get("E2E_KVM") == "1"
        self._options = [
            ("-accel", "kvm" if kvm else "tcg"),
            ("-cpu", "host" if kvm else EMULATED_CPU),
            ("-smp", "1"),
            ("-m", "3G"),
            ("-display", "none"),
            ("-serial", "stdio"),
            ("-append", f"root=/dev/vda rw console=ttyS0 net.ifnames=0 quiet {FASTER}"),
            ("-drive", f"file={changes},format=qcow2,if=virtio,cache=unsafe"),
            ("-netdev", f"user,id=net,restrict=on,ipv6=off,net=10.96.0.0/24,{forwards}"),
            ("-device", "virtio-net-pci,netdev=net,romfile="),
            ("-device", "virtio-rng-pci"),
            ("-device", "virtio-serial-pci"),
            ("-chardev", f"socket,id=agent,path={self._socket},server=on,wait=off"),
            ("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"),
        ]
        self.boot_id = None
        self._power_on(CACHE / "node/boot", self.kernel)
        kubeconfig = plane.user_kubeconfig(
            f"system:node:{NODE}", ["system:nodes"], server=f"https://{API_SERVER}"
        )
        self.sh(
            "cat > /etc/kubernetes/kubeconfig; systemctl enable --now kubelet",
            stdin=kubeconfig.read_bytes(),
        )

    def sh(self, script, stdin=b""):
        """Run a shell script in the guest and return its output."""
        started = self._ask(
            "guest-exec",
            {
                "path": "/bin/sh",
                "arg": ["-ec", script],
                "capture-output": True,
                **({"input-data": base64.b64encode(stdin).decode()} if stdin else {}),
            },
        )

        def ended():
            status = self._ask("guest-exec-status", started)
            return status["exited"] and status

        status = wait_for(f"`{script}` in the guest", ended, timeout=180)
        output, errors = (
            base64.b64decode(status.get(stream, "")).decode(errors="replace").strip()
            for stream in ("out-data", "err-data")
        )
        if status.get("exitcode") != 0:
            raise SandboxError(f"`{script}` failed in the guest: {errors}")
        return output

    def install_next_kernel(self):
        self.sh("mv /update/modules/* /lib/modules; mv /update/boot/* /boot")

    def boot_next_kernel(self):
        """The guest has no boot loader, so QEMU is started again with that kernel."""
        self.sh("systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl poweroff")
        self._qemu.wait(timeout=400)
        self._power_on(CACHE / "node/update/boot", self.next_kernel)

    def _power_on(self, boot, kernel):
        files = ["-kernel", boot / f"vmlinuz-{kernel}", "-initrd", boot / f"initrd.img-{kernel}"]
        arguments = [word for option in self._options for word in option]
        command = ["qemu-system-x86_64", "-nodefaults", *arguments, *files]
        self._qemu = self._workspace.spawn("qemu", command)
        self.wait_for_new_boot()

    def wait_for_new_boot(self, timeout=400):
        def new_boot():
            if self._qemu.poll() is not None:
                raise SandboxError("QEMU exited")
            try:
                self._ask("guest-ping", {}, timeout=3)
                boot_id = self.sh("cat /proc/sys/kernel/random/boot_id")
            except (OSError, SandboxError):
                return None
            # Asked rarely, since each question takes time from the guest.
            return boot_id if boot_id != self.boot_id else time.sleep(3)

        self.boot_id = wait_for("the guest to boot", new_boot, timeout)

    def _ask(self, command, arguments, timeout=60):
        request = {"execute": command, "arguments": arguments, "id": random.getrandbits(31)}
        with socket.socket(socket.AF_UNIX) as agent:
            agent.settimeout(timeout)
            agent.connect(str(self._socket))
            agent.sendall(json.dumps(request).encode() + b"\n")
            # Answers to requests that timed out may come first.
            for answer in map(json.loads, agent.makefile()):
                if answer.get("id") == request["id"]:
                    if "error" in answer:
                        raise SandboxError(f"the guest's agent: {answer['error']['desc']}")
                    return answer["return"]
        raise ConnectionError("QEMU closed the agent's socket")
