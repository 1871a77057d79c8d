"""What a history's cluster looks like, and what can happen to it. Each event returns what it did.

Most histories have few nodes, any strategy and every kind of event. The others are about rollouts
in a larger cluster. Each has only some of the troubles, so that those come often enough to meet.
"""

import json
from datetime import timedelta

from kmm import labels
from tests.model.cluster import FIRST_GROUP, RECORDS, SELECTOR, loader, plugin, tolerating
from tests.model.kube_controllers import belongs_on, daemon_set_of, is_barred
from tests.model.objects import (
    GPU,
    OVERSIZE_REGEXP,
    READY,
    REMOVAL_TAINTS,
    RESOURCE,
    STARTUP_TAINT,
    has_disk_pressure,
    is_deleting,
    is_marked_for_removal,
    is_tainted,
    is_up,
    labels_of,
)
from tests.model.world import KERNELS, REPAIRS, Defect

RELEASES = ("v1", "v2", "v3")
STRATEGIES = (None, None, None, "Rolling", "Rolling", "Manual", "Manual", "OnReboot")
OTHER_GROUPS = (
    (KERNELS[1], "amd64", "small"),
    (KERNELS[1], "amd64", "small"),
    (KERNELS[0], "arm64", "small"),
    (KERNELS[0], "amd64", "large"),
)
CONTROLS = {
    "healthCheck": {"container": {"image": "check:1"}},
    "topologyKey": "zone",
    "drain": "Wait",
    "drainTimeoutSeconds": 300,
    "maxRemovals": 1,
    "reload": "Reboot",
    "windows": [{"schedule": "0 * * * *", "duration": "20m"}],
}
TROUBLES = {
    "groups": 0.7,
    "lost-devices": 0.6,
    "hangs": 0.5,
    "oopses": 0.3,
    "refusals": 0.4,
    "auto-repair": 0.6,
    "dead-devices": 0.3,
    "repairs": 0.25,
    "busy-drivers": 0.5,
    "scale-down": 0.3,
    "disk-pressure": 0.3,
    "failing-reads": 0.4,
    "mappings": 0.3,
    "tolerations": 0.3,
    "jobs": 0.6,
    "other-vendor": 0.4,
    "in-tree": 0.2,
    "aborts": 0.8,
    "one-loss": 0.7,
    "many-losses": 0.4,
}
"""With the share of histories that have each."""


