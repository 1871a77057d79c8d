"""A small VM: Debian's kernel and BusyBox, with no network and no disk."""

import itertools
import lzma
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from kmm.sandbox import SandboxError
from kmm.sandbox.processes import Workspace
from tests.e2e.vm import EMULATED_CPU, FASTER, debian, run

HERE = Path(__file__).parent
_NEEDED_TO_BOOT = ("9pnet_virtio", "9p", "overlay")


@cache
def toolchain():
    """Return a Debian root with the VM's kernel, its headers and a compiler."""
    debian("base")
    return debian("kernel")


def kernel_release():
    (modules,) = (toolchain() / "usr/lib/modules").iterdir()
    return modules.name


def secure_boot_key(folder):
    """Copy the test key of Debian's OVMF and its certificate. Its password is published with it."""
    key, certificate, published = folder / "key.pem", folder / "cert.pem", "/usr/share/ovmf/PkKek-1"
    run("openssl", "rsa", "-in", f"{published}-snakeoil.key", "-passin=pass:snakeoil", "-out", key)
    shutil.copy(f"{published}-snakeoil.pem", certificate)
    return key, certificate


class VM:
    def __init__(self, workspace, secure_boot):
        self._workspace = workspace
        self._secure_boot = secure_boot
        self.share = workspace.path / "share"
        """A folder that the VM has at /share."""
        self.share.mkdir()
        self._numbers = itertools.count()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(workspace.path / "shell.sock"))
            listener.listen()
            listener.settimeout(60)
            workspace.spawn("qemu", self._command())
            connection, _ = listener.accept()
        connection.settimeout(300)
        self._shell = connection.makefile("rw")
        connection.close()
        self._answer()

    def try_sh(self, script):
        """Run a script with `sh -e`, and return its exit code and output."""
        number = next(self._numbers)
        (self.share / f"{number}.sh").write_text(script)
        print(number, file=self._shell, flush=True)
        code = int(self._answer())
        return code, (self.share / f"{number}.out").read_text(errors="replace").strip()

    def sh(self, script):
        code, output = self.try_sh(script)
        if code:
            raise SandboxError(f"`{script}` failed in the VM: {output}")
        return output

    def copy_in(self, folder, target):
        archive = f"{next(self._numbers)}.tar"
        run("tar", "-C", folder, "-cf", self.share / archive, ".")
        self.sh(f"mkdir -p {target}; tar -C {target} -xf /share/{archive}; rm /share/{archive}")

    def _answer(self):
        with suppress(TimeoutError):
            if line := self._shell.readline():
                return line
        raise SandboxError(f"the VM does not answer:\n{self._workspace.log_tail('qemu', 30)}")

    def _command(self):
        folders = {"share": self.share, "modules": f"{toolchain()}/usr/lib/modules,readonly=on"}
        kernel = toolchain() / f"boot/vmlinuz-{kernel_release()}"
        options = [
            ("-accel", "tcg"),
            ("-cpu", EMULATED_CPU),
            ("-m", "2G"),
            ("-display", "none"),
            ("-serial", "stdio"),
            *(self._uefi(kernel) if self._secure_boot else [("-kernel", kernel)]),
            ("-initrd", self._initramfs()),
            ("-append", f"console=ttyS0 quiet panic=-1 {FASTER}"),
            ("-device", "virtio-serial-pci"),
            ("-chardev", "socket,id=shell,path=shell.sock"),
            ("-device", "virtserialport,chardev=shell"),
            *(
                ("-virtfs", f"local,mount_tag={tag},security_model=none,path={path}")
                for tag, path in folders.items()
            ),
        ]
        return ["qemu-system-x86_64", "-nodefaults", "-no-reboot", *itertools.chain(*options)]

    def _uefi(self, kernel):
        """OVMF with Secure Boot on. It trusts one key, with which the kernel is signed here."""
        folder = self._workspace.path
        key, certificate = secure_boot_key(folder)
        run("sbsign", "--key", key, "--cert", certificate, "--output", folder / "vmlinuz", kernel)
        variables = shutil.copy("/usr/share/OVMF/OVMF_VARS_4M.snakeoil.fd", folder)
        code = "/usr/share/OVMF/OVMF_CODE_4M.snakeoil.fd"
        return [
            ("-machine", "q35,smm=on"),
            ("-global", "driver=cfi.pflash01,property=secure,value=on"),
            ("-drive", f"if=pflash,format=raw,readonly=on,file={code}"),
            ("-drive", f"if=pflash,format=raw,file={variables}"),
            ("-kernel", folder / "vmlinuz"),
        ]

    def _initramfs(self):
        root = self._workspace.path / "initramfs"
        for folder in ("bin", "boot"):
            (root / folder).mkdir(parents=True)
        shutil.copy(HERE / "init", root)
        shutil.copy(toolchain() / "usr/bin/busybox", root / "bin")
        show = ("modprobe", "-aDS", kernel_release(), *_NEEDED_TO_BOOT)
        files = dict.fromkeys(
            line.split()[1] for line in run("chroot", toolchain(), *show).split("\n")
        )
        for number, file in enumerate(files):
            packed = (toolchain() / file.lstrip("/")).read_bytes()
            (root / f"boot/{number:02}.ko").write_bytes(lzma.decompress(packed))
        subprocess.run(
            "find . | cpio --quiet -oH newc > ../initrd", shell=True, cwd=root, check=True
        )
        return root.with_name("initrd")


@contextmanager
def boot(secure_boot=False):
    workspace = Workspace()
    try:
        yield VM(workspace, secure_boot)
    finally:
        workspace.close()
