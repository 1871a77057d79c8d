"""A cluster on paper: each node's hardware and kernel, and what can go wrong with them."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum

from kmm import labels
from tests.model.objects import (
    DRIVER,
    NAMESPACE,
    OTHER_RESOURCE,
    READY,
    RESOURCE,
    group_of,
    image_of,
    is_up,
    labels_of,
    release_of,
    taints_of,
)
from tests.model.storage import Storage

KERNELS = ("6.1.0", "6.8.0")
DEVICES = 4
REPAIRS = ("RestartPlugin", "Reload", "Reboot")
UNREACHABLE = "node.kubernetes.io/unreachable"


class Defect(Enum):
    """What a bad kernel module does. Only a wrong kernel shows before the module is loaded."""

    FAILS_TO_LOAD = "fails to load"
    NO_DEVICES = "offers no devices"
    FEWER_DEVICES = "offers fewer devices"
    HANGS = "hangs its node"
    OOPSES = "serves, but has oopsed"
    WRONG_KERNEL = "is built for another kernel"


@dataclass
class Machine:
    """What only the node itself knows. A boot clears all but the images."""

    loaded: dict = field(default_factory=dict)
    """By kernel module: the entry that it was loaded from."""
    forgotten: dict = field(default_factory=dict)
    """The same, for what is loaded although its NodeModulesConfig was lost, until it is found."""
    defect: Defect | None = None
    """That of the loaded driver."""
    hung_at: datetime | None = None
    running: dict = field(default_factory=dict)
    """The plugin Pods whose containers run, by name."""
    ready: set = field(default_factory=set)
    """The names of those that work."""
    plugin_stopped_at: datetime | None = None
    has_oopsed: bool = False
    stuck: set = field(default_factory=set)
    """By UID: the Pods that hang in the kernel, where no signal ends them."""
    user: str | None = None
    """The role of the plugin from which the node's job has got a device in this boot."""
    checked: tuple | None = None
    """The revision with which the health check has passed."""
    pulled: set = field(default_factory=set)

    def image(self, name):
        return self.loaded[name]["config"]["containerImage"] if name in self.loaded else None

    @property
    def driver(self):
        """The release that is in the kernel, whether or not the cluster has a record of it."""
        entry = self.loaded.get("gpu") or self.forgotten.get("gpu")
        return entry and release_of(entry["config"]["containerImage"])


def needs_driver(plugin):
    return READY in plugin["spec"]["nodeSelector"]


