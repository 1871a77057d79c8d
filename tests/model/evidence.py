"""What the referee has seen so far: what works where, who is trying what, and what was lost.

It knows the truth sooner than the manager can. So it holds two opinions of each revision. What a
node has served with for a moment is `proven`, and the manager may hand it on. What nodes served
with while all was quiet is `known_good`, and the manager must know of it.
"""

from collections import defaultdict
from dataclasses import dataclass

from tests.model.objects import (
    OTHER_RESOURCE,
    condition,
    group_of,
    is_deleting,
    is_marked_for_removal,
    is_selected,
    is_tainted,
    is_up,
    repair_of,
    revision_of,
    rollout_of,
    should_serve,
)

ANY_PLUGIN = "any plugin"
"""Completes a revision whose kernel module is being loaded, and whose plugin has yet to show."""


@dataclass
class Trial:
    """A node has given up a working driver, and runs one that is unproven for its group."""

    revision: tuple
    attempt: int
    went_wrong: bool = False


@dataclass
class Upgrade:
    """What has happened on a node since it last got the upgrade taint."""

    was_dead: bool = False
    met_a_fault: bool = False
    unload_refused: bool = False
    unloaded: bool = False


@dataclass
class NodeRecord:
    most_devices: int = 0
    counted_with: tuple | None = None
    """The revision with which the manager has had time to count them, and to store that."""
    repairs: tuple = ()
    """The steps for which something has been taken from it, or is about to be."""
    repair: str | None = None
    """The step for which it has the upgrade taint."""
    served_with: tuple | None = None
    gave_up_its_driver: bool = False
    has_in_tree_driver: bool = False
    """It was at work before the Module came, and no loader has touched it."""
    job_lost_its_plugin: bool = False
    """Its plugin was stopped under its job, and no other has started since."""
    trial: Trial | None = None
    upgrade: Upgrade | None = None
    is_owed_a_driver: bool = False
    """It joined or booted when its group had a known good revision, and has not served since."""
    is_steady: bool = False
    """It served fully when all was last quiet, and has since, upgrades apart. Only then can the
    manager be sure that a failure there is the revision's."""
    was_dead: bool = False
    """Its devices were dead when all was last quiet, and it has not served since."""
    was_leaving: bool = False
    """It was marked for removal when all was last quiet."""
    was_failing: bool = False
    """It should have served when all was last quiet, did not, and has not since."""
    was_settled: bool = False
    """It served when all was last quiet. Nothing has happened since, unless records were lost."""


@dataclass
class Stop:
    """The status says that the rollout has failed, or is aborted."""

    attempt: int
    under_way: set
    """The nodes that had been admitted by then."""
    passed: bool = False
    """A node has since been taken back, and serves."""
    failed_on: str | None = None
    """The node whose take-back was the first to go wrong."""


