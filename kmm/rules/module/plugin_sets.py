"""Which DaemonSet runs which revision of a Module's plugin.

A node picks one of the Module's DaemonSets by its label `version-schedule-pod`. The label's value
is normally the Module's version. When a rollout needs a second DaemonSet for the same version,
that one selects the version followed by the plugin's hash.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from informers.resource import Key
from kmm import labels
from kmm.api.core import DaemonSet, Pod
from kmm.api.revision import Snapshot
from kmm.rules import pods
from kmm.rules.lazy import lazy
from kmm.rules.module.revisions import PluginRevision, id_of, plugin_run_by, version_run_by

# The API server counts the edits of a DaemonSet's template, and its Pods say which they are of.
_SET_GENERATION = "deprecated.daemonset.template.generation"
_POD_GENERATION = "pod-template-generation"


class Slot(NamedTuple):
    """What tells a Module's DaemonSets, and their Pods, apart."""

    role: labels.Role | None
    schedule: str
    """The value of the label version-schedule-pod, or empty for none."""


def slot_of(obj: DaemonSet | Pod) -> Slot:
    return Slot(pods.role_of(obj.metadata), pods.version_of(obj.metadata))


def seniority(daemon_set: DaemonSet) -> tuple[bool, str, str]:
    meta = daemon_set.metadata
    return meta.deleting, meta.creation_timestamp or "", meta.name


@dataclass(frozen=True)
class PluginSets:
    module: Key
    current: Snapshot
    snapshots: tuple[Snapshot, ...]
    daemon_sets: tuple[DaemonSet, ...]
    never_updated: bool = False
    """Every plugin gets a DaemonSet of its own."""

    @lazy
    def run(self) -> frozenset[PluginRevision | None]:
        return frozenset(plugin for _, plugin in self._oldest_first)

    @lazy
    def _oldest_first(self) -> list[tuple[DaemonSet, PluginRevision | None]]:
        return [(each, plugin_run_by(each)) for each in sorted(self.daemon_sets, key=seniority)]

    @lazy
    def stored(self) -> dict[PluginRevision, Snapshot]:
        """The plugins whose spec is known."""
        known = (*reversed(self.snapshots), self.current)
        return {plugin: each for each in known if (plugin := id_of(each).plugin)}

    @lazy
    def unidentified(self) -> list[DaemonSet]:
        """The DaemonSets that do not say yet which revision they run."""
        return [each for each, plugin in self._oldest_first if plugin is None]

    def running(self, plugin: PluginRevision | None) -> DaemonSet | None:
        return next((each for each, runs in self._oldest_first if runs and runs == plugin), None)

    def is_about_to_replace(self, pod: Pod) -> bool:
        """Whether its DaemonSet has been updated in place since the Pod was made."""
        made_from, owner = pod.metadata.labels.get(_POD_GENERATION), pod.metadata.controller
        ours = (s.metadata for s in self.daemon_sets if owner and s.metadata.uid == owner.uid)
        is_older = any(each.annotations.get(_SET_GENERATION) != made_from for each in ours)
        return is_older and not self.never_updated

    def spec_of(self, plugin: PluginRevision) -> Snapshot | None:
        """Return a plugin's spec. A lost one is found again if an edit changed only the version."""
        if plugin in self.stored:
            return self.stored[plugin]
        versioned = (
            replace(each, container=replace(each.container, version=plugin.version))
            for each in self.stored.values()
        )
        return next((each for each in versioned if id_of(each).plugin == plugin), None)

    def is_lost(self, plugin: PluginRevision | None) -> bool:
        """Whether a plugin has no DaemonSet, and no spec to make one from."""
        return plugin is not None and not (self.running(plugin) or self.spec_of(plugin))

    def slot_for_revision(self, plugin: PluginRevision) -> Slot:
        """In a rollout: return the slot of the DaemonSet that runs, or will run, the plugin."""
        if existing := self.running(plugin):
            return slot_of(existing)
        plain = Slot(plugin.role, plugin.version)
        rivals = [each for each in self.stored if (each.role, each.version) == plain]
        # If it could be confused with another revision, both may have lost their DaemonSets.
        is_the_one = rivals == [plugin] or (
            plugin == id_of(self.current).plugin and not self.never_updated
        )
        taken = set(map(slot_of, self.daemon_sets))
        if is_the_one and plain not in taken:
            return plain
        # A DaemonSet that was updated in place keeps the slot of the plugin that it first ran.
        spares = (f"{plugin.version[:48]}-{number}" for number in itertools.count(2))
        prefixes = itertools.chain([plugin.version[:52]], spares)
        slots = (Slot(plugin.role, f"{each}-{plugin.spec_hash}".lstrip("-")) for each in prefixes)
        occupied = taken - set(map(slot_of, self.unidentified))
        return next(each for each in slots if each not in occupied)

    def slot_for_version(self, role: labels.Role | None, version: str, kept: str | None) -> Slot:
        """Under the other strategies: return the slot of the one DaemonSet for a version.

        A rollout may have left several. A node then stays with the one that it keeps, if any.
        """
        # Only its annotation says which version a rollout's further DaemonSet runs.
        may_be_of_version = not version or (kept or "").startswith(f"{version[:48]}-")
        if kept and may_be_of_version and Slot(role, kept) in map(slot_of, self.unidentified):
            return Slot(role, kept)
        spec_plugin = id_of(self.current).plugin if len(self.daemon_sets) > 1 else None
        candidates = [
            (slot_of(each), runs)
            for each, runs in self._oldest_first
            if pods.role_of(each.metadata) == role and version_run_by(each) == version
        ]
        candidates.sort(key=lambda each: (each[0].schedule != kept, each[1] != spec_plugin))
        return candidates[0][0] if candidates else Slot(role, version)

    def selected_by(self, have: dict[str, str]) -> PluginRevision | None:
        """Return the plugin that a node's labels start."""
        return next((runs for each, runs in self._oldest_first if pods.runs_on(each, have)), None)

    def of_version(self, version: str, schedule: str) -> PluginRevision | None:
        """Return the plugin of a version's DaemonSet. Of several, that with the schedule wins."""
        found = [(each, runs) for each, runs in self._oldest_first if runs]
        found.sort(key=lambda each: pods.version_of(each[0].metadata) != schedule)
        return next((runs for _, runs in found if runs.version == version), None)

    def dra_driver(self, plugin: PluginRevision | None) -> str:
        """Return the name under which a plugin registers, if it is a DRA driver."""
        if plugin and (snapshot := self.spec_of(plugin)):
            return snapshot.dra.driver_name if snapshot.dra else ""
        existing = self.running(plugin)
        annotations = existing.spec.template.metadata.annotations if existing else {}
        return annotations.get(labels.DRA_DRIVER, "")
