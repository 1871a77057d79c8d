"""The demo's chapters. Each checks what it shows, and raises SandboxError if that never comes."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from informers.resource import Key
from kmm import labels
from kmm.api.core import DAEMON_SETS, NODES, PODS, Json
from kmm.api.dra import DEVICE_CLASSES, RESOURCE_CLAIMS, RESOURCE_SLICES
from kmm.api.images import MICS
from kmm.api.module import MODULES, Condition, Module
from kmm.api.nmc import NMCS
from kmm.rules.names import parse_label
from kmm.sandbox import SandboxError
from kmm.sandbox.controlplane import ControlPlane
from kmm.sandbox.demo import fit, standins, workload
from kmm.sandbox.demo.narrator import Narrator, Show, ready_labels
from kmm.sandbox.manager import Manager, install_chart
from kmm.sandbox.nodes.devices import WIPE_SECONDS
from kmm.sandbox.nodes.fleet import Fleet
from kmm.sandbox.processes import wait_for

# Other kinds are of no use to a simulated node, and a webhook would make the server call out.
_APPLIED_KINDS = ("ServiceAccount", "ConfigMap", "Secret")
_MODPROBE_ERROR = "modprobe: ERROR: could not insert the module: No such device"
_FINDING = "the module was built for another kernel"


def tell(modules: Sequence[Module], documents: Sequence[Json], show: Show) -> None:
    modules = list({module.metadata.key: module for module in modules}.values())
    absent = standins.missing_modules(modules)
    modules = absent + modules
    plans = fit.plan_nodes(modules)
    narrator = Narrator(modules, show)
    narrator.heading("Start a real control plane, install the chart, start the manager")
    with ControlPlane() as plane, Fleet(plane.kubeconfig) as fleet:
        manager = Manager(plane, install_chart(plane))
        plane.start_controllers()
        manager.start()
        narrator.say(f"Kubernetes {plane.version} is at {plane.url}. Only the nodes are simulated")
        for module in absent:
            narrator.say(f"made up Module {module.metadata.key}, which a selector waits for")
        story = _Story(plane, fleet, narrator, modules, plans)
        try:
            story.set_the_stage(documents)
            story.bring_up()
            story.use_devices()
            story.upgrade()
            story.take_down()
        except SandboxError:
            manager.check()
            raise


class _Story:
    def __init__(
        self,
        plane: ControlPlane,
        fleet: Fleet,
        narrator: Narrator,
        modules: Sequence[Module],
        plans: Sequence[fit.Plan],
    ) -> None:
        self._plane = plane
        self._fleet = fleet
        self._client = fleet.client
        self._narrator = narrator
        self._modules = modules
        self._plans = {f"node-{number}": plan for number, plan in enumerate(plans, 1)}
        self._users = [module for module in modules if module.spec.role]

    def set_the_stage(self, documents: Sequence[Json]) -> None:
        for name, plan in self._plans.items():
            self._fleet.add_node(name, plan.kernel, plan.labels)
            self._narrator.say(f"{name}  joined with kernel {plan.kernel}")
            for module in plan.modules:
                image = fit.image_for(module, plan.kernel)
                if image and (image.build or image.sign):
                    self._fleet.faults.missing_image(image.image)

        objects: dict[tuple[str, Key], Json] = {}
        for document in documents:
            kind, metadata = document["kind"], document.get("metadata")
            if kind in _APPLIED_KINDS and isinstance(metadata, dict) and "name" in metadata:
                key = Key(str(metadata.get("namespace") or "default"), str(metadata["name"]))
                objects[kind, key] = document | {"metadata": key._asdict()}
            elif kind not in ("Module", "Namespace"):
                self._narrator.say(f"left out the file's {kind}")
        for stand_in in (each for module in self._modules for each in standins.references(module)):
            kind, key = stand_in["kind"], Key(**stand_in["metadata"])
            if objects.setdefault((kind, key), stand_in) is stand_in:
                self._narrator.say(f"made up {kind} {key}")
        names = {key.namespace for _, key in objects}
        names |= {module.metadata.namespace for module in self._modules}
        namespaces = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}} for name in names
        ]
        self._apply([*namespaces, *objects.values()])

    def bring_up(self) -> None:
        self._narrator.heading(f"Apply {self._title}")
        for module in self._modules:
            spec = msgspec.to_builtins(module.spec)
            self._client.create(MODULES, {"metadata": module.metadata.key._asdict(), "spec": spec})
        self._narrator.follow(self._fleet, "the nodes to be ready", self._all_up)

    def use_devices(self) -> None:
        if not self._users:
            return
        self._narrator.heading("Run a Pod that asks for a device")
        self._apply(each for module in self._users for each in workload.manifests(module))
        self._narrator.follow(self._fleet, "the Pod to run", self._devices_in_use)
        for pod in self._client.list(PODS, labels=workload.SELECTOR):
            device = "a device"
            for claim in pod.claims:
                path = self._client.path(RESOURCE_CLAIMS, pod.metadata.namespace, claim)
                [given] = self._client.get_json(path)["status"]["allocation"]["devices"]["results"]
                device = f"{given['device']} of {given['driver']}"
            where = f"{device} on {pod.spec.node_name}"
            self._narrator.say(f"the scheduler gave Pod {pod.metadata.key} {where}", "green")

    def upgrade(self) -> None:
        for module in self._modules:
            if module.spec.module_loader and module.spec.upgrade_policy.strategy == "Rolling":
                self._roll_out(module)
                return

    def take_down(self) -> None:
        self._narrator.heading(f"Delete {self._title}")
        if self._users:
            kinds = "replicasets,deviceclasses"
            self._plane.kubectl("delete", kinds, "--all-namespaces", "-l", workload.SELECTOR)
        for module in list(self._client.list(MODULES)):
            self._client.delete(MODULES, module)
        # What stays in the kernel until the boot keeps the drivers that it needs there too.
        kept = {
            m.metadata.key for m in self._modules if m.spec.upgrade_policy.strategy == "OnReboot"
        }
        self._narrator.follow(self._fleet, "deletion", lambda: kept.isdisjoint(self._stored()))
        for node in self._fleet.nodes.values():
            if not kept.isdisjoint(node.loaded):
                node.reboot()
        self._narrator.follow(self._fleet, "deletion", lambda: not self._stored())
        if any(module.spec.dra for module in self._modules):
            self._narrator.say(
                f"A kubelet keeps a stopped DRA driver's ResourceSlices for {WIPE_SECONDS:.0f} s"
            )
        try:
            wait_for("the garbage collector", lambda: not any(self._leftovers()), timeout=60)
        except SandboxError:
            raise SandboxError(f"left behind: {', '.join(self._leftovers())}") from None
        self._narrator.follow(self._fleet, "the end", lambda: True)
        self._narrator.say(
            "Nothing is left: no Module, DaemonSet, Pod, DeviceClass, label or kernel module",
            "bold green",
        )

    def _stored(self) -> set[Key]:
        return {module.metadata.key for module in self._client.list(MODULES)}

    def _roll_out(self, module: Module) -> None:
        key = module.metadata.key
        self._narrator.heading(f"Upgrade {key}: one edit of its image")
        self._narrator.say("One node goes first, as the canary. The others follow once it passes")
        self._edit(module, "next", minReadySeconds=1, paused=False, drain="Evict", windows=None)

        def upgraded() -> bool:
            nodes = (self._fleet.nodes[n] for n, p in self._plans.items() if module in p.modules)
            return (
                all(node.loaded.get(key, "").endswith("-next") for node in nodes)
                and self._all_up()
                and self._devices_in_use()
            )

        self._narrator.follow(self._fleet, "the upgrade", upgraded)
        self._narrator.say("Every node runs the new driver", "green")

        def fail(suffix: str, cause: str) -> None:
            self._edit(module, suffix, progressDeadlineSeconds=8)

            def has_stopped() -> bool:
                rollout = (self._client.get(MODULES, key) or module).status.rollout
                degraded = self._degraded(key)
                is_quoted = degraded is not None and cause in degraded.message
                return bool(rollout and rollout.failure) and is_quoted and upgraded()

            self._narrator.follow(self._fleet, "the rollout to stop", has_stopped)
            if degraded := self._degraded(key):
                self._narrator.say(f"Degraded: {degraded.message}", "red")

        self._narrator.heading(f"Upgrade {key} to an image that was built for another kernel")
        self._fleet.faults.bad_image(_FINDING, image="*-misbuilt")
        began = time.monotonic()
        fail("misbuilt", _FINDING)
        since = {each.what for each in self._fleet.history() if each.time > began}
        if harm := since & {"unload", "load-failed", "plugin-stop", "holder-stop", "boot"}:
            raise SandboxError(f"the check should spare every node, but there was {sorted(harm)}")
        self._narrator.say("That cost no node: nothing was drained or unloaded", "green")

        self._narrator.heading(f"Upgrade {key} to a driver whose init fails, which no check sees")
        self._fleet.faults.fail_load(_MODPROBE_ERROR, image="*-broken")
        fail("broken", _MODPROBE_ERROR)
        tried = sorted({each.node for each in self._fleet.history() if each.what == "load-failed"})
        if len(tried) != 1:
            raise SandboxError(f"the bad image should reach one node, and reached {tried}")
        self._narrator.say(f"Only the canary {tried[0]} was given the bad image", "green")
        self._narrator.say("Rolled back: every node runs the proven revision", "green")

    def _edit(self, module: Module, suffix: str, **policy: object) -> None:
        """Append the suffix to the tag of each of the loader's images."""
        loader = msgspec.to_builtins(module.spec.module_loader)
        container = loader["container"]
        for part in (container, *container["kernelMappings"]):
            if image := part.get("containerImage"):
                tagged = re.sub(r"(:[^:/]+)?@.*", ":pinned", image)
                part["containerImage"] = f"{tagged}-{suffix}"
        current = self._client.get(MODULES, module.metadata.key) or module
        changes = {"spec": {"moduleLoader": loader, "upgradePolicy": policy}}
        self._client.patch(MODULES, current, changes, if_unchanged=False)

    @property
    def _title(self) -> str:
        return ", ".join(f"Module {module.metadata.key}" for module in self._modules)

    def _apply(self, objects: Iterable[Json]) -> None:
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
        self._plane.kubectl("apply", "--server-side", "-f", "-", stdin=listing)

    def _degraded(self, key: Key) -> Condition | None:
        module = self._client.get(MODULES, key)
        conditions = module.status.conditions if module else ()
        return next((c for c in conditions if (c.type, c.status) == ("Degraded", "True")), None)

    def _all_up(self) -> bool:
        return all(
            not node.spec.taints
            and all(
                label in node.metadata.labels
                for module in self._plans[node.metadata.name].modules
                for label in ready_labels(module)
            )
            for node in self._client.list(NODES)
        )

    def _devices_in_use(self) -> bool:
        pods = self._client.list(PODS, labels=workload.SELECTOR)
        return sum(pod.ready for pod in pods) == len(self._users)

    def _leftovers(self) -> Iterator[str]:
        for kind in (MODULES, MICS, DAEMON_SETS, PODS, DEVICE_CLASSES, RESOURCE_SLICES):
            for found in self._client.get_json(self._client.path(kind))["items"]:
                yield f"{kind.kind} {found['metadata']['name']}"
        for config in self._client.list(NMCS):
            if config.spec.modules or config.status.modules:
                yield f"entries in NodeModulesConfig {config.metadata.name}"
        for node in self._client.list(NODES):
            name = node.metadata.name
            for label, value in node.metadata.labels.items():
                if label not in self._plans[name].labels and parse_label(label, value):
                    yield f"label {label} on {name}"
            if any(taint.key == labels.UPGRADING_TAINT for taint in node.spec.taints):
                yield f"the upgrade taint on {name}"
            if self._fleet.nodes[name].loaded:
                yield f"a kernel module on {name}"
