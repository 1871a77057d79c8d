"""One Module's nodes, kept summed up.

It is why a node's event costs the same in any cluster: the node reconciler files one result, and
the Module's reconcilers read totals.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Generic, NamedTuple, TypeVar

from informers.resource import Key
from kmm import labels
from kmm.api.images import ImageSpec
from kmm.api.module import NodeFaults
from kmm.rules import taints
from kmm.rules.module.ledger import Group, group_of
from kmm.rules.module.plugin_sets import Slot
from kmm.rules.module.revisions import (
    PluginRevision,
    RevisionId,
    same_driver,
    same_revision,
)
from kmm.rules.node.assignment import Purpose
from kmm.rules.node.health import Vitals
from kmm.rules.node.model import NodePlan
from kmm.rules.rollout.baseline import NOT_COMING_UP
from kmm.rules.rollout.outbreaks import Suspicion, suspicion_of
from kmm.rules.rollout.pending import Pending, PendingNodes, Urgency
from kmm.rules.rollout.snapshot import NodeSnapshot
from kmm.rules.rollout.turns import reloads
from kmm.rules.states import OWN_FAULTS, PLUGIN_STOPPING, Reason, State

G = TypeVar("G", bound=Hashable)
_PASSED_OVER = (State.SKIPPED, State.OPTED_OUT, State.WAITING_FOR_OWNER, State.SHARED_DRIVER)
_SYMPTOMS = (State.LOAD_FAILED, State.PLUGIN_FAILED, State.WAITING_FOR_DEVICES)
_ONLY_AT_BOOT = (State.SKIPPED, State.WAITING_FOR_HOLDERS)


class Trait(IntEnum):
    """A node is in any number of these."""

    ELIGIBLE = auto()
    ASSIGNED = auto()
    """It has been given a kernel module or a plugin."""
    WANTED = auto()
    AVAILABLE = auto()
    """It has loaded the kernel module that it wants."""
    OUTDATED = auto()
    SKIPPED = auto()
    """It is outdated, and a rollout cannot start on it now."""
    UPGRADING = auto()
    """It has an upgrade, or is just being given one."""
    ROLLING_BACK = auto()
    AWAITS_BOOT = auto()
    """It needs a canary's proof, and can only move when it boots."""
    HAS_SERVED = auto()
    """It is healthy, or must once have been."""
    WAITS_FOR_PODS = auto()
    """Its next step depends on Pods that no watch has."""
    KEEPS_TOLERATIONS = auto()
    """It needs a toleration that the spec has lost, for the users of its devices."""
    DESELECTED_BY_EDIT = auto()
    PAUSED = auto()
    REMOVAL_HELD = auto()
    FAULTY = auto()
    UNHEALTHY = auto()
    """Its fault has outlasted the deadline."""
    OWN_FAULT = auto()
    """And it came under a revision that works elsewhere."""
    UNVISITED = auto()
    """The node reconciler has not got to it since the manager started."""


