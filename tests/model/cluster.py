"""The world, the manager and the referee together: what can be done to them, and their turns."""

from datetime import timedelta

from kmm import labels
from tests.model.kube_controllers import FOREGROUND, collect_garbage, run_controllers
from tests.model.kubelet import Kubelet
from tests.model.manager import Manager
from tests.model.objects import (
    ARCH,
    DRIVER,
    GPU,
    INSTANCE_TYPE,
    NAMESPACE,
    group_of,
    is_deleting,
    is_marked_for_removal,
    labels_of,
    rollout_of,
    taints_of,
)
from tests.model.referee import Referee
from tests.model.trace import Trace
from tests.model.world import KERNELS, World

SELECTOR = {"gpu": "yes"}
FIRST_GROUP = (KERNELS[0], "amd64", "small")
RECORDS = ("status", "annotations", "nodemodulesconfigs", "controllerrevisions", "daemonsets")
REPAIR_AFTER = timedelta(seconds=60)


def loader(name, release, versioned=False, module_name=None, regexp=".", in_tree=False):
    mapping = {"regexp": regexp, "containerImage": f"{name}:{release}-$KERNEL_FULL_VERSION"}
    container = {"kernelMappings": [mapping], "modprobe": {"moduleName": module_name or name}}
    container |= {"inTreeModulesToRemove": ["nouveau"]} if in_tree else {}
    return {"container": container | ({"version": release} if versioned else {})}


def plugin(field, image="plugin:1"):
    """Return the edit that leaves a Module this plugin alone: dra, devicePlugin or None."""
    body = {"container": {"image": image}} | ({"driverName": DRIVER} if field == "dra" else {})
    return {each: body if each == field else None for each in ("dra", "devicePlugin")}


def tolerating(key):
    return [{"key": key, "operator": "Exists"}]