class World:
    def __init__(self):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.storage = Storage(lambda: self.now)
        self.storage.create("namespaces", {"metadata": {"name": NAMESPACE}})
        self.machines = {}
        self.ids = map(str, itertools.count(1))
        self.missing_images = set()
        self.digests = defaultdict(lambda: "sha256:1")
        self.broken_images = set()
        """What fails on every node: a release, a plugin, "check of" or "fs on" a release.

        With " on " and a node's name after it, it fails only there.
        """
        self.defects = {}
        """By release: its defect, and the kernel, architecture or instance type that shows it."""
        self.busy_nodes = set()
        """Something that no drain finds has the device open, so an unload fails."""
        self.hanging_loads = set()
        """The nodes on which a kernel module's init does not return."""
        self.unfit_nodes = set()
        """The check finds an obstacle on them."""
        self.dead_nodes = set()
        """Their devices are dead under any driver."""
        self.cures = {}
        """By dead node: the least step of a repair that brings its devices back."""
        self.failed = defaultdict(set)
        """By node: what failed there when it last ran."""
        self.resources = defaultdict(lambda: RESOURCE)
        """By a device plugin's image: the name under which it offers the devices."""
        self.allocatable_lag = 0
        """For so many seconds a kubelet goes on reporting the devices of a stopped plugin."""

    def __getitem__(self, plural):
        return self.storage[plural]

    # What is true.

    def pods_on(self, name):
        return [pod for pod in self["pods"].values() if pod["spec"].get("nodeName") == name]

    def plugins(self, name, module="gpu"):
        running = self.machines[name].running.values()
        return [pod for pod in running if labels_of(pod)[labels.MODULE_NAME] == module]

    def revision_on(self, name):
        """Return the kernel module and the plugin's image that run on a node."""
        driver, plugins = self.machines[name].driver, self.plugins(name)
        if not plugins:
            return driver, None
        return driver if needs_driver(plugins[-1]) else None, image_of(plugins[-1])

    def devices_on(self, name):
        """Return how many devices a job could get there now."""
        machine = self.machines[name]
        working = [pod for pod in self.plugins(name) if pod["metadata"]["name"] in machine.ready]
        if not working or name in self.dead_nodes or not is_up(self["nodes"][name]):
            return 0
        if not needs_driver(working[-1]):
            return DEVICES
        by_defect = {None: DEVICES, Defect.OOPSES: DEVICES, Defect.FEWER_DEVICES: DEVICES // 2}
        return by_defect.get(machine.defect, 0) if machine.driver else 0

    def reports_devices(self, name):
        """Whether the cluster has been told of any."""
        published = self["resourceslices"].get(name, {}).get("spec", {}).get("devices")
        offered = self["nodes"][name]["status"]["allocatable"]
        return bool(published) or any(offered.get(r, "0") != "0" for r in self.resources.values())

    def no_devices(self):
        """Return what a kubelet reports while no device plugin of ours runs."""
        return dict.fromkeys((RESOURCE, *self.resources.values()), "0")

    def defect_of(self, release, group):
        defect, where = self.defects.get(release, (None, None))
        return defect if where is None or where in group else None

    def is_faulty(self, revision, group):
        """Whether a node of that group would fail to get it working, if it began now."""
        unusable = self.broken_images | self.missing_images
        return bool(unusable.intersection(revision) or self.defect_of(revision[0], group))

    # What happens to drivers.

    def spoil(self, release, defect, where=None):
        self.defects[release] = defect, where

    def mend(self, release):
        """Its devices come back where it is loaded. A hung node still needs a boot."""
        del self.defects[release]
        for machine in self.machines.values():
            if machine.driver == release:
                machine.defect = None

    # What happens to nodes.

    def add_node(self, name, have, kernel, taints=()):
        node = {"metadata": {"name": name, "labels": have}, "spec": {"taints": list(taints)}}
        self.storage.create("nodes", node)
        self.machines[name] = Machine()
        self.boot(name, kernel)

    def boot(self, name, kernel=None):
        """A kubelet that starts withdraws the devices of both kinds of plugin."""
        kernel = kernel or group_of(self["nodes"][name])[0]
        info = {"kernelVersion": kernel, "bootID": next(self.ids)}
        status = {"nodeInfo": info, "allocatable": self.no_devices()}
        self.storage.patch("nodes", name, {"status": status})
        self._delete_if_there("resourceslices", name)
        self.machines[name] = Machine(pulled=self.machines[name].pulled)
        self.set_up(name, True)
        self.busy_nodes.discard(name)
        self.treat(name, "Reboot")
        if f"job-{name}" in self["pods"]:
            self.storage.patch("pods", f"job-{name}", {"status": {"containerStatuses": []}})

    def treat(self, name, step):
        if name in self.cures and REPAIRS.index(step) >= REPAIRS.index(self.cures[name]):
            del self.cures[name]
            self.dead_nodes.discard(name)

    def offer_other_resource(self, name):
        self.storage.patch("nodes", name, {"status": {"allocatable": {OTHER_RESOURCE: "2"}}})

    def hang(self, name):
        self.machines[name].hung_at = self.now
        self.set_up(name, False)

    def set_up(self, name, up):
        self._set_condition(name, "Ready", "True" if up else "Unknown")
        self.set_taint(name, UNREACHABLE, *(() if up else ("NoSchedule", "NoExecute")))

    def set_disk_pressure(self, name, on):
        self._set_condition(name, "DiskPressure", str(on))
        self.set_taint(name, "node.kubernetes.io/disk-pressure", *["NoSchedule"] * on)

    def set_cordon(self, name, on):
        self.storage.patch("nodes", name, {"spec": {"unschedulable": on or None}})
        self.set_taint(name, "node.kubernetes.io/unschedulable", *["NoSchedule"] * on)

    def set_taint(self, name, key, *effects):
        """Without an effect, it is removed."""
        old = list(taints_of(self["nodes"][name]))
        own = [{"key": key, "effect": effect} for effect in effects]
        if own != [each for each in old if each["key"] == key]:
            others = [each for each in old if each["key"] != key]
            self.storage.patch("nodes", name, {"spec": {"taints": others + own}})

    def _set_condition(self, name, kind, status):
        old = {each["type"]: each for each in self["nodes"][name]["status"].get("conditions", ())}
        if old.get(kind, {}).get("status") != status:
            new = {"type": kind, "status": status, "lastTransitionTime": self.storage.timestamp()}
            conditions = list((old | {kind: new}).values())
            self.storage.patch("nodes", name, {"status": {"conditions": conditions}})

    def delete_behind_finalizer(self, name):
        self.storage.patch("nodes", name, {"metadata": {"finalizers": ["example.com/drain"]}})
        self.storage.delete("nodes", name)

    def remove_node(self, name):
        self.end_user(name)
        self.storage.patch("nodes", name, {"metadata": {"finalizers": None}})
        self._delete_if_there("nodes", name)
        self._delete_if_there("resourceslices", name)
        for pod in self.pods_on(name):
            self.storage.delete("pods", pod["metadata"]["name"], force=True)

    def rejoin(self, name):
        """The Node is deleted and its kubelet registers again. The kernel keeps what it holds."""
        node, machine = self["nodes"][name], self.machines[name]
        self.remove_node(name)
        asked = labels.version_module(NAMESPACE, "gpu")
        have = {k: v for k, v in labels_of(node).items() if "kmm." not in k or k == asked}
        taints = [each for each in taints_of(node) if each["key"].startswith(("gpu", "node."))]
        spec = node["spec"] | {"taints": taints}
        status = node["status"] | {"allocatable": node["status"]["allocatable"] | self.no_devices()}
        again = {"metadata": {"name": name, "labels": have}, "spec": spec, "status": status}
        self.storage.create("nodes", again)
        self.forget_loads(name)
        machine.running, machine.ready = {}, set()

    def forget_loads(self, name):
        machine = self.machines[name]
        machine.forgotten, machine.loaded = machine.forgotten | machine.loaded, {}

    # Jobs.

    def start_user(self, name, role, have=None):
        """A Pod of a ReplicaSet takes a device from the plugin of that role.

        With the role "other" that is another vendor's plugin, and with None it takes no device.
        """
        meta = {"name": f"job-{name}", "namespace": NAMESPACE}
        owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "job", "uid": "job"}
        wants = {
            "dra": {"resourceClaims": [{"resourceClaimName": meta["name"]}]},
            "device-plugin": {"containers": [{"resources": {"limits": {RESOURCE: "1"}}}]},
            "other": {"containers": [{"resources": {"limits": {OTHER_RESOURCE: "1"}}}]},
        }
        tolerations = [{"key": "gpu", "operator": "Exists"}]
        pod = {
            "metadata": meta | {"labels": have, "ownerReferences": [owner | {"controller": True}]},
            "spec": {"nodeName": name, "tolerations": tolerations} | wants.get(role, {}),
            "status": {"containerStatuses": [{"name": "job", "state": {"running": {}}}]},
        }
        uid = self.storage.create("pods", pod)["metadata"]["uid"]
        self.machines[name].user = None if role == "other" else role
        if role == "dra":
            here = {"nodeSelectorTerms": [{"matchFields": [{"operator": "In", "values": [name]}]}]}
            allocation = {"devices": {"results": [{"driver": DRIVER}]}, "nodeSelector": here}
            status = {"allocation": allocation, "reservedFor": [{"name": meta["name"], "uid": uid}]}
            self.storage.create("resourceclaims", {"metadata": meta, "status": status})

    def has_others_job(self, name):
        containers = self["pods"].get(f"job-{name}", {}).get("spec", {}).get("containers", ())
        return any(OTHER_RESOURCE in each["resources"]["limits"] for each in containers)

    def end_user(self, name):
        for plural in ("pods", "resourceclaims"):
            self._delete_if_there(plural, f"job-{name}")
        self.machines[name].user = None

    def _delete_if_there(self, plural, name):
        if name in self[plural]:
            self.storage.delete(plural, name, force=True)
