"""Leaves on a cluster what the Go operator would have left for one Module."""

import datetime

import yaml

from kmm.sandbox.nodes.fleet import KERNEL
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import B, K, steps

PRESSURE = [
    {"key": f"node.kubernetes.io/{each}-pressure", "operator": "Exists", "effect": "NoSchedule"}
    for each in ("disk", "memory", "pid")
]


def owner(obj, **flags):
    meta = obj["metadata"]
    kind = {"apiVersion": obj["apiVersion"], "kind": obj["kind"]}
    return [{**kind, "name": meta["name"], "uid": meta["uid"], **flags}]


def controller(obj):
    return owner(obj, controller=True, blockOwnerDeletion=True)


class Predecessor:
    """An old release has no role or target label, another version label, and records no boot."""

    def __init__(self, cluster, name, role, *, version="", loader=True, old=False):
        self.cluster, self.name, self.role = cluster, name, role
        self.version, self.loader, self.old = version, loader, old
        self.key, self.m = cluster.key(name), f"{cluster.namespace}.{name}"
        self.schedule = f"{B}version-{'device-plugin' if old else 'schedule-pod'}.{self.m}"
        self.image = f"registry.example.com/{name}-kmod:{version or 'v1'}-{KERNEL}"
        self.modprobe = {"dirName": "/opt", "moduleName": name, "firmwarePath": "/firmware"}

        spec = {"dra": build.dra()} if role == "dra" else {"devicePlugin": build.device_plugin()}
        if loader:
            image = self.image.replace(KERNEL, "${KERNEL_FULL_VERSION}")
            versioned = {"version": version} if version else {}
            spec["moduleLoader"] = build.loader(image, modprobe=self.modprobe, **versioned)
        module = build.module(name, **spec)
        module["metadata"]["finalizers"] = [K + "module-finalizer"]
        self.module = cluster.create(module)
        empty = {"dra": {}, "devicePlugin": {}, "moduleLoader": {}}
        cluster.patch("Module", name, {"status": empty}, status=True)
        self.daemon_set = cluster.create(self._daemon_set())
        if role == "dra":
            marks = {K + "module.name": name, K + "module.namespace": cluster.namespace}
            (declared,) = spec["dra"]["deviceClasses"]
            metadata = {"name": declared.pop("name"), "labels": marks}
            cluster.create({"kind": "DeviceClass", "metadata": metadata, "spec": declared})

    def settle(self, node):
        """The module is loaded, and its plugin is ready."""
        if self.loader:
            self.want(node)
            self.record(node)
            versioned = {f"{K}{self.m}.version.ready": self.version} if self.version else {}
            self.cluster.label(node, {f"{K}{self.m}.ready": "", **versioned})
        eventually(lambda: "plugin-start" in steps(node, self.key))
        self.cluster.label(node, {f"{K}{self.m}.{self.role}-ready": ""})

    def want(self, node):
        marks = self._target()
        if self.version:
            cleared = (f"{K}version-module.{self.m}", f"{B}version-worker-pod.{self.m}")
            marks |= dict.fromkeys((*cleared, self.schedule), self.version)
        self.cluster.label(node, marks)
        self._add(node, "spec", self._entry(), "module-configured")

    def record(self, node):
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        proof = {"lastTransitionTime": now} if self.old else {"bootId": node.boot_id}
        node.loaded[self.key] = self.image
        node.pulled.add(self.image)
        self._add(node, "status", self._entry() | proof, "module-in-use")

    def start_worker(self, node, action):
        marks = {K + "module.name": self.name, K + "worker-action": action}
        notes = {
            K + "worker-config": yaml.safe_dump(self._entry()["config"]),
            K + "worker-hash": "1234567890123456789",
            K + "worker-module-version": self.version,
            K + "worker-tolerations": yaml.safe_dump(PRESSURE),
        }
        metadata = {
            "name": f"kmm-worker-{node}-{self.name}",
            "labels": marks,
            "annotations": notes,
            "ownerReferences": controller(self.cluster.get("nmc", node)),
            "finalizers": [K + "nodemodulesconfig-reconciler"],
        }
        spec = {
            "nodeName": node.name,
            "restartPolicy": "OnFailure",
            "initContainers": [{"name": "image-extractor", "image": self.image}],
            "containers": [{"name": "worker", "image": "registry.example.com/go-worker:1"}],
        }
        return self.cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec})

    def _entry(self):
        config = {
            "containerImage": self.image,
            "imagePullPolicy": "",
            "insecurePull": False,
            "kernelVersion": KERNEL,
            "modprobe": self.modprobe,
        }
        return {
            "name": self.name,
            "namespace": self.cluster.namespace,
            "serviceAccountName": "default",
            "tolerations": PRESSURE,
            "config": config,
            **({"version": self.version} if self.version else {}),
        }

    def _add(self, node, part, entry, mark):
        cluster = self.cluster
        metadata = {"name": node.name, "ownerReferences": owner(cluster.get("Node", node))}
        nmc = cluster.get("nmc", node) or cluster.create(
            {"kind": "NodeModulesConfig", "metadata": metadata, "spec": {}}
        )
        marks = {f"{B}{self.m}.{each}": "" for each in (mark, "module-in-use")}
        cluster.patch("nmc", node, {"metadata": {"labels": marks}})
        modules = [*nmc.get(part, {}).get("modules", ()), entry]
        cluster.patch("nmc", node, {part: {"modules": modules}}, status=part == "status")

    def _target(self):
        targeted = self.role == "device-plugin" and not self.old
        return {f"{K}{self.m}.device-plugin-target": ""} if targeted else {}

    def _daemon_set(self):
        versioned = {self.schedule: self.version} if self.version else {}
        role = {} if self.old else {K + "role": self.role}
        marks = {K + "module.name": self.name, **role, **versioned}
        gates = {f"{K}{self.m}.ready": "", **self._target(), **versioned}
        pod = {
            "containers": [{"name": self.role, "image": build.PLUGIN_IMAGE}],
            "nodeSelector": gates if self.loader else build.SELECTOR,
            "priorityClassName": "system-node-critical",
        }
        template = {"metadata": {"labels": marks, "finalizers": [K + "node-labeler"]}, "spec": pod}
        return {
            "kind": "DaemonSet",
            "metadata": {
                "generateName": f"{self.name}-{self.role}-",
                "labels": marks,
                "ownerReferences": controller(self.module),
            },
            "spec": {"selector": {"matchLabels": marks}, "template": template},
        }
