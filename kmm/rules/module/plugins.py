"""Which DaemonSets a Module's plugin needs, and when one may be changed or deleted.

A plugin's Pods start and stop by the labels of their nodes, which the rules for one node decide.
Nothing done to a DaemonSet may get ahead of those labels.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass

from msgspec.structs import replace

from kmm import labels
from kmm.api.core import DaemonSet, Node, Pod
from kmm.api.revision import Snapshot
from kmm.rules import pods
from kmm.rules.module.plugin_sets import Slot, seniority, slot_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import PluginRevision, id_of, version_run_by

DEFAULT_HEALTH_PORT = 51515
FOREGROUND_DELETION = "foregroundDeletion"


@dataclass(frozen=True, slots=True)
class InUse:
    """What a Module's nodes run or are asked to."""

    versions: Set[str] = frozenset()
    loaded_versions: Set[str] = frozenset()
    plugins: Set[PluginRevision] = frozenset()
    """In a rollout. It includes what the upgrading nodes would go back to."""
    on_old_drivers: Set[PluginRevision] = frozenset()
    """Those of them that some node runs on another kernel module than the spec's."""
    kept: Set[tuple[Slot, PluginRevision | None]] = frozenset()
    """The DaemonSets that nodes keep for the users of their devices, and what those ran."""


@dataclass(frozen=True, slots=True)
class NeededSet:
    snapshot: Snapshot
    """The revision whose plugin it runs."""
    schedule: str
    """The value of the label version-schedule-pod that it selects."""
    existing: DaemonSet | None


@dataclass(frozen=True, slots=True)
class DaemonSetPlan:
    needed: list[NeededSet]
    """To create, or to keep up to date."""
    retired: list[DaemonSet]
    """To delete once they are idle."""
    twins: list[DaemonSet]
    """Each runs a second plugin beside an older DaemonSet's, so no label will empty it."""


def plan_daemon_sets(
    module: ResolvedModule, role: labels.Role, have: Iterable[DaemonSet], in_use: InUse
) -> DaemonSetPlan:
    oldest: dict[Slot, DaemonSet] = {}
    twins = []
    for each in sorted(have, key=seniority):
        if oldest.setdefault(slot_of(each), each) is not each and not each.metadata.deleting:
            twins.append(each)
    choose = _for_revisions if module.rolling else _for_versions
    needed, kept = choose(module, role, oldest, in_use)
    # A foreground deletion takes the DaemonSets first. Without a plugin, no user could terminate.
    wanted = {each.schedule for each in needed}
    for slot in sorted({slot for slot, _ in in_use.kept if slot.role == role}):
        ran = [plugin for each, plugin in in_use.kept if each == slot]
        snapshot, existing = restorable(module, slot, ran), oldest.get(slot)
        if snapshot and _is_gone(existing) and slot.schedule not in wanted:
            needed.append(NeededSet(snapshot, slot.schedule, existing))
    if module.frozen:
        # An invalid spec changes no DaemonSet, but one that has gone is made again.
        return DaemonSetPlan([each for each in needed if _is_gone(each.existing)], [], [])
    retired = [s for slot, s in oldest.items() if slot not in kept and not s.metadata.deleting]
    return DaemonSetPlan(needed, retired, twins)


def waits_for_its_pods(daemon_set: DaemonSet) -> bool:
    """Whether it is deleted in the foreground. A node that is down prolongs that without end."""
    return daemon_set.metadata.deleting and FOREGROUND_DELETION in daemon_set.metadata.finalizers


def _is_gone(daemon_set: DaemonSet | None) -> bool:
    return daemon_set is None or waits_for_its_pods(daemon_set)


def restorable(
    module: ResolvedModule, slot: Slot, ran: Collection[PluginRevision | None] = ()
) -> Snapshot | None:
    """Return the spec from which a DaemonSet that has gone is made again for its users."""
    stored = module.plugin_sets.stored.items() if module.module else ()
    fitting = [(plugin, snapshot) for plugin, snapshot in stored if plugin.role == slot.role]
    passed = [each.revision.plugin for each in module.findings if each.passed]

    def likelihood(each: tuple[PluginRevision, Snapshot]) -> tuple[bool, ...]:
        plugin, snapshot = each
        return (
            slot.schedule.endswith(plugin.spec_hash),
            plugin.version == slot.schedule,
            plugin in ran,
            plugin in passed[:1],
            snapshot == module.snapshot,
        )

    return max(fitting, key=likelihood)[1] if fitting else None


def _for_revisions(
    module: ResolvedModule, role: labels.Role, have: dict[Slot, DaemonSet], in_use: InUse
) -> tuple[list[NeededSet], set[Slot]]:
    """In a rollout, each revision has its DaemonSet, so a new Pod gets its node's plugin."""
    sets = module.plugin_sets
    named = {module.revision_id.plugin, *in_use.plugins}
    plugins = [each for each in named if each and each.role == role]
    slots = {each: sets.slot_for_revision(each) for each in plugins}
    if (
        (spec := module.revision_id.plugin)
        and spec in slots
        and (old := _updated_in_place(module, in_use))
    ):
        slots.pop(old, None)
        slots[spec] = sets.slot_for_revision(old)
    needed = [
        NeededSet(snapshot, slot.schedule, have.get(slot))
        for plugin, slot in sorted(slots.items(), key=lambda each: each[1].schedule)
        if (snapshot := sets.spec_of(plugin))
    ]
    return needed, set(slots.values())


