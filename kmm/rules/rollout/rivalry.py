"""Which of a node's Modules has a kernel module or DRA driver that several ask for."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from informers.resource import Key
from kmm import labels
from kmm.api.core import Node, Pod
from kmm.api.nmc import Entry
from kmm.rules import names, pods, taints
from kmm.rules.module.ledger import group_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NodeRevision, same_driver
from kmm.rules.node import ownership
from kmm.rules.node.assignment import assignment_of, assignments
from kmm.rules.node.kernel_state import is_current
from kmm.rules.node.model import Heir, NodePlan, Rival
from kmm.rules.node.node_labels import has_plugin_target
from kmm.rules.rollout.assign import has_never_served


class SharedNode(Protocol):
    """What is needed here of a NodeSnapshot."""

    node: Node
    wanted: dict[Key, Entry]
    recorded: dict[Key, Entry]
    plugins: dict[Key, list[Pod]]
    own_pods: dict[Key, list[Pod]]

    @property
    def traces(self) -> set[Key]: ...
    @property
    def leaving(self) -> list[Key]: ...
    @property
    def takers(self) -> dict[str, pods.Worker]: ...
    def owners_of(self, name: str) -> list[Key]: ...
    def resolve(self, module: Key) -> ResolvedModule: ...
    def plan(self, module: Key) -> NodePlan: ...
    def running_dra_drivers(self, module: Key) -> set[str]: ...


Owners = dict[str, list[Key]]
"""By a name from `ownership`: the Modules that have it on the node, or have been given it."""


def _workers(snapshot: SharedNode) -> Iterable[pods.Worker]:
    return filter(None, (pods.as_worker(p) for its in snapshot.own_pods.values() for p in its))


def takers_on(snapshot: SharedNode) -> dict[str, pods.Worker]:
    """By Module: the loader that has been sent to take over its load."""
    sent = (each for each in _workers(snapshot) if each.entry.takes_over)
    return {each.entry.takes_over: each for each in sent if is_current(each, snapshot.node)}


def kernel_module_owners(snapshot: SharedNode) -> Owners:
    workers = _workers(snapshot)
    entries = (*snapshot.wanted.items(), *snapshot.recorded.items())
    have = {(key, each.config.modprobe.module_name) for key, each in entries}
    have.update((each.entry.key, each.entry.config.modprobe.module_name) for each in workers)
    # An upgrade may need the way back, so the node's earlier kernel module stays reserved.
    for key, its in assignments(snapshot.node).items():
        if earlier := its.upgrade and its.upgrade.fallback.config:
            have.add((key, earlier.modprobe.module_name))
    owners: Owners = defaultdict(list)
    # What a deleted Module has left until the next reboot has no owner, and is no trace.
    for key, module_name in sorted(each for each in have if each[0] in snapshot.traces):
        for name in ownership.kernel_module_named(module_name):
            owners[name].append(key)
    return owners


def dra_driver_owners(snapshot: SharedNode) -> Owners:
    owners: Owners = defaultdict(list)
    for key in sorted(snapshot.traces):
        drivers, spec = snapshot.running_dra_drivers(key), snapshot.resolve(key).spec
        given = key in snapshot.wanted or has_plugin_target(key, snapshot.node.metadata.labels)
        if spec.dra and given and not drivers and not assignment_of(snapshot.node, key):
            drivers = {spec.dra.driver_name}
        for name in (name for driver in drivers for name in ownership.dra_driver(driver)):
            owners[name].append(key)
    return owners


class Rivalry(NamedTuple):
    snapshot: SharedNode
    asking_for: Callable[[str], Iterable[Key]]

    def heir(self, module: ResolvedModule, above: tuple[Key, ...] = ()) -> Heir | None:
        """Find who would load just what a Module that is leaving the node has loaded.

        `above` are the dependents on whose behalf we ask, since two Modules can select each other.
        """
        # A loader that has begun to take the load does so, whatever the selectors say by now.
        if taker := self.snapshot.takers.get(str(module.key)):
            # Both records change in one write. With two, each Module could leave it to the other.
            return Heir(taker.entry.key, has_it=taker.succeeded)
        node, had = self.snapshot.node, self.snapshot.recorded.get(module.key)
        is_selected = not module.gone and names.matches(module.spec.selector, node.metadata.labels)
        if had is None or had.unload_from == "RecordIfAny" or is_selected:
            return None
        coming = self._labels_of_heirs_below(module, (*above, module.key))
        askers = (
            k for n in ownership.kernel_module(had.config.modprobe) for k in self.asking_for(n)
        )
        for key in sorted(set(askers) - {module.key}, key=self._seniority):
            other, its = self.snapshot.resolve(key), self.snapshot.recorded.get(key)
            given = its or self.snapshot.wanted.get(key)
            # One that has begun to take over answers for the load, also if it is leaving too.
            if given is None and key in self.snapshot.own_pods:
                return Heir(key, has_it=False)
            first = given or (
                _first_revision(other, node) if _could_take_over(other, node, coming) else None
            )
            if first and same_driver(first, replace(had, version=first.version)):
                return Heir(key, has_it=its is not None)
        return None

    def _labels_of_heirs_below(
        self, module: ResolvedModule, above: tuple[Key, ...]
    ) -> dict[str, str]:
        """Return the `ready` labels that the heirs of a Module's dependencies are about to set."""
        below = (each.module for each in module.dependencies.values() if each.module not in above)
        heirs = (self.heir(self.snapshot.resolve(key), above) for key in below)
        return {labels.ready(*heir.module): "" for heir in heirs if heir}

    def predecessor(self, key: Key) -> Key | None:
        """Find the Module that has left nothing here but a load for this one to take over."""
        snapshot, have = self.snapshot, self.snapshot.node.metadata.labels
        for other in (each for each in snapshot.leaving if each != key):
            is_labelled = labels.ready(*other) in have or has_plugin_target(other, have)
            is_there = is_labelled or other in snapshot.plugins or other in snapshot.own_pods
            heir = None if is_there else self.heir(snapshot.resolve(other))
            if heir and heir.module == key:
                return other
        return None

    def has_successor(self, module: ResolvedModule) -> bool:
        have = self.snapshot.node.metadata.labels
        if names.matches(module.spec.selector, have):
            return False
        asking = {k for name in ownership.of_spec(module.snapshot) for k in self.asking_for(name)}
        others = (self.snapshot.resolve(key) for key in asking - {module.key})
        return any(_could_take_over(each, self.snapshot.node, {}) for each in others)

    def rival(self, module: ResolvedModule) -> Rival | None:
        """Whoever has a driver here owns it. If nobody has, the oldest Module that would does."""
        key, node = module.key, self.snapshot.node
        # A node that is new to a rolling Module may get another revision than the spec's.
        is_new = module.rolling and key not in self.snapshot.wanted and not assignment_of(node, key)
        safe = module.ledger.safe(group_of(node)) if is_new else None
        for name in (*ownership.of_spec(module.snapshot), *_needs(module, safe or NodeRevision())):
            owners = [] if self.snapshot.traces <= {key} else self.snapshot.owners_of(name)
            if others := [each for each in owners if each != key and each != self.predecessor(key)]:
                return Rival(others[0], name, shares=key in owners)
            askers = () if owners else (k for k in self.asking_for(name) if k != key)
            for other in sorted(askers, key=self._seniority):
                if self._seniority(other) < self._seniority(key) and name in self._given(other):
                    return Rival(other, name)
        return None

    def _given(self, key: Key) -> set[str]:
        """Name what a Module's plan is about to give the node."""
        module, plan = self.snapshot.resolve(key), self.snapshot.plan(key)
        return _needs(module, plan.revision) if plan.wanted or plan.starts_plugin else set()

    def _seniority(self, key: Key) -> tuple[str, Key]:
        module = self.snapshot.resolve(key).module
        return (module and module.metadata.creation_timestamp) or "", key


def _needs(module: ResolvedModule, revision: NodeRevision) -> set[str]:
    """Name what a revision has to own on a node."""
    loaded = ownership.kernel_module(revision.config.modprobe) if revision.config else ()
    return {*loaded, *ownership.dra_driver(module.plugin_sets.dra_driver(revision.id.plugin))}


def _could_take_over(module: ResolvedModule, node: Node, coming: dict[str, str]) -> bool:
    """Whether a Module would give the node its driver, were that free and those labels set."""
    have, version = node.metadata.labels | coming, module.spec.version
    is_asked = (
        not module.follows_version_label or have.get(labels.version_module(*module.key)) == version
    )
    return (
        not (module.gone or module.problems or module.current(node).is_empty)
        and names.matches(module.spec.selector, have)
        and not taints.untolerated(node, module.spec.pod_tolerations)
        and is_asked
    )


def _first_revision(module: ResolvedModule, node: Node) -> NodeRevision | None:
    """Return what a Module gives a node that is new to it, without a turn."""
    if not module.rolling or has_never_served(module):
        return module.current(node)
    return module.ledger_to_go_by.safe(group_of(node))