class NodeResult(NamedTuple):
    node_key: Hashable = None
    """The `ResolvedModule.node_key` that it was planned for."""
    reason: Reason = Reason(State.NOT_SELECTED)
    traits: tuple[Trait, ...] = ()
    versions: tuple[str, ...] = ()
    """The versions that the node runs or is asked to."""
    served: tuple[str, ...] = ()
    """The version that it has loaded."""
    drivers: tuple[str, ...] = ()
    plugins: tuple[PluginRevision, ...] = ()
    serves_with: tuple[tuple[Group, RevisionId], ...] = ()
    """Set if it is evidence that a revision works."""
    outdated_in: tuple[Group, ...] = ()
    on_old_driver: tuple[PluginRevision, ...] = ()
    """Its plugins, unless it has only the spec's kernel module."""
    kept: tuple[tuple[Slot, PluginRevision | None], ...] = ()
    new_resources: tuple[tuple[str, ...], ...] = ()
    """What the node has begun to offer, and is not yet known to be the device plugin's."""
    faults: tuple[tuple[Group, Suspicion], ...] = ()
    digests: tuple[tuple[Group, str, str], ...] = ()
    """The image that it has loaded, and that one's digest."""
    images: tuple[ImageSpec, ...] = ()
    pending: Pending | None = None
    waiting_for: str = ""
    """What holds its upgrade up."""
    blocked: bool = False
    """That is a Pod which is not on its way out."""
    write_failure: str = ""
    was_healthy: bool = False
    """It has been healthy since the manager started, so any work on it restores a service."""
    vitals: Vitals = Vitals()
    reconciled_state: State | None = None
    """The state that the node reconciler last acted on. A sweep may be ahead of it."""

    @property
    def shown(self) -> Reason:
        return Reason(State.WRITE_FAILED, self.write_failure) if self.write_failure else self.reason

    def says_the_same(self, other: "NodeResult") -> bool:
        """Whether they differ only in what no reader of the summary looks at."""
        alike = other._replace(
            node_key=self.node_key, vitals=self.vitals, reconciled_state=self.reconciled_state
        )
        return self == alike and self.vitals.own_fault == other.vitals.own_fault

    @property
    def has_own_fault(self) -> bool:
        """Whether what is shown is no edit's doing, and so holds no release up."""
        state = self.shown.state
        if Trait.OWN_FAULT in self.traits and Trait.UPGRADING in self.traits:
            # It cannot fail the new revision, so its deadline and its way back tell nothing.
            is_going_back = Trait.ROLLING_BACK in self.traits and state is not State.NEEDS_REBOOT
            return is_going_back or state in (*OWN_FAULTS, *NOT_COMING_UP)
        return state in OWN_FAULTS or bool(self.vitals.own_fault and state in _SYMPTOMS)


class NodesBy(dict[G, set[str]], Generic[G]):
    """Node names by some property; a value with no nodes is absent."""

    def count(self, key: G) -> int:
        return len(self.get(key, ()))

    def move(self, node: str, old: tuple[G, ...], new: tuple[G, ...]) -> None:
        if old == new:
            return
        for key in set(old).difference(new):
            self[key].remove(node)
            if not self[key]:
                del self[key]
        for key in new:
            self.setdefault(key, set()).add(node)


@dataclass
class ModuleSummary:
    results: dict[str, NodeResult] = field(default_factory=dict)
    reasons: NodesBy[Reason] = field(default_factory=NodesBy)
    traits: NodesBy[Trait] = field(default_factory=NodesBy)
    versions: NodesBy[str] = field(default_factory=NodesBy)
    served: NodesBy[str] = field(default_factory=NodesBy)
    drivers: NodesBy[str] = field(default_factory=NodesBy)
    plugins: NodesBy[PluginRevision] = field(default_factory=NodesBy)
    serving: NodesBy[tuple[Group, RevisionId]] = field(default_factory=NodesBy)
    outdated: NodesBy[Group] = field(default_factory=NodesBy)
    on_old_driver: NodesBy[PluginRevision] = field(default_factory=NodesBy)
    kept: NodesBy[tuple[Slot, PluginRevision | None]] = field(default_factory=NodesBy)
    new_resources: NodesBy[tuple[str, ...]] = field(default_factory=NodesBy)
    faults: NodesBy[tuple[Group, Suspicion]] = field(default_factory=NodesBy)
    digests: NodesBy[tuple[Group, str, str]] = field(default_factory=NodesBy)
    pending: PendingNodes = field(default_factory=PendingNodes)
    _image_users: NodesBy[tuple[str, ...]] = field(default_factory=NodesBy)

    def images(self) -> list[ImageSpec]:
        """Return each image that the nodes need, once for each kernel and architecture."""
        return [
            next(each for each in self.results[next(iter(nodes))].images if _id(each) == image)
            for image, nodes in sorted(self._image_users.items())
        ]

    def image_ids(self) -> set[tuple[str, ...]]:
        return set(self._image_users)

    def may_have_holders(self) -> bool:
        """A sweep knows no users without a claim. Only the node's own pass looks for those."""
        stopping = (self.results[name] for name in self.reasons.get(PLUGIN_STOPPING, ()))
        is_unread = any(each.reconciled_state is not State.STOPPING_PLUGIN for each in stopping)
        return is_unread or any(each.state is State.WAITING_FOR_HOLDERS for each in self.reasons)

    def own_faults(self) -> set[str]:
        faulty = self.traits.get(Trait.FAULTY, ())
        return {name for name in faulty if self.results[name].has_own_fault}

    def node_faults(self) -> NodeFaults | None:
        """A broken node counts also while it shows another state, say in a drain or a cordon."""
        shown = self.own_faults()
        faulty = shown.union(self.traits.get(Trait.OWN_FAULT, ()))
        failed = sum(self.results[name].shown.state.failed for name in shown)
        healthy = self.reasons.count(Reason(State.READY))
        return NodeFaults(len(faulty), failed, healthy) if faulty else None

    def file(self, node: str, result: NodeResult | None) -> None:
        before = self.results.pop(node, None)
        if result:
            self.results[node] = result
        self.reasons.move(
            node, (before.shown,) if before else (), (result.shown,) if result else ()
        )
        old, new = before or NodeResult(), result or NodeResult()
        self.traits.move(node, old.traits, new.traits)
        self.versions.move(node, old.versions, new.versions)
        self.served.move(node, old.served, new.served)
        self.drivers.move(node, old.drivers, new.drivers)
        self.plugins.move(node, old.plugins, new.plugins)
        self.serving.move(node, old.serves_with, new.serves_with)
        self.outdated.move(node, old.outdated_in, new.outdated_in)
        self.on_old_driver.move(node, old.on_old_driver, new.on_old_driver)
        self.kept.move(node, old.kept, new.kept)
        self.new_resources.move(node, old.new_resources, new.new_resources)
        self.faults.move(node, old.faults, new.faults)
        self.digests.move(node, old.digests, new.digests)
        if old.pending != new.pending:
            self.pending.file(node, new.pending)
        if old.images != new.images:
            self._image_users.move(node, tuple(map(_id, old.images)), tuple(map(_id, new.images)))