def _updated_in_place(module: ResolvedModule, in_use: InUse) -> PluginRevision | None:
    """Return the plugin whose DaemonSet takes the spec's, after an edit of the plugin alone."""
    sets, spec = module.plugin_sets, module.revision_id.plugin
    if spec is None or module.rolls_plugin or module.stopped or sets.running(spec):
        return None
    alike = [each for each in sets.run if each and each.role == spec.role]
    # A new plugin never runs on the kernel module that its edit replaces.
    if not in_use.on_old_drivers.isdisjoint(alike):
        return None
    return min(alike, key=lambda each: (each not in in_use.plugins, each.spec_hash), default=None)


def _for_versions(
    module: ResolvedModule, role: labels.Role, have: dict[Slot, DaemonSet], in_use: InUse
) -> tuple[list[NeededSet], set[Slot]]:
    """Otherwise each version has one, and the spec's is updated in place."""
    latest = _last_in_force(module) if module.frozen else module.snapshot
    current = latest.container.version
    if module.gone or not _has_plugin(latest, role, current):
        return [], set()
    slot = module.plugin_sets.slot_for_version(role, current, None)
    needed = [NeededSet(latest, slot.schedule, have.get(slot))]
    earlier = {*in_use.versions, *in_use.loaded_versions} - {"", current} if current else set()
    kept = {s: version for s, each in have.items() if (version := version_run_by(each)) in earlier}
    # An earlier version's DaemonSet is only ever restored: an update would restart its Pods.
    for version in sorted(earlier.intersection(in_use.loaded_versions).difference(kept.values())):
        snapshots = (each for each in module.snapshots if _has_plugin(each, role, version))
        # If that version had no plugin of this role, its nodes get the spec's.
        stand_in = replace(latest, container=replace(latest.container, version=version))
        needed.append(NeededSet(next(snapshots, stand_in), version, None))
    return needed, {slot, *kept}


def _last_in_force(module: ResolvedModule) -> Snapshot:
    """The invalid spec may be what ended a rollout, whose nodes went back from what failed."""
    for each in module.snapshots:
        finding = module.ledger.latest_anywhere(id_of(each))
        if finding is None or finding.passed:
            return each
    return module.snapshots[0] if module.snapshots else module.snapshot


def _has_plugin(snapshot: Snapshot, role: labels.Role | None, version: str) -> bool:
    plugin = id_of(snapshot).plugin
    return plugin is not None and (plugin.role, plugin.version) == (role, version)


def identify(
    module: ResolvedModule, daemon_set: DaemonSet, was_made_from: Callable[[Snapshot], bool]
) -> PluginRevision:
    """Work out which revision a DaemonSet runs that does not say so."""
    role, version = slot_of(daemon_set)
    assert role is not None
    # A rollout's further DaemonSet selects its plugin's hash, where the first has the version.
    for plugin in module.plugin_sets.stored:
        if plugin.role == role and version.endswith(plugin.spec_hash):
            return plugin
    candidates = [s for s in (module.snapshot, *module.snapshots) if _has_plugin(s, role, version)]
    # If we wrote it and nothing fits, the spec was edited while no manager ran.
    ours = labels.APPLIED in daemon_set.metadata.annotations
    guesses = (each for each in candidates if not (ours and each == module.snapshot))
    found = next(itertools.chain(filter(was_made_from, candidates), guesses), None)
    return (found and id_of(found).plugin) or PluginRevision(role, version, "unknown")


def health_port(
    module: ResolvedModule, existing: DaemonSet | None, others: Iterable[ResolvedModule]
) -> int:
    """Pick the host port of a DRA driver's liveness probe. A DaemonSet never changes its own."""
    own = (each for each in module.daemon_sets if pods.role_of(each.metadata) == "dra")
    if ours := existing or next(own, None):
        return _port_of(ours)
    selector = module.spec.selector
    taken = {
        _port_of(each)
        for other in others
        # Selectors that give one label different values never meet on a node.
        if all(selector.get(label, value) == value for label, value in other.spec.selector.items())
        for each in other.daemon_sets
        if pods.role_of(each.metadata) == "dra"
    }
    return next(port for port in itertools.count(DEFAULT_HEALTH_PORT) if port not in taken)


def _port_of(daemon_set: DaemonSet) -> int:
    port = daemon_set.metadata.annotations.get(labels.HEALTH_PORT, "")
    return int(port) if port.isdecimal() else DEFAULT_HEALTH_PORT


def is_idle(
    daemon_set: DaemonSet, module_pods: Iterable[Pod], nodes: Collection[Node], *, in_use: bool
) -> bool:
    """Whether deleting a DaemonSet takes nothing from anybody.

    `in_use` says that some node keeps its plugin for the users of its devices.
    """
    if not follows_our_labels(daemon_set):
        return not in_use
    # A DaemonSet leaves its Pod on a deleted node to the Pod collector, which takes a minute.
    places = {"", *(node.metadata.name for node in nodes)}
    owners = (pod.metadata.controller for pod in module_pods if pod.spec.node_name in places)
    if any(owner and owner.uid == daemon_set.metadata.uid for owner in owners):
        return False
    return not any(pods.runs_on(daemon_set, node.metadata.labels) for node in nodes)


def follows_our_labels(daemon_set: DaemonSet) -> bool:
    """The Go operator's DaemonSet for a Module without a loader does not."""
    module, role = pods.module_of(daemon_set.metadata), pods.role_of(daemon_set.metadata)
    selector = daemon_set.spec.template.spec.node_selector
    targeted = role is not None and labels.plugin_target(*module, role) in selector
    return targeted or labels.ready(*module) in selector
