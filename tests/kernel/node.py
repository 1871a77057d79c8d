"""Runs the manager's worker Pods in the VM, with the real worker image and no kubelet.

    with booted_node() as node:
        node.add_image("gpu:1", root)  # A folder that holds opt/lib/modules/<kernel_release()>.
        assert node.load("gpu:1", moduleName="gpu").code == 0

Each container gets its image, mounts, arguments and environment from the Pod's manifest, a
read-only /sys and a masked /proc/keys. Capabilities and memory are not limited; `make e2e` covers
those.
"""

import itertools
import os
import shlex
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from informers.resource import Key, Meta
from kmm.api.core import Node as NodeObject
from kmm.api.module import Module, ModuleSpec
from kmm.api.nmc import Entry
from kmm.api.rollout import UpgradePolicy
from kmm.api.worker_report import WorkerReport
from kmm.manifests.kernel_check_pod import kernel_check_pod
from kmm.manifests.kernel_log_pod import kernel_log_pod
from kmm.manifests.pull_pod import pull_pod
from kmm.manifests.settings import Settings
from kmm.manifests.worker_pod import worker_pod
from kmm.rules.module.resolved import ResolvedModule
from tests.e2e import images
from tests.e2e.vm import run
from tests.kernel.vm import boot, kernel_release

FIRMWARE = "/var/lib/firmware"


@dataclass(frozen=True)
class Ending:
    code: int
    message: str
    log: str

    @property
    def report(self):
        assert self.code == 0, self.log
        return WorkerReport.decode(self.message)


def entry(image, name="gpu", fields=None, config=None, **modprobe):
    """`fields` are more of the entry's, and `config` of its config's."""
    config = {
        "kernelVersion": kernel_release(),
        "containerImage": image,
        "insecurePull": False,
        "modprobe": {"moduleName": name, **modprobe},
        **(config or {}),
    }
    names = {"name": name, "namespace": "drivers", "serviceAccountName": ""}
    return msgspec.convert({**names, "config": config, **(fields or {})}, Entry)