class Cluster:
    def __init__(self, traced):
        self.world = World()
        self.storage = self.world.storage
        self.referee = Referee(self.world)
        self.kubelet = Kubelet(self.world, self.referee)
        self.trace = Trace(self.world, traced)
        self.protected = set()
        """The nodes whose job has a disruption budget."""
        self.has_other_vendor = False
        """Whether the nodes that join offer another vendor's extended resource from the start."""
        self.repairs_left = 0
        """So many more hung nodes are deleted and replaced, as a cloud's auto-repair does."""
        self.storage.before_write = self.referee.before_write
        self.storage.refuses_eviction = lambda pod: pod["spec"]["nodeName"] in self.protected
        self.manager = Manager(self.world)

    @property
    def module(self):
        return self.world["modules"].get("gpu")

    # What administrators do.

    def create_module(self, name, spec, keeps_loaded=False):
        body = {"metadata": {"name": name, "namespace": NAMESPACE}, "spec": spec}
        self.storage.create("modules", body | {"keepsLoaded": keeps_loaded})
        if name == "gpu":
            self.referee.module_is_created()

    def edit(self, **changes):
        if self.module and not is_deleting(self.module):
            before = self.module["spec"]
            after = self.storage.patch("modules", "gpu", {"spec": changes})["spec"]
            only_pauses = changes.keys() == {"upgradePolicy"} and (
                changes["upgradePolicy"].keys() == {"paused"}
            )
            self.referee.module_is_edited(tries_again=after != before and not only_pauses)

    def delete(self, foreground=False):
        if foreground:
            finalizers = [*self.module["metadata"].get("finalizers", ()), FOREGROUND]
            self.storage.patch("modules", "gpu", {"metadata": {"finalizers": finalizers}})
            for name in self.world["nodes"]:
                self.referee.seen.plugin_is_taken(name)
        self.storage.delete("modules", "gpu")
        self.referee.seen.something_happens()

    def command(self, annotation):
        """kmm rollout retry, abort or approve."""
        value = {
            labels.ROLLOUT_RETRY: next(self.world.ids),
            labels.ROLLOUT_ABORT: rollout_of(self.module).get("attempt"),
            labels.APPROVE_REMOVAL: str(self.module["metadata"]["generation"]),
        }[annotation]
        self.storage.patch("modules", "gpu", {"metadata": {"annotations": {annotation: value}}})
        self.referee.module_is_edited(tries_again=annotation == labels.ROLLOUT_RETRY)

    def label(self, name, key, value):
        self.storage.patch("nodes", name, {"metadata": {"labels": {key: value}}})
        self.referee.after_step(name)

    def retry_repairs(self, name):
        retry = {labels.REPAIR_RETRY: "true"}
        self.storage.patch("nodes", name, {"metadata": {"annotations": retry}})
        self.referee.seen.nodes[name].repairs = ()

    def restart_manager(self):
        self.manager = Manager(self.world)
        self.referee.seen.manager_restarts()

    # What happens to nodes.

    def join(self, group=FIRST_GROUP, have=None, taints=()):
        name, (kernel, arch, instance_type) = f"n{next(self.world.ids):0>3}", group
        have = SELECTOR | {ARCH: arch, INSTANCE_TYPE: instance_type} | (have or {})
        self.world.add_node(name, have, kernel, taints)
        self.referee.seen.node_boots(name)
        if self.has_other_vendor:
            self.world.offer_other_resource(name)
        return name

    def boot(self, name, kernel=None):
        self.world.boot(name, kernel)
        self.referee.seen.node_boots(name)

    def remove(self, name, for_hanging=False):
        self.referee.seen.node_goes(name, for_hanging)
        self.world.remove_node(name)

    def rejoin(self, name):
        self.referee.seen.node_goes(name)
        self.world.rejoin(name)

    def start_user(self, name):
        """A job takes a device from the node's plugin."""
        self.world.start_user(name, labels_of(self.world.plugins(name)[-1])[labels.ROLE])

    def _repair(self, name):
        node, hung_at = self.world["nodes"][name], self.world.machines[name].hung_at
        if hung_at and self.world.now >= hung_at + REPAIR_AFTER and not is_marked_for_removal(node):
            self.repairs_left -= 1
            self.remove(name, for_hanging=True)
            have = {key: value for key, value in labels_of(node).items() if "/" not in key}
            taints = [each for each in taints_of(node) if each["key"] == "gpu"]
            self.trace.note("auto-repair replaces", name, self.join(group_of(node), have, taints))

    # Losses.

    def lose(self, *kinds, choose=lambda names: names):
        """Some kinds of record go at once: all of each kind, or those that are chosen."""
        annotated = []
        for kind in kinds:
            if kind == "status" and self.module:
                self.storage.patch("modules", "gpu", {"status": None})
            elif kind == "annotations":
                annotated = self._lose_annotations(choose)
            elif kind != "status":
                ours = (n for n in self.world[kind] if not n.startswith(("job", "kmm-worker")))
                for name in choose(sorted(ours)):
                    self.storage.delete(kind, name)
                    if kind == "nodemodulesconfigs":
                        self.world.forget_loads(name)
        self.referee.records_are_lost(set(kinds), annotated)

    def _lose_annotations(self, choose):
        notes = [
            (name, key)
            for name, node in self.world["nodes"].items()
            for key in sorted(node["metadata"].get("annotations", ()))
            if ".".join(GPU) in key
        ]
        chosen = choose(notes)
        for name, key in chosen:
            self.storage.patch("nodes", name, {"metadata": {"annotations": {key: None}}})
        return [name for name, _ in chosen]

    def restore_module_alone(self):
        """A backup brings the Module back with a new UID. What the old one owned is collected."""
        old = self.module
        self.storage.patch("modules", "gpu", {"metadata": {"finalizers": None}})
        self.storage.delete("modules", "gpu")
        kept = ("name", "namespace", "annotations", "finalizers")
        metadata = {key: old["metadata"].get(key) for key in kept}
        self.storage.create("modules", old | {"metadata": metadata, "status": None})
        self.lose("status", "controllerrevisions", "daemonsets")

    # Everybody's turns.

    def round(self):
        """Everybody has a turn, on fresh caches. Return whether there may be more to do."""
        world, manager, before = self.world, self.manager, self.storage.version
        world.now += timedelta(seconds=0.5)
        manager.hear()
        for job in manager.due():
            manager.run(job)
        self.trace.look()
        for name in list(world["nodes"]) if self.repairs_left else ():
            if self.repairs_left:
                self._repair(name)
        collect_garbage(world)
        for name in world["nodes"]:
            run_controllers(world, name)
            self.kubelet.withdraw_devices(name)
            for pod in world.pods_on(name):
                self.kubelet.run_pod(pod)
        self.trace.look()
        return self.storage.version != before or manager.has_work

    def run_until_quiet(self, patience, rounds, gives_up=lambda waits: False):
        """Go on until nothing happens for `patience` seconds. Return whether that came."""
        waits = 0
        for _ in range(rounds):
            if not self.round():
                self.world.now += timedelta(seconds=patience)
                waits += 1
                if not self.round() or gives_up(waits):
                    return True
        return False
