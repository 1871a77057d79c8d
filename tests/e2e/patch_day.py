"""A second kernel is installed, and a Module from `kmm init` gets ready for it before the boot."""

import json
import shutil

import yaml

from tests.e2e.observer import Observer, eventually
from tests.e2e.vm import HERE, NODE

HOLD = "kmm.node.kubernetes.io/hold-reboot"
UPDATES = {"prepare": True, "holdReboots": "72h"}
GONE = "left_the_kernel"


class PatchDay(Observer):
    """Each step builds on the one before."""

    module = "tiny"

    def __init__(self, plane, guest, registry):
        super().__init__(plane, guest)
        self.registry = registry

    def steps(self):
        return [
            self.the_watchers_find_no_coming_kernel,
            self.a_source_that_does_not_compile_for_a_new_kernel_holds_the_reboot,
            self.a_good_source_is_built_from_the_nodes_headers,
            self.the_new_kernel_boots_and_gets_its_driver_with_the_registry_stopped,
        ]

    def the_watchers_find_no_coming_kernel(self):
        self.apply(calling=GONE)
        self.edit("hello", kernelUpdates=UPDATES)
        eventually("Ready", lambda: self.condition("Ready"))
        for module in ("hello", "tiny"):
            self.wait_for_kernels(module, "NoComingKernel")
        assert "tiny" in self.loaded()
        assert not self.holders()

    def a_source_that_does_not_compile_for_a_new_kernel_holds_the_reboot(self):
        self.guest.install_next_kernel()
        failure = eventually(
            "the build to fail", lambda: self.condition("KernelsPrepared", "ImageFailed"), 1200
        )
        assert "implicit declaration of function" in failure["message"], failure
        assert GONE in failure["message"], failure
        assert self.guest.next_kernel in failure["message"], failure
        assert self.condition("Ready")
        report = json.loads(self.kmm("kernels", "-o", "json", code=3))
        assert NODE in [each["node"] for each in report["holds"]], report
        assert self.holders()
        drain = ("drain", NODE, "--ignore-daemonsets", "--dry-run=server")
        self.plane.kubectl(*drain, f"--pod-selector={HOLD}")

    def a_good_source_is_built_from_the_nodes_headers(self):
        self.apply(calling="pr_info")
        for module in ("hello", "tiny"):
            self.wait_for_kernels(module, "Prepared")
        eventually("the hold to end", lambda: not self.holders())
        eventually("Ready", lambda: self.condition("Ready"))
        self.kmm("kernels")
        assert self.guest.sh("dmesg | grep -c 'tiny: loaded'") == "1", "the edit reloads nothing"

    def the_new_kernel_boots_and_gets_its_driver_with_the_registry_stopped(self):
        self.registry.stop()
        self.guest.boot_next_kernel()
        assert self.guest.sh("uname -r") == self.guest.next_kernel
        assert not self.loaded().keys() & {"hello", "tiny"}
        eventually("both drivers", lambda: self.loaded().keys() >= {"hello", "tiny"}, 900)
        for module in ("hello", "tiny"):
            self.wait_for_kernels(module, "NoComingKernel")
        eventually("Ready", lambda: self.condition("Ready"))
        assert not self.holders()
        self.registry.start()

        self.edit("hello", kernelUpdates=None)
        self.edit("tiny", deletionProtection=False)
        self.plane.kubectl("delete", "module", "tiny", "-n", "hello", "--wait=false")
        eventually("the Module to go", lambda: len(self.get("modules", "-A")) == 1)
        assert "tiny" not in self.loaded()

    def apply(self, calling):
        """Apply what `kmm init` makes of a source that calls this function of the kernel."""
        source = self.plane.workspace.path / f"source-{calling}"
        shutil.copytree(HERE / "dkms/source", source, dirs_exist_ok=True)
        code = source / "tiny.c"
        code.write_text(code.read_text().replace("pr_info", calling))
        flags = ("--image=registry.example.com/tiny", "--selector=example.com/hello=true")
        printed = self.kmm("init", f"--dkms={source}", *flags, "--node-headers=only")
        objects = list(yaml.safe_load_all(printed))
        (spec,) = [each["spec"] for each in objects if each["kind"] == "Module"]
        spec["kernelUpdates"]["holdReboots"] = UPDATES["holdReboots"]
        # Emulated, a build takes minutes, so the running kernel has an image already.
        prebuilt = {
            "literal": self.guest.kernel,
            "containerImage": "registry.example.com/tiny:prebuilt",
        }
        spec["moduleLoader"]["container"]["kernelMappings"].insert(0, prebuilt)
        self.plane.kubectl("apply", "-n", "hello", "-f", "-", stdin=yaml.safe_dump_all(objects))

    def wait_for_kernels(self, module, reason):
        def has_reason():
            return self.condition("KernelsPrepared", reason, module=module)

        eventually(f"{reason} of {module}", has_reason, 1200)

    def holders(self):
        """Ask as kured does."""
        unfinished = "status.phase!=Succeeded,status.phase!=Failed,status.phase!=Unknown"
        return self.pods("-A", "-l", HOLD, f"--field-selector=spec.nodeName={NODE},{unfinished}")