class Node:
    def __init__(self, vm, worker_image):
        self.vm = vm
        self.sh = vm.sh
        self.boot_id = vm.sh("cat /proc/sys/kernel/random/boot_id")
        self.firmware_host_path = FIRMWARE
        self._images = {}
        self._last_commands = {}
        self._numbers = itertools.count()
        container = run("buildah", "from", "--pull-never", worker_image)
        try:
            self.add_image("worker", run("buildah", "mount", container))
            self._worker = msgspec.json.decode(run("buildah", "inspect", container))["OCIv1"]
        finally:
            run("buildah", "rm", container)
        # All that the contract promises of a Module's image.
        self.sh("""
            mkdir -p /images/tools/bin; cd /images/tools/bin; cp /bin/busybox .
            for tool in sh mkdir cp; do ln -s busybox $tool; done""")

    def add_image(self, name, root):
        self._images[name] = f"/images/{next(self._numbers)}"
        self.vm.copy_in(root, self._images[name])

    def image_root(self, name):
        return self._images[name]

    def loaded(self):
        """Return the version of each loaded module; empty for one that has none."""
        script = """cut -d' ' -f1 /proc/modules | while read -r name; do
            file=/sys/module/$name/version version=
            [ ! -e $file ] || read -r version < $file
            echo $name=$version
        done"""
        return dict(line.split("=") for line in self.sh(script).splitlines())

    def load(self, image, name="gpu", **options):
        return self.finish(self.start("Load", entry(image, name, **options)))

    def unload(self, image, name="gpu", unload_from="Record", fields=None, **options):
        unloader = entry(image, name, {"unloadFrom": unload_from, **(fields or {})}, **options)
        return self.finish(self.start("Unload", unloader))

    def check(self, image, name="gpu", leaving=(), reload="Unload", **options):
        """Run a pull Pod with its check, and return the findings as text."""
        new = entry(image, name, **options)
        spec = ModuleSpec(selector={}, upgrade_policy=UpgradePolicy(reload=reload))
        module = ResolvedModule(new.key, Module(Meta(name, new.namespace), spec))
        others = [Key(new.namespace, each) for each in leaving]
        report = self.report_of(pull_pod(module, [], self._object, self._settings, new, others))
        assert not report.warning
        return [f"{each.fault}: {each.message}" for each in report.findings]

    def check_kernel(self, image, name="gpu", kernel="", **options):
        new = entry(image, name, config={"kernelVersion": kernel or kernel_release()}, **options)
        return self.report_of(kernel_check_pod(new, "check", None, self._settings, node="vm"))

    def read_log(self, name="gpu"):
        reader = kernel_log_pod(entry("gone", name), self._object, "log", None, self._settings)
        return self.report_of(reader)

    def report_of(self, pod):
        return self.finish(self._start(pod)).report

    def start(self, action, entry):
        """Start a worker Pod in the background, and return its folder in the VM."""
        return self._start(worker_pod(action, entry, self._object, None, self._settings))

    @property
    def _object(self):
        info = {"kernelVersion": kernel_release(), "bootID": self.boot_id}
        node = {"metadata": {"name": "vm"}, "status": {"nodeInfo": info}}
        return msgspec.convert(node, NodeObject)

    @property
    def _settings(self):
        return Settings("worker", "", "", 0, "spc_t", self.firmware_host_path, 0)

    def _start(self, pod):
        folder, spec = f"/pods/{next(self._numbers)}", pod["spec"]
        lines = [f"mkdir {folder}", f"cd {folder}", ": > message"]
        for volume in spec.get("volumes", ()):
            lines += _make_volume(volume, pod["metadata"]["annotations"])
        commands = [
            shlex.join(["unshare", "-m", "sh", "-ec", self._container_script(container)])
            for container in (*spec.get("initContainers", ()), *spec["containers"])
        ]
        self._last_commands[folder] = commands[-1]
        self.sh("\n".join([*lines, _in_background(commands)]))
        return folder

    def restart(self, pod):
        """Run the worker of a finished Pod again, as the kubelet does after a failure."""
        fresh = f"cd {pod}; rm -rf code worker worker.upper worker.work; : > message"
        self.sh(f"{fresh}\n{_in_background([self._last_commands[pod]])}")
        return self.finish(pod)

    def finish(self, pod):
        code = self.sh(f"until [ -s {pod}/code ]; do sleep 0.2; done; cat {pod}/code")
        ending = Ending(int(code), self.sh(f"cat {pod}/message"), self.sh(f"cat {pod}/log"))
        print(ending)
        return ending

    def _container_script(self, container):
        name, image = container["name"], self._images[container["image"]]
        layers = f"lowerdir={image}:/images/tools,upperdir={name}.upper,workdir={name}.work"
        lines = [
            f"mkdir {name} {name}.upper {name}.work",
            f"mount -t overlay -o {layers} overlay {name}",
            f"mkdir -p {name}/proc {name}/sys {name}/dev",
            f"mount -t proc proc {name}/proc",
            f"mount --bind /dev/null {name}/proc/keys",
            f"mount --bind /sys {name}/sys; mount -o remount,bind,ro {name}/sys",
            f"mount -t tmpfs tmpfs {name}/dev; cp -a /dev/null /dev/urandom {name}/dev",
            f"touch {name}/dev/termination-log",
            f"mount --bind message {name}/dev/termination-log",
        ]
        for mount in container.get("volumeMounts", ()):
            source, target = f"$(realpath {mount['name']}.volume)", name + mount["mountPath"]
            lines += [
                f"mkdir -p $(dirname {target})",
                f"if [ -d {source} ]; then mkdir -p {target}; else touch {target}; fi",
                f"mount --rbind {source} {target}",
            ]
            if mount.get("readOnly"):
                lines.append(f"mount -o remount,bind,ro $(realpath {target})")
        if container.get("securityContext", {}).get("readOnlyRootFilesystem"):
            lines.append(f"mount -o remount,bind,ro $(realpath {name})")
        defaults = self._worker["config"]
        env = defaults["Env"] + [
            f"{each['name']}={each['value']}" for each in container.get("env", ())
        ]
        words = [*container.get("command", defaults["Entrypoint"]), *container["args"]]
        command = ["/bin/chroot", name, *(word.replace("$$", "$") for word in words)]
        return "\n".join(
            [*lines, f"echo $$ > {name}.pid", f"exec env -i {shlex.join(env + command)}"]
        )


def _in_background(commands):
    return f"(set +e; {' && '.join(commands)}; echo $? > code) > log 2>&1 &"


def _make_volume(volume, annotations):
    folder = f"{volume['name']}.volume"
    if host := volume.get("hostPath"):
        ensure = {"DirectoryOrCreate": "mkdir -p", "Directory": "test -d", "File": "test -f"}
        return [f"{ensure[host['type']]} {host['path']}", f"ln -s {host['path']} {folder}"]
    lines = [f"mkdir {folder}"]
    for item in volume.get("downwardAPI", {}).get("items", ()):
        text = annotations[item["fieldRef"]["fieldPath"].split("'")[1]]
        lines.append(f"printf %s {shlex.quote(text)} > {folder}/{item['path']}")
    return lines


@contextmanager
def booted_node(secure_boot=False):
    """$KMM_TEST_WORKER names a local image to test in place of one built from this tree."""
    worker = os.environ.get("KMM_TEST_WORKER") or images.build_own("worker")
    with boot(secure_boot) as vm:
        yield Node(vm, worker)