class Evidence:
    def __init__(self, world):
        self.world = world
        self.nodes = defaultdict(NodeRecord)
        self.specs = []
        """Each one that the Module has ever had."""
        self.proven = defaultdict(set)
        self.known_good = set()
        """The groups that have a known good revision."""
        self.has_served = set()
        """The groups in which a node has served while all was quiet."""
        self.attempt = 0
        """Counts the edits and retries, after each of which one more canary is fair."""
        self.failed = {}
        """By revision: the attempt in which it failed, and the node."""
        self.lost_canaries = []
        """Those that hung in a row, and whose Nodes were deleted for it."""
        self.failure = self.abort = None
        self.lost = set()
        """The kinds of record that have been lost since all was last quiet."""
        self.ever_lost = set()
        self.was_at_rest = False
        """Every node ran the spec when all was last quiet."""

    @property
    def module(self):
        return self.world["modules"].get("gpu")

    @property
    def spec(self):
        """None once the Module is deleted."""
        module = self.module
        return module["spec"] if module and not is_deleting(module) else None

    def serves(self, name):
        """Whether the node offers devices or, if its revision has no plugin, has the driver."""
        revision = self.world.revision_on(name)
        if revision[1]:
            return self.world.devices_on(name) > 0
        is_loaded = revision[0] is not None and is_up(self.world["nodes"][name])
        return is_loaded and self.was_specified(revision, name)

    def was_specified(self, revision, name):
        return any(revision_of(spec, self.world["nodes"][name]) == revision for spec in self.specs)

    def in_spec(self, name):
        """Return the revision that the present spec gives the node."""
        return revision_of(self.spec, self.world["nodes"][name])

    def serves_fully(self, name):
        counts = bool(self.world.plugins(name))
        lacks = counts and self.world.devices_on(name) < self.nodes[name].most_devices
        return not lacks and self.serves(name)

    def is_known_to_lack_devices(self, name):
        record = self.nodes[name]
        is_the_same = record.counted_with == self.world.revision_on(name)
        # Of several vendors' resources, nothing may say which are the Module's.
        named = (self.spec["upgradePolicy"], self.module.get("status", {}))
        is_countable = "dra" in self.spec or any(each.get("resourceNames") for each in named)
        is_countable |= OTHER_RESOURCE not in self.world["nodes"][name]["status"]["allocatable"]
        return is_countable and is_the_same and self.world.devices_on(name) < record.most_devices

    def is_proven(self, revision, name):
        proven = self.proven[group_of(self.world["nodes"][name])]
        if revision[1] == ANY_PLUGIN:
            return any(driver == revision[0] for driver, _ in proven)
        return revision in proven

    def is_admitted(self, name):
        listed = (each["node"] for each in rollout_of(self.module).get("nodes", ()))
        return is_tainted(self.world["nodes"][name]) or name in listed

    def canaries(self):
        """Return the nodes that are without their working driver for an unproven one."""
        return [
            name
            for name, record in self.nodes.items()
            if record.trial
            and not self.is_proven(record.trial.revision, name)
            and not is_marked_for_removal(self.world["nodes"][name])
            and name not in self.world.dead_nodes
        ]

    # What users do.

    def module_is_created(self):
        self.nodes.clear()
        for name in self.world["nodes"]:
            self.nodes[name].has_in_tree_driver = self.world.machines[name].driver is None
        self.known_good, self.has_served, self.ever_lost = set(), set(), set()
        self.tries_again()

    def tries_again(self):
        """An edit or a retry writes off the canaries that have come to grief."""
        self.attempt += 1
        self.lost_canaries = []
        if self.spec and self.spec not in self.specs:
            self.specs.append(self.spec)
        for name, record in self.nodes.items():
            is_down = not is_up(self.world["nodes"][name])
            if record.trial and (record.trial.went_wrong or is_down or self.failure):
                self.excuse(name)

    def something_happens(self):
        for record in self.nodes.values():
            record.was_settled = record.was_failing = False

    def records_are_lost(self, kinds, annotated):
        """`annotated` names the nodes that lose annotations."""
        self.lost |= kinds
        self.ever_lost |= kinds
        if kinds & {"status", "controllerrevisions", "annotations"}:
            self.tries_again()
        if "controllerrevisions" in kinds:
            self.known_good.clear()
            for record in self.nodes.values():
                record.is_owed_a_driver = False
        if "status" in kinds:
            self.failure = self.abort = None
        for name in annotated:
            self.excuse(name)
            self.nodes[name].most_devices, self.nodes[name].upgrade = 0, None
            self.nodes[name].repairs = ()

    def manager_restarts(self):
        """A count that has dropped before any manager could store it is lost."""
        for record in self.nodes.values():
            record.counted_with = None

    def excuse(self, name):
        self.nodes[name].trial, self.nodes[name].gave_up_its_driver = None, False

    # What happens to nodes.

    def node_boots(self, name):
        node, record = self.world["nodes"][name], self.nodes[name]
        record.is_owed_a_driver = group_of(node) in self.known_good
        record.has_in_tree_driver = False
        if not is_tainted(node):
            self.excuse(name)
            record.upgrade, record.is_steady = None, False

    def node_goes(self, name, for_hanging=False):
        if self.nodes[name].trial:
            counts = for_hanging and self.nodes[name].is_steady and name in self.canaries()
            self.lost_canaries = [*self.lost_canaries, name] if counts else []
        del self.nodes[name]

    def upgrade_begins(self, name):
        record = self.nodes[name]
        record.upgrade, record.repair = Upgrade(record.was_dead), repair_of(self.module, name)
        # A rollout that was unfinished may go on, whatever has been lost.
        record.was_settled &= self.was_at_rest

    def upgrade_ends(self, name):
        """A first install that is rolled back leaves the node without a revision to try."""
        self.nodes[name].repair = None
        if self.nodes[name].trial and self.world.revision_on(name) == (None, None):
            self.node_tries(name, None)

    def in_tree_driver_is_removed(self, name):
        record = self.nodes[name]
        record.gave_up_its_driver |= record.has_in_tree_driver
        record.has_in_tree_driver = False

    def plugin_is_taken(self, name):
        self.nodes[name].job_lost_its_plugin = bool(self.world.machines[name].user)

    def service_is_taken(self, name):
        """The manager stops the node's plugin, or unloads its driver."""
        node = self.world["nodes"][name]
        for_an_upgrade = self.spec and (is_tainted(node) or should_serve(self.spec, node))
        is_seen_to_work = self.world.reports_devices(name) or not self.world.plugins(name)
        works = is_seen_to_work and group_of(node) in self.has_served and self.serves_fully(name)
        if for_an_upgrade and works:
            self.nodes[name].gave_up_its_driver = True

    def is_a_trial(self, name, revision):
        record = self.nodes[name]
        if not (revision and record.gave_up_its_driver) or self.is_proven(revision, name):
            return False
        driver, plugin = record.served_with or (None, None)
        return revision not in ((driver, plugin), (driver, ANY_PLUGIN))

    def node_tries(self, name, revision):
        record, trial = self.nodes[name], self.nodes[name].trial
        if not self.is_a_trial(name, revision):
            if trial and trial.went_wrong and record.is_steady and name in self.canaries():
                self.failed[trial.revision] = trial.attempt, name
            record.trial = None
        elif trial and trial.revision[0] == revision[0]:
            trial.revision = revision
        else:
            record.trial = Trial(revision, self.attempt)

    def node_meets_a_fault(self, name):
        record = self.nodes[name]
        if record.trial:
            record.trial.went_wrong = True
        if record.upgrade:
            record.upgrade.met_a_fault = True
        is_taken_back = self.abort and name not in self.abort.under_way
        if is_taken_back and record.gave_up_its_driver and record.is_steady:
            self.abort.failed_on = self.abort.failed_on or name

    def look_at(self, name):
        """Note what the node shows now."""
        node, record, spec = self.world["nodes"][name], self.nodes[name], self.spec
        if record.gave_up_its_driver and not (spec and is_selected(spec, node)):
            self.excuse(name)
        revision, upgrading = self.world.revision_on(name), is_tainted(node)
        serves_fully = self.serves_fully(name)
        record.is_steady &= upgrading or serves_fully
        record.job_lost_its_plugin &= bool(self.world.machines[name].user)
        if not self.serves(name):
            return
        record.is_owed_a_driver = record.was_failing = record.was_dead = False
        if self.abort and upgrading and spec and revision != self.in_spec(name):
            self.abort.passed = True
        checks = upgrading and spec and "healthCheck" in spec["upgradePolicy"]
        unchecked = checks and self.world.machines[name].checked != revision
        if serves_fully and not unchecked:
            self.proven[group_of(node)].add(revision)
            if record.trial and record.trial.revision in (revision, (revision[0], ANY_PLUGIN)):
                record.trial, self.lost_canaries = None, []
        if not upgrading and (serves_fully or not record.trial):
            record.served_with = revision
            self.excuse(name)

    # What the manager says.

    def status_is_written(self, module):
        rollout = rollout_of(module)
        admitted = {name for name in self.world["nodes"] if self.is_admitted(name)}
        admitted |= {each["node"] for each in rollout.get("nodes", ())}
        if not rollout.get("aborted"):
            self.abort = None
        elif self.abort is None:
            self.abort = Stop(self.attempt, admitted)
        if not rollout.get("failure"):
            self.failure = None
        elif self.failure is None:
            self.failure = Stop(self.attempt, admitted)

    def all_is_quiet(self):
        self.lost, spec = set(), self.spec
        reason = spec and condition(self.module, "Ready").get("reason")
        self.was_at_rest = reason == "AllNodesReady"
        for name, node in self.world["nodes"].items():
            self.look_at(name)
            record, wanted = self.nodes[name], bool(spec) and should_serve(spec, node)
            record.was_dead = name in self.world.dead_nodes and bool(self.world.plugins(name))
            record.was_leaving = is_marked_for_removal(node)
            record.was_failing = wanted and not self.serves(name)
            record.was_settled = wanted and self.serves(name) and not self.is_admitted(name)
            if record.was_settled:
                record.most_devices = max(record.most_devices, self.world.devices_on(name))
            if record.was_settled and self.serves_fully(name):
                record.is_steady, record.counted_with = True, self.world.revision_on(name)
                self.has_served.add(group_of(node))
                if self.was_at_rest:
                    self.known_good.add(group_of(node))