def concerns(snapshot: NodeSnapshot, key: Key) -> bool:
    """Whether the node belongs in the Module's summary."""
    plan = snapshot.plan(key)
    lingers = plan.loaded is not None and not snapshot.resolve(key).gone
    waits = plan.state is State.WAITING_FOR_DEPENDENCY
    return key in snapshot.traces or plan.selected or lingers or waits


def result_of(snapshot: NodeSnapshot, key: Key) -> NodeResult:
    module, node, plan = snapshot.resolve(key), snapshot.node, snapshot.plan(key)
    view, decision, group = snapshot.view(key), plan.decision, group_of(node)
    wanted, loaded, assignment = plan.wanted, plan.loaded, decision.assignment
    upgrade, held = assignment and assignment.upgrade, decision.reason and decision.reason.state
    entries = [entry for entry in (wanted, loaded) if entry]
    revisions = [plan.revision, *((upgrade.goal, upgrade.fallback) if upgrade else ())]
    revisions += [assignment.before_boot] if assignment and assignment.before_boot else []
    revisions += [view.assignment.revision] if plan.kept and view.assignment else []
    outdated = snapshot.is_outdated(key)
    is_doubted = (plan.turn and not outdated) or (assignment and assignment.tried == "NoVerdict")
    is_doubted = is_doubted or any(map(module.plugin_sets.is_about_to_replace, view.plugins))
    is_evidence = (
        plan.running and plan.healthy and not (is_doubted or upgrade or plan.revision.is_empty)
    )
    needs_proof = outdated and not module.ledger.is_proven(group, module.current(node))
    spec, plugins = module.current(node), tuple(r.id.plugin for r in revisions if r.id.plugin)
    has_old_driver = any(r.id.plugin and not same_driver(r, spec) for r in revisions)
    on_old_driver = plugins if has_old_driver else ()
    if loaded and assignment is None and not same_driver(loaded, spec):
        # It is leaving, and until its labels have gone they start a plugin on the old driver.
        on_old_driver += tuple(filter(None, [module.plugin_sets.selected_by(node.metadata.labels)]))
    waits = plan.turn or upgrade or plan.state is State.WAITING_FOR_HOLDERS
    above = (key, *snapshot.reloaded_with(key)) if waits else ()
    is_learning = plan.running and module.spec.device_plugin and not module.policy.resource_names
    new_resources = snapshot.resources(key).new() if is_learning else ()
    ran = view.assignment.revision.id.plugin if view.assignment else None
    is_faulty = bool(plan.fault or (assignment and assignment.unhealthy))
    suspicion = suspicion_of(module, plan, outdated=outdated) if is_faulty else None
    digests = ((group, e.config.container_image, e.digest) for e in entries if e.digest)
    traits = {
        Trait.ELIGIBLE: plan.eligible,
        Trait.ASSIGNED: assignment and (upgrade or not plan.revision.is_empty),
        Trait.WANTED: wanted,
        Trait.AVAILABLE: wanted and same_driver(wanted, loaded),
        Trait.UPGRADING: upgrade,
        Trait.ROLLING_BACK: upgrade and upgrade.purpose is Purpose.ROLLBACK,
        Trait.OUTDATED: outdated,
        Trait.SKIPPED: module.rolling and held in _PASSED_OVER and outdated,
        Trait.AWAITS_BOOT: view.moves_at_boot and needs_proof and held in _ONLY_AT_BOOT,
        Trait.HAS_SERVED: is_evidence or plan.state is State.REVISION_LOST,
        Trait.WAITS_FOR_PODS: any(
            snapshot.resources(each).has_device_plugin or snapshot.resolve(each).names_its_users
            for each in above
        ),
        Trait.KEEPS_TOLERATIONS: decision.selection.held and held is State.WAITING_FOR_HOLDERS,
        Trait.DESELECTED_BY_EDIT: decision.selection.held and decision.selection.by_edit,
        Trait.FAULTY: is_faulty,
        Trait.UNHEALTHY: assignment and assignment.unhealthy,
        Trait.OWN_FAULT: _has_own_fault(plan),
        Trait.PAUSED: held is State.PAUSED,
        Trait.REMOVAL_HELD: held is State.REMOVAL_HELD,
    }
    asked = node.metadata.labels.get(labels.version_module(*key))
    return NodeResult(
        node_key=module.node_key,
        reason=plan.shown,
        traits=tuple(trait for trait, has_it in traits.items() if has_it),
        versions=tuple(filter(None, (asked, *(entry.version for entry in entries)))),
        served=(loaded.version,) if loaded and wanted and not plan.leaving else (),
        drivers=(*(entry.revision for entry in entries), *(each.id.driver for each in revisions)),
        plugins=plugins,
        on_old_driver=on_old_driver,
        kept=((plan.kept, ran),) if plan.kept else (),
        new_resources=(new_resources,) if new_resources else (),
        serves_with=((group, plan.revision.id),) if is_evidence else (),
        outdated_in=(group,) if outdated else (),
        faults=((group, suspicion),) if suspicion else (),
        digests=tuple(digests),
        images=plan.images,
        was_healthy=plan.running or bool(upgrade),
        pending=_pending(snapshot, key, plan),
    )


