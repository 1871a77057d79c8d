"""Sees each write of the manager's and each step of a kubelet, and has them judged.

The promises and the invariants go by the world and by what is public. They import none of the
rules, and read none of the manager's own annotations.
"""

from kmm import labels
from tests.model import promises
from tests.model.evidence import ANY_PLUGIN, Evidence
from tests.model.invariants import Invariants
from tests.model.kube_controllers import belongs_on, daemon_set_of, keeps
from tests.model.objects import (
    entries_of,
    has_rollouts,
    is_deleting,
    is_tainted,
    labels_of,
    owner_of,
    release_of,
    strategy_of,
)
from tests.model.world import needs_driver


class Referee:
    def __init__(self, world):
        self.world = world
        self.seen = Evidence(world)
        self.invariants = Invariants(world, self.seen)
        self.judges_rollouts = False
        """After the user has moved the nodes, not before the Module has been at rest again."""

    def _judge(self, checks, *about):
        if not (self.judges_rollouts and self.seen.spec):
            checks = [each for each in checks if each.promise not in promises.OF_ROLLOUTS]
        promises.judge(checks, self.seen, *about)

    # What users do.

    def module_is_created(self):
        self.seen.module_is_created()
        self.invariants.trust_anything()
        self.judges_rollouts = has_rollouts(self.seen.spec)

    def module_is_edited(self, tries_again):
        self.seen.something_happens()
        if tries_again:
            self.seen.tries_again()
        if self.seen.spec and not has_rollouts(self.seen.spec):
            self.judges_rollouts = False
            self.seen.known_good.clear()

    def records_are_lost(self, kinds, annotated):
        self.seen.records_are_lost(kinds, annotated)
        # With the revisions and more gone, nothing need say that the Module has ever served.
        if kinds > {"controllerrevisions"}:
            self.invariants.trust_anything()

    # What the manager does.

    def before_write(self, plural, old, new):
        """`old` is None for a creation, and `new` for a deletion."""
        for name in self._plugins_stopped_by(plural, old, new):
            in_place = plural == "daemonsets" and new and belongs_on(new, self.world["nodes"][name])
            if in_place and strategy_of(self.seen.module["spec"]) != "Rolling":
                self._judge(promises.WHEN_SERVICE_IS_TAKEN, name, promises.REPLACED_PLUGIN)
            else:
                self._service_is_taken(name, "plugin")
            self.seen.plugin_is_taken(name)
        self.invariants.before_write(plural, old, new)
        name = (old or new)["metadata"]["name"]
        if plural == "nodes" and is_tainted(new) and not is_tainted(old):
            self._judge(promises.WHEN_AN_UPGRADE_BEGINS, name)
            self.seen.upgrade_begins(name)
        elif plural == "nodes" and is_tainted(old) and not is_tainted(new):
            self.seen.upgrade_ends(name)
        elif plural == "pods" and name.startswith("job-") and not is_deleting(old):
            self._judge(promises.WHEN_A_JOB_IS_EVICTED, old["spec"]["nodeName"])
        elif plural == "nodemodulesconfigs" and name in self.world["nodes"]:
            self._config_is_written(name, old, new)
        elif plural == "modules" and name == "gpu" and new:
            for node in self.world["nodes"]:
                self._judge(promises.WHEN_THE_STATUS_IS_WRITTEN, node, new)
            self.seen.status_is_written(new)

    def _plugins_stopped_by(self, plural, old, new):
        """Return the nodes on which this write ends a plugin that would have run on."""
        world = self.world
        if old is None or plural not in ("nodes", "daemonsets", "pods"):
            return []
        name, uid = old["metadata"]["name"], old["metadata"]["uid"]
        here = name if plural == "nodes" else old["spec"].get("nodeName")
        stopped = []
        for node_name in world["nodes"] if plural == "daemonsets" else {here} & set(world["nodes"]):
            for pod in world.plugins(node_name):
                stored = world["pods"].get(pod["metadata"]["name"])
                node, daemon_set = world["nodes"][node_name], daemon_set_of(world, pod)
                if not stored or is_deleting(stored) or not keeps(daemon_set, pod, node):
                    continue
                if plural == "nodes":
                    stays = keeps(daemon_set, pod, new)
                elif plural == "daemonsets":
                    stays = owner_of(pod)["uid"] != uid or keeps(new, pod, node)
                else:
                    stays = pod["metadata"]["uid"] != uid or bool(new and not is_deleting(new))
                stopped += [] if stays else [node_name]
        return stopped

    def _config_is_written(self, name, old, new):
        before, after = (entries_of(config, "spec").get("gpu") for config in (old, new))
        if after and after != before:
            self._judge(promises.WHEN_A_DRIVER_IS_ASSIGNED, name, release_of(after))
        machine, recorded = self.world.machines[name], entries_of(new, "status")
        for module, entry in list(machine.forgotten.items()):
            if recorded.get(entry["name"]) == entry["config"]["containerImage"]:
                machine.loaded[module] = machine.forgotten.pop(module)

    def _service_is_taken(self, name, what):
        record = self.seen.nodes[name]
        if step := record.repair:
            self._judge(promises.WHEN_A_REPAIR_BEGINS, name, step)
            record.repairs, record.repair = (*record.repairs, step), None
        self._judge(promises.WHEN_SERVICE_IS_TAKEN, name, what)
        self.seen.service_is_taken(name)

    # What the kubelets do.

    def load_begins(self, name, release, removes_in_tree_driver):
        if removes_in_tree_driver:
            self.seen.in_tree_driver_is_removed(name)
        self._tries(name, (release, ANY_PLUGIN))
        self.invariants.check_gate(name, release)

    def plugin_starts(self, name, pod):
        # After a boot the kubelet starts the old Pod, before the driver is back.
        has_driver = self.world.machines[name].driver or not needs_driver(pod)
        if labels_of(pod)[labels.MODULE_NAME] == "gpu" and has_driver:
            revision = self.world.revision_on(name)
            self.seen.nodes[name].job_lost_its_plugin = False
            self._judge(promises.WHEN_A_PLUGIN_STARTS, name, revision)
            if not self._is_updated_in_place(name, revision):
                self._tries(name, revision)
        self.invariants.plugin_starts(name, pod)

    def _is_updated_in_place(self, name, revision):
        """Unless the strategy is Rolling, only a kernel module's trial is also its plugin's."""
        seen, driver = self.seen, revision[0]
        if seen.spec is None or strategy_of(seen.spec) == "Rolling" or seen.nodes[name].trial:
            return False
        return driver is None or not is_tainted(self.world["nodes"][name])

    def _tries(self, name, revision):
        self._judge(promises.WHEN_A_REVISION_IS_TRIED, name, revision)
        self.seen.node_tries(name, revision)

    def plugin_stops(self):
        self.invariants.plugin_stops()

    def unload_begins(self, name, entry, refused):
        if entry["name"] == "gpu":
            self._service_is_taken(name, "kernel module")
        if upgrade := self.seen.nodes[name].upgrade:
            upgrade.unload_refused |= refused
            upgrade.unloaded |= entry["name"] == "gpu" and not refused
        self.invariants.unload_begins(name, entry)

    def has_run(self, name, what, failed):
        if failed:
            self.seen.node_meets_a_fault(name)
        else:
            self.invariants.has_worked(what)

    def after_step(self, name):
        self.seen.look_at(name)

    # When nothing is left to do but wait.

    def all_is_quiet(self):
        module, spec = self.seen.module, self.seen.spec
        for name in self.world["nodes"]:
            self.seen.look_at(name)
            self._judge(promises.OF_QUIET_JOBS, name)
            if spec:
                self._judge(promises.WHEN_ALL_IS_QUIET, name)
                self._judge(promises.OF_A_QUIET_STATUS, name, module)
        self.invariants.status_is_true()
        self.seen.all_is_quiet()
        if spec and not has_rollouts(spec):
            self.seen.known_good.clear()
        elif self.seen.was_at_rest:
            self.judges_rollouts = True