class Events:
    def __init__(self, history, without):
        self.history, self.world = history, history.world
        self.pick, self.chance = history.random.choice, history.random.random
        pick, chance = self.pick, self.chance
        self.troubles = [
            t for t, share in TROUBLES.items() if chance() < share and t not in without
        ]
        self.is_large = chance() < 0.3
        self.versioned, self.has_loader = chance() < 0.4, chance() < 0.85 or self.is_large
        strategies = ("Rolling", None) if self.is_large else STRATEGIES
        self.strategy = pick(strategies)
        self.versioned &= self.strategy is not None or (not self.is_large and chance() < 0.5)
        budgets = (1, 2, 4, "50%", "100%", "100%") if self.is_large else (1, 2)
        self.policy = {
            "maxUnavailable": pick(budgets),
            "minReadySeconds": pick((0, 0, 15)),
            "resourceNames": pick(([RESOURCE], None)),
        }
        if self.has_rollouts:
            self.policy |= {name: value for name, value in CONTROLS.items() if chance() < 0.12}
        if self.strategy is None:
            self.policy.pop("reload", None)  # A reboot needs a strategy that is named.
        if self.has_rollouts and chance() < 0.15:
            self.policy["drain"] = "Evict"
        self.plugin = pick(("dra", "devicePlugin"))
        self.startup_taint = chance() < 0.15
        self.repair = None
        if "repairs" in self.troubles and self.has_rollouts:
            steps = [each for each in REPAIRS if chance() < 0.7] or REPAIRS
            self.repair = {"steps": list(steps), "maxUnhealthy": pick(("20%", "100%"))}
        self.keeps_loaded = self.strategy == "OnReboot" or "reload" in self.policy
        self.release, self.regexp = RELEASES[0], "."
        self.groups = [FIRST_GROUP, *([pick(OTHER_GROUPS)] if "groups" in self.troubles else [])]

        self.edits = (self.edit, self.edit_plugin, self.switch_plugin, self.toggle_loader)
        self.edits += (self.mistype_selector, self.edit_several, self.bad_edit)
        self.edits += (self.invalid_edit,)
        self.losses = (self.lose_one_record, self.lose_many_records, self.restore_module_alone)
        self._menu = self._events()
        self.length, self.density = (8, 0.6) if self.is_large else (24, 0.4)
        """How many turns there are, and the share of them that have an event."""
        self.patience = 0.5 if self.is_large else 0.1
        self.rounds = (1, 4, 12) if self.is_large else (1,)

    @property
    def has_rollouts(self):
        return self.strategy == "Rolling" or (self.strategy is None and not self.versioned)

    @property
    def follows_version_labels(self):
        return self.strategy == "Manual" or (self.strategy is None and self.versioned)

    def _events(self):
        of_rollouts = [self.edit, self.bad_edit, self.command, self.reboot, self.join_or_leave]
        of_rollouts += [self.claim, self.pass_time, self.break_something]
        others = [self.edit, self.edit_plugin, self.switch_plugin, self.toggle_loader, self.claim]
        others += [self.mistype_selector, self.edit_several, self.delete, self.create, self.pause]
        others += [self.switch_strategy, self.select, self.ask_version, self.go_down, self.rejoin]
        others += [self.cordon, self.cordon, self.break_something, self.retry_worker]
        by_trouble = {
            "dead-devices": [self.kill_devices, self.edit_after_a_node_broke],
            "repairs": [self.break_a_node] * 3,
            "busy-drivers": [self.edit_after_a_node_broke],
            "jobs": [self.claim, self.start_jobs],
            "aborts": [self.abort_to_a_bad_driver] * self.is_large,
            "scale-down": [self.scale_down, self.scale_down_a_canary],
            "disk-pressure": [self.disk_pressure],
            "mappings": [self.edit_several],
            "tolerations": [self.edit_several],
            "one-loss": [self.lose_one_record],
            "many-losses": [self.lose_many_records, self.restore_module_alone],
        }
        troubles = [event for each in self.troubles for event in by_trouble.get(each, ())]
        if not self.is_large:
            return [*of_rollouts, *others, *troubles]
        return [*(of_rollouts + troubles + [self.bad_edit, self.wait_out] * 2) * 4, *others]

    def choose(self):
        return self.pick(self._menu)

    def set_up(self):
        history = self.history
        sizes = (3, 4, 4, 6) if self.is_large else (1, 2, 3) if self.has_rollouts else (1,)
        history.has_other_vendor = "other-vendor" in self.troubles
        for _ in range(self.pick(sizes)):
            self.join()
        self.create()
        if self.has_loader and not self.keeps_loaded and self.chance() < 0.35 - 0.2 * self.is_large:
            other = self.pick(("fs", "fs", "twin"))
            spec = {
                "selector": {READY: ""} if other == "fs" else SELECTOR,
                "moduleLoader": loader(other, "v1", module_name="fs" if other == "fs" else "gpu"),
                "tolerations": self._tolerations("gpu"),
            }
            history.create_module(other, spec)
        history.repairs_left = 4 if "auto-repair" in self.troubles else 0
        # The manual asks for a minReadySeconds that covers the kubelet's delay.
        self.world.allocatable_lag = 10 if self.policy["minReadySeconds"] else 0
        modules, versioned = list(self.world["modules"]), "versioned" if self.versioned else None
        history.trace.note(self.strategy, self.plugin, versioned, modules, self.policy)
        history.trace.note("troubles:", *self.troubles)

    # What administrators do.

    def _loader(self):
        in_tree = "in-tree" in self.troubles
        made = loader("gpu", self.release, self.versioned, regexp=self.regexp, in_tree=in_tree)
        return made if self.has_loader else None

    def _tolerations(self, key):
        return tolerating(key) if "tolerations" in self.troubles else None

    def corrected(self):
        """Return the edit that maps every kernel, and tolerates the nodes' taint."""
        self.regexp = "."
        return {"moduleLoader": self._loader(), "tolerations": self._tolerations("gpu")}

    def create(self):
        if self.history.module is None:
            if "mappings" in self.troubles and self.chance() < 0.5:
                self.regexp = r"^6\.1\."
            spec = {
                "selector": SELECTOR,
                "upgradePolicy": self.policy | {"strategy": self.strategy},
                "moduleLoader": self._loader(),
                "tolerations": self._tolerations("gpu"),
                "repair": self.repair,
                "startupTaint": STARTUP_TAINT if self.startup_taint else None,
            }
            self.history.create_module("gpu", spec | plugin(self.plugin), self.keeps_loaded)

    def edit(self):
        self.release = self.pick(RELEASES)
        self.history.edit(moduleLoader=self._loader())
        return self.release, self.chance() < 0.3 and self.edit_plugin()

    def bad_edit(self):
        self.release = self.pick([each for each in RELEASES if each != self.release])
        if "mappings" in self.troubles and self.chance() < 0.5:
            self.regexp = "."
        self.history.edit(moduleLoader=self._loader())
        return self._spoil(f"gpu:{self.release}"), self.regexp

    def invalid_edit(self):
        """It stays until the loader is edited again."""
        regexp, self.regexp = self.regexp, f"{self.regexp}|{OVERSIZE_REGEXP}"
        self.history.edit(moduleLoader=self._loader())
        self.regexp = regexp

    def edit_plugin(self):
        spec = (self.history.module or {}).get("spec", {})
        field = next((each for each in ("dra", "devicePlugin") if each in spec), None)
        image = f"plugin:{self.pick('123')}"
        self.history.edit(**plugin(field, image))
        return field and image

    def edit_several(self):
        """The manager sees these as one edit."""
        edits = [self.edit, self.edit_plugin, self.mistype_selector]
        edits += [self._edit_mapping] * ("mappings" in self.troubles)
        edits += [self._mistype_toleration] * ("tolerations" in self.troubles)
        changes = self.history.storage.changes["modules"]
        first = len(changes)
        done = {each.__name__: each() for each in edits if self.chance() < 0.6}
        del changes[first:-1]
        return done

    def _edit_mapping(self):
        self.regexp = self.pick((".", r"^6\.", r"^6\.1\."))
        self.history.edit(moduleLoader=self._loader())
        return self.regexp

    def _mistype_toleration(self):
        self.history.edit(tolerations=tolerating(key := self.pick(("gpu", "gpv"))))
        return key

    def mistype_selector(self):
        self.history.edit(selector={"gpu": (value := self.pick(("yes", "yse")))})
        return value

    def switch_plugin(self):
        self.history.edit(**plugin(field := self.pick(("dra", "dra", "devicePlugin", None))))
        return str(field)

    def toggle_loader(self):
        if self.chance() < 0.5 and not self.keeps_loaded and "fs" not in self.world["modules"]:
            self.has_loader = not self.has_loader
        self.history.edit(moduleLoader=self._loader())
        return self.has_loader

    def pause(self):
        module = self.history.module
        pauses = not (module and module["spec"]["upgradePolicy"].get("paused"))
        self.history.edit(upgradePolicy={"paused": pauses})
        if pauses and self.chance() < 0.5:
            self.history.trace.note("pausing")
            self.history.settle()
        return pauses

    def switch_strategy(self):
        if not (self.keeps_loaded or self.repair) and self.chance() < 0.5:
            self.strategy = self.pick(
                [s for s in ("Manual", "Rolling", None) if s != self.strategy]
            )
            # Nodes that Manual has left half-way are all repaired at once.
            invariants = self.history.referee.invariants
            invariants.trusted, invariants.checks_budget = None, False
            self.history.edit(upgradePolicy={"strategy": self.strategy})
        return self.strategy

    def command(self):
        aborts = [labels.ROLLOUT_ABORT] * ("aborts" in self.troubles)
        which = self.pick([labels.ROLLOUT_RETRY, labels.APPROVE_REMOVAL, *aborts])
        if self.history.module:
            self.history.command(which)
        return which

    def delete(self):
        module = self.history.module
        deletes = module and not is_deleting(module) and self.chance() < 0.5
        if not deletes:
            return False
        self.history.delete(foreground := self.chance() < 0.5)
        return "in the foreground" if foreground else True

    # What happens to nodes.

    def some_node(self):
        return self.pick(sorted(self.world["nodes"]))

    def _a_likely_canary(self):
        nodes = self.world["nodes"]
        upgrading = [name for name in sorted(nodes) if is_tainted(nodes[name])]
        return self.pick(upgrading or [min(nodes)]) if self.chance() < 0.6 else self.some_node()

    def _staying(self):
        return [n for n, node in self.world["nodes"].items() if not is_marked_for_removal(node)]

    def select(self):
        name, value = self.some_node(), self.pick(("yes", "yes", None))
        self.history.label(name, "gpu", value)
        return name, value

    def ask_version(self):
        name, value = self.some_node(), self.pick((self.release, self.release, *RELEASES, None))
        if self.follows_version_labels:
            self.history.label(name, labels.version_module(*GPU), value)
        return name, value

    def reboot(self):
        changes_kernel = "groups" in self.troubles and self.chance() < 0.5
        name, kernel = self.some_node(), self.pick(KERNELS) if changes_kernel else None
        self.history.boot(name, kernel)
        return name, kernel

    def go_down(self):
        name = self.some_node()
        up = not is_up(self.world["nodes"][name]) and not self.world.machines[name].hung_at
        self.world.set_up(name, up)
        return name, "is up" if up else "is down"

    def join(self):
        have = {"zone": self.pick("ab")}
        have |= {labels.version_module(*GPU): self.release} if self.versioned else {}
        taints = [{"key": STARTUP_TAINT, "effect": "NoSchedule"}] * self.startup_taint
        if "tolerations" in self.troubles and self.chance() < 0.7:
            taints.append({"key": "gpu", "effect": self.pick(("NoSchedule", "NoExecute"))})
        return self.history.join(self.pick(self.groups), have, taints)

    def join_or_leave(self):
        if len(self._staying()) < self.pick((3, 6, 7) if self.is_large else (2, 4)):
            return "joins", self.join()
        self.history.remove(name := self.some_node())
        return "leaves", name

    def scale_down(self):
        """An autoscaler or a spot market marks a node, which then goes down, and then away."""
        world, staying = self.world, self._staying()
        if leaving := [name for name in world["nodes"] if name not in staying]:
            if is_up(world["nodes"][leaving[0]]):
                world.set_up(leaving[0], False)
                return leaving[0], "goes down"
            self.history.remove(leaving[0])
            return leaving[0], "goes away"
        if len(staying) < 2:
            return None
        name, mark = self._a_likely_canary(), self.pick((*REMOVAL_TAINTS, "a finalizer"))
        if mark in REMOVAL_TAINTS:
            world.set_taint(name, mark, "NoSchedule")
        else:
            world.delete_behind_finalizer(name)
        if self.chance() < 0.5:
            world.set_up(name, False)
        return name, mark

    def rejoin(self):
        name = self.some_node()
        # Only the Module that made a load finds it again. A twin's loader would be refused.
        if "twin" in self.world["modules"] or not is_up(self.world["nodes"][name]):
            return None
        self.history.rejoin(name)
        return name

    def cordon(self):
        name = self.some_node()
        self.world.set_cordon(
            name, on := not self.world["nodes"][name]["spec"].get("unschedulable")
        )
        return name, on

    def disk_pressure(self):
        name = self._a_likely_canary()
        self.world.set_disk_pressure(name, on := not has_disk_pressure(self.world["nodes"][name]))
        return name, on

    def kill_devices(self):
        self.world.dead_nodes ^= {name := self._a_likely_canary()}
        return name, "dead" if name in self.world.dead_nodes else "recovered"

    def break_a_node(self):
        """Its devices vanish, and stay away past the deadline."""
        name, cure = self.some_node(), self.pick((*REPAIRS, None))
        self.world.dead_nodes.add(name)
        self.world.cures |= {name: cure} if cure else {}
        self.history.trace.note(name, "is dead until", cure)
        self.history.settle()
        self.history.allow_anything()
        self.pass_time()

    def claim(self):
        """Pods take or release devices."""
        everywhere = self.is_large and self.chance() < 0.5
        names = sorted(self.world["nodes"]) if everywhere else [self.some_node()]
        for name in names:
            if f"job-{name}" in self.world["pods"]:
                self.world.end_user(name)
            else:
                self._start_job(name)
        return {name: self.world.machines[name].user for name in names}

    def start_jobs(self):
        """Most nodes of a cluster in use are busy."""
        for name in sorted(self.world["nodes"]):
            if f"job-{name}" not in self.world["pods"] and self.chance() < 0.7:
                self._start_job(name)

    def _start_job(self, name):
        if self.history.has_other_vendor and self.chance() < 0.3:
            self.world.start_user(name, "other")
        elif self._can_take_a_job(name):
            self.history.start_user(name)
            self.history.protected ^= {name} if self.chance() < 0.3 else set()

    def _can_take_a_job(self, name):
        world, node = self.world, self.world["nodes"][name]
        if not world.devices_on(name) or any(map(is_deleting, world.pods_on(name))):
            return False
        pod = world.plugins(name)[-1]
        daemon_set = daemon_set_of(world, pod)
        stays = daemon_set and belongs_on(daemon_set, node)
        # A claim can be allocated just before its node is tainted, and the manager can see that.
        # Nothing would tell it of a device plugin's user that comes after the drain.
        barred = is_barred({"tolerations": tolerating("gpu")}, node, "NoSchedule", implied=())
        in_time = labels_of(pod)[labels.ROLE] == "dra" or not barred
        return stays and in_time and (not self.has_loader or READY in labels_of(node))

    # Faults.

    def break_something(self):
        """It may be in use already, or have been proven. Breaking it again mends it."""
        world, pick = self.world, self.pick
        release = f"gpu:{pick(RELEASES)}"
        if self.chance() < 0.3:
            if release not in world.defects:
                return self._spoil(release)
            world.mend(release)
            return release, "is mended"
        broken = (release, f"plugin:{pick('23')}", f"fs on {release}", f"check of {release}")
        faults = [("missing", world.missing_images, release)]
        faults += [("broken", world.broken_images, pick(broken))] * 3
        faults += [("busy", world.busy_nodes, self.some_node())] * ("busy-drivers" in self.troubles)
        faults += [("unfit", world.unfit_nodes, self.some_node())] * ("refusals" in self.troubles)
        kind, group, what = pick(faults)
        group ^= {what}
        return what, kind if what in group else f"no longer {kind}"

    def _spoil(self, release):
        defects = [Defect.FAILS_TO_LOAD]
        defects += [Defect.NO_DEVICES, Defect.FEWER_DEVICES] * ("lost-devices" in self.troubles)
        defects += [Defect.HANGS] * 2 * ("hangs" in self.troubles)
        defects += [Defect.OOPSES] * ("oopses" in self.troubles)
        defects += [Defect.WRONG_KERNEL] * ("refusals" in self.troubles)
        traits = [each for each in self.groups[-1] if each not in FIRST_GROUP]
        defect, where = self.pick(defects), self.pick([None, *traits])
        self.world.spoil(release, defect, where)
        return f"{release} {defect.value} on {where or 'all nodes'}"

    # Coincidences that single events seldom make.

    def _first(self, event):
        self.history.trace.note(event.__name__, event())

    def edit_after_a_node_broke(self):
        name = min(self.world["nodes"])
        kinds = {"dead-devices": self.world.dead_nodes, "busy-drivers": self.world.busy_nodes}
        kind = self.pick([each for each in kinds if each in self.troubles])
        kinds[kind].add(name)
        self.history.trace.note(kind, "on", name)
        self.history.settle()
        self.history.allow_anything()
        return self.pick((self.edit, self.bad_edit))()

    def scale_down_a_canary(self):
        self._first(self.edit)
        for _ in range(self.pick((4, 6, 8))):
            self.history.round()
        return self.scale_down()

    def abort_to_a_bad_driver(self):
        before = self.release
        self._first(self.edit)
        self.history.settle()
        self.history.allow_anything()
        if self.history.module:
            self.history.command(labels.ROLLOUT_ABORT)
        return self._spoil(f"gpu:{before}")

    def pass_time(self):
        self.world.now += timedelta(seconds=700)

    def wait_out(self):
        """A rollout goes as far as it can, and its deadline passes."""
        self.history.settle()
        self.pass_time()
        self.history.settle()

    def retry_worker(self):
        for name, pod in list(self.world["pods"].items()):
            if "FATAL" in json.dumps(pod.get("status")) and not is_deleting(pod):
                self.history.storage.delete("pods", name)

    def lose_one_record(self):
        """A tidy administrator or another controller takes something of ours."""
        kinds = ("status", "status", "controllerrevisions", "daemonsets", "pods", "annotations")
        kind = self.pick(kinds)
        self.history.lose(kind, choose=lambda names: names and [self.pick(names)])
        return kind

    def lose_many_records(self):
        kinds = [each for each in RECORDS if self.chance() < 0.4]
        if "twin" in self.world["modules"]:
            kinds = [each for each in kinds if each != "nodemodulesconfigs"]
        self.history.lose(*kinds)
        return kinds

    def restore_module_alone(self):
        if self.history.module and not is_deleting(self.history.module):
            self.history.restore_module_alone()