def _has_own_fault(plan: NodePlan) -> bool:
    assignment = plan.decision.assignment
    return bool(assignment and assignment.unhealthy and assignment.unhealthy.own_fault)


def _pending(snapshot: NodeSnapshot, key: Key, plan: NodePlan) -> Pending | None:
    module, turn, node = snapshot.resolve(key), plan.turn, snapshot.node
    if turn is None or taints.upgraded_by(node) not in (None, key):
        return None
    if turn.repair and not plan.fault:
        return None  # It is on its way up, or has just recovered.
    canary, devices = (
        not (turn.repair or module.ledger.is_proven(group_of(node), turn.goal)),
        snapshot.view(key).devices,
    )
    if turn.purpose is Purpose.TAKE_BACK:
        urgency = Urgency.TAKE_BACK
    elif turn.repair:
        urgency = Urgency.REPAIR
    elif same_revision(plan.revision, turn.goal):
        urgency = Urgency.UNVERIFIED
    elif _has_own_fault(plan) and not plan.decision.holds_load:
        urgency = Urgency.POOR_WITNESS  # It may well use up its deadline, so the others go first.
    elif plan.revision.is_empty or plan.state is State.LOAD_FAILED or plan.decision.holds_load:
        urgency = Urgency.BROKEN
    elif canary and snapshot.device_names(key) and devices.offered < max(devices.best, 1):
        urgency = Urgency.POOR_WITNESS
    else:
        urgency = Urgency.UPGRADE
    zone = node.metadata.labels.get(module.policy.topology_key, "")
    interrupts = tuple(snapshot.affected_by(key)) if reloads(plan.loaded, turn) else ()
    return Pending(
        urgency, zone, turn.fallback, interrupts, canary, plan.decision.holds_load, turn.repair
    )


def _id(image: ImageSpec) -> tuple[str, ...]:
    return image.image, image.kernel_version, image.architecture
