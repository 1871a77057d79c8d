"""The invariants of docs/architecture.md, which hold under every strategy, and the right end."""

import json
import re
from collections import defaultdict

from kmm import labels
from tests.model.kube_controllers import daemon_set_of
from tests.model.objects import (
    GPU,
    NAMESPACE,
    READY,
    STARTUP_TAINT,
    condition,
    entries_of,
    has_rollouts,
    image_of,
    is_deleting,
    is_mapped,
    is_marked_for_removal,
    is_selected,
    is_tainted,
    is_up,
    kernel_module_of,
    labels_of,
    obstacles,
    release_of,
    require,
    revision_of,
    strategy_of,
    taints_of,
)

OUR_LABEL = re.compile(rf"(beta\.)?kmm\.node\.kubernetes\.io/([a-z-]+\.)?{NAMESPACE}\.")


def budget_of(policy, nodes):
    most = policy.get("maxUnavailable", 1)
    return most if isinstance(most, int) else max(1, nodes * int(most.rstrip("%")) // 100)


class Invariants:
    def __init__(self, world, seen):
        self.world, self.seen = world, seen
        self.checks_budget = True
        self.may_unload = True
        """False while nothing has happened but taints, or edits of a paused Module."""
        self.may_stop_plugins = True
        self.trusted = None
        """In a rollout: the images that may reach a node that is not being upgraded."""
        self.have_worked = set()
        """The images that worked while none was trusted yet. Their revisions may be proven."""

    def _entries(self, name, part):
        return entries_of(self.world["nodemodulesconfigs"].get(name), part)

    # What may not happen from here on.

    def trust_anything(self):
        self.trusted, self.have_worked = None, set()

    def has_worked(self, what):
        if self.trusted is None:
            self.have_worked.add(what)

    def take_stock(self):
        world, spec = self.world, self.seen.spec
        serving = spec and condition(self.seen.module, "Ready").get("reason") == "AllNodesReady"
        at_rest = serving and not any(map(self._has_any_taint, world["nodes"].values()))
        others_rest = all(
            condition(m, "Ready").get("status") == "True" for m in world["modules"].values()
        )
        rolling = spec and has_rollouts(spec)
        self.may_unload = not (at_rest and others_rest)
        paused = rolling and spec["upgradePolicy"].get("paused")
        self.may_stop_plugins = self.may_unload or not paused
        if at_rest and rolling and self.trusted is None:
            self.trusted = defaultdict(set, {"": self._images_in_use() | self.have_worked})
            self.checks_budget = True

    def _has_any_taint(self, node):
        """Apart from those that the spec tolerates."""
        return is_tainted(node) or obstacles(self.seen.spec | {"startupTaint": None}, node)

    def _images_in_use(self):
        world = self.world
        wanted = (image for n in world["nodes"] for image in self._entries(n, "spec").values())
        plugins = (image_of(pod) for pod in world["pods"].values() if labels.ROLE in labels_of(pod))
        return set(map(release_of, (*wanted, *plugins)))

    # The kubelets' steps.

    def check_gate(self, name, image):
        if self.seen.spec and not has_rollouts(self.seen.spec):
            self.trust_anything()  # An edit that brings a version hands the nodes to their labels.
        if self.trusted is not None and self.seen.is_admitted(name):
            self.trusted[name].add(image)
        elif self.trusted is not None:
            known = image in self.trusted[name] | self.trusted[""]
            require(known, 10, f"{image} reaches {name} without a canary")

    def plugin_starts(self, name, pod):
        module = labels_of(pod)[labels.MODULE_NAME]
        # A DaemonSet that is made again does not wait for the deleted one's Pods to stop.
        others = [each for each in self.world.plugins(name, module) if each is not pod]
        owned = [each for each in others if daemon_set_of(self.world, each)]
        require(not owned, 6, f"two plugins of {module} on a node")
        if self.seen.spec and strategy_of(self.seen.spec) == "Rolling":
            self.check_gate(name, image_of(pod))

    def plugin_stops(self):
        require(self.may_stop_plugins, 10, "a paused edit stops a plugin")

    def unload_begins(self, name, entry):
        machine, module = self.world.machines[name], kernel_module_of(entry)
        require(not self.world.plugins(name, entry["name"]), 1, "unloaded under its plugin")
        require(not (module == "gpu" and machine.user == "dra"), 2, "unloaded under a running user")
        require(self.may_unload, 4, "unloaded for a taint, or while paused")
        owner = machine.loaded.get(module, entry)["name"]
        require(owner == entry["name"], 12, f"{entry['name']} unloads what {owner} has loaded")

    # The manager's writes.

    def before_write(self, plural, old, new):
        if plural == "nodes":
            self._labels_are_written(old, new)
            self._taints_are_written(old, new)
        elif plural == "pods" and old is None:
            self._pod_creation(new)
        elif plural == "modules" and new is None:
            self._release(old)

    def _labels_are_written(self, old, new):
        world, name = self.world, old["metadata"]["name"]
        machine, had, has = world.machines[name], labels_of(old), labels_of(new)
        for module in ("gpu", "twin"):
            if labels.ready(NAMESPACE, module) in has.keys() - had.keys():
                image = self._entries(name, "status").get(module)
                require(machine.image("gpu") == image, 3, f"ready for {image}, which is absent")
        both = READY in has and labels.ready(NAMESPACE, "twin") in has
        require(not both, 12, "one kernel module has two owners")
        changed = had.items() ^ has.items()
        require(all(OUR_LABEL.match(key) for key, _ in changed), 6, "a foreign label is touched")

    def _taints_are_written(self, old, new):
        world, name = self.world, old["metadata"]["name"]
        spec = world["modules"].get("gpu", {}).get("spec", {})
        before, after = ({taint["key"] for taint in taints_of(node)} for node in (old, new))
        ours = {labels.UPGRADING_TAINT, labels.QUARANTINE_TAINT, STARTUP_TAINT}
        require(before - ours == after - ours, 6, "somebody else's taint is touched")
        if STARTUP_TAINT in before - after:
            serves = READY in labels_of(old) or world.plugins(name) or not spec.get("moduleLoader")
            serves = serves or not (self.seen.spec and is_selected(spec, old))
            require(serves, "startup", "the taint goes before the driver is up")
        protected = labels.DO_NOT_DISRUPT in new["metadata"].get("annotations", {})
        require(is_tainted(new) == protected, 10, "autoscalers may act")
        if is_tainted(old) and not is_tainted(new) and self.trusted is not None:
            self._trust_if_it_passed(name)
        if is_tainted(new) and not is_tainted(old) and self.checks_budget:
            # A node that is being removed has yielded its place.
            tainted = (n for n, node in world["nodes"].items() if is_tainted(node))
            others = [each for each in tainted if not is_marked_for_removal(world["nodes"][each])]
            budget = budget_of(spec.get("upgradePolicy", {}), len(world.machines))
            require(len(others) < budget, "budget", f"{others} are upgrading, and {name}")

    def _trust_if_it_passed(self, name):
        """What a node runs when it leaves its upgrade has had its canary, if all of it works."""
        world = self.world
        driver, plugins = world.machines[name].image("gpu"), world.plugins(name)
        images = {*map(image_of, plugins), *([release_of(driver)] if driver else [])}
        verdicts = {f"{what} {image}" for what in ("fs on", "check of") for image in images}
        if not world.failed[name] & (images | verdicts):
            self.trusted[""] |= images

    def _pod_creation(self, pod):
        name = pod["spec"].get("nodeName")
        if labels_of(pod).get(labels.WORKER_ACTION) == "Unload" and name in self.world["nodes"]:
            entry = json.loads(pod["metadata"]["annotations"][labels.WORKER_ENTRY])
            successor = self._entries(name, "spec").get(entry["name"])
            pulled = self.world.machines[name].pulled
            require(successor in {None, *pulled}, 5, f"unloading before {successor} is pulled")

    def _release(self, module):
        name, machines = module["metadata"]["name"], self.world.machines
        loaded = (e for node in self.world["nodes"] for e in machines[node].loaded.values())
        kept = module.get("keepsLoaded")
        require(kept or all(e["name"] != name for e in loaded), 7, f"{name} is gone, and loaded")

    # When all is quiet.

    def status_is_true(self):
        """Ready means that every node runs the spec."""
        spec = self.seen.spec
        if spec and condition(self.seen.module, "Ready").get("status") == "True":
            for name, node in self.world["nodes"].items():
                stays = is_up(node) and not is_deleting(node) and not self._has_any_taint(node)
                if stays and is_selected(spec, node) and is_mapped(spec, node):
                    self._runs_spec(name, spec, 9)

    def outcome_is_right(self):
        world, module = self.world, self.seen.module
        require(not (module and is_deleting(module)), 7, "the deletion never finishes")
        spec = module["spec"] if module else {}
        keeps = spec.get("upgradePolicy", {}).get("strategy") == "OnReboot"
        for name, node in world["nodes"].items():
            machine, have = world.machines[name], labels_of(node)
            selected = module and have.get("gpu") == "yes"
            recorded = self._entries(name, "status")
            true_record = (recorded.get("gpu") or recorded.get("twin")) == machine.image("gpu")
            require(true_record, 3, f"a false record on {name}")
            require(not is_tainted(node), 10, f"{name} is left with the upgrade taint")
            quarantined = any(each["key"] == labels.QUARANTINE_TAINT for each in taints_of(node))
            has_problem = condition(node, labels.PROBLEM_CONDITION).get("status") == "True"
            require(not (quarantined or has_problem), 9, f"{name} is well, and said not to be")
            if "twin" in recorded:
                continue
            loads = bool(selected and "moduleLoader" in spec)
            require((READY in have) == loads, 3, f"ready is wrong on {name}")
            if selected and not keeps:
                self._runs_spec(name, spec, 8)
            if selected and spec.get("startupTaint") and not keeps:
                require(not self._has_any_taint(node), "startup", f"{name} stays tainted")
            if not selected:
                self._nothing_is_left(name, node)
            if "fs" in world["modules"]:
                require(("fs" in machine.loaded) == loads, 8, "the dependent Module is wrong")
        if module and not keeps and "twin" not in world["modules"]:
            ready = condition(module, "Ready")
            require(ready.get("status") == "True", 9, f"it stays unready: {ready}")

    def _nothing_is_left(self, name, node):
        marks = (*labels_of(node), *node["metadata"].get("annotations", ()))
        # The first is the administrator's, and the second counts for ten minutes.
        allowed = (labels.version_module(*GPU), labels.node_removal(*GPU))
        left = [each for each in marks if "ns.gpu" in each and each not in allowed]
        require(not left and not self.world.plugins(name), 7, f"{left} is left on {name}")

    def _runs_spec(self, name, spec, invariant):
        driver, plugin = revision_of(spec, self.world["nodes"][name])
        loaded = release_of(self.world.machines[name].image("gpu"))
        require(driver in (None, loaded), invariant, f"{name} has {loaded}, not {driver}")
        running = [image_of(pod) for pod in self.world.plugins(name)]
        expected = [plugin] if plugin else []
        require(running == expected, invariant, f"{name} runs {running}, not {expected}")
