"""One node and all that KMM has on it, from which each Module's view is cut."""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from informers.resource import Key
from kmm import labels
from kmm.api.core import Node, Pod
from kmm.api.nmc import NodeModulesConfig
from kmm.rules import names, pods, taints
from kmm.rules.lazy import lazy
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver, same_revision
from kmm.rules.node import kernel_state, ownership
from kmm.rules.node.assignment import assignment_of
from kmm.rules.node.converge import converge
from kmm.rules.node.model import Dependency, DeviceCount, DeviceUser, ModuleOnNode, NodePlan
from kmm.rules.node.node_labels import has_plugin_target, holders
from kmm.rules.pods import Puller, Worker
from kmm.rules.rollout.assign import assign
from kmm.rules.rollout.extended_resources import ExtendedResources
from kmm.rules.rollout.pull_ahead import pull_ahead
from kmm.rules.rollout.rivalry import (
    Owners,
    Rivalry,
    dra_driver_owners,
    kernel_module_owners,
    takers_on,
)
from kmm.rules.rollout.turns import reboots
from kmm.rules.rollout.users import Workload, users_of
from kmm.rules.states import State


@dataclass(frozen=True, slots=True)
class Modules:
    """How a snapshot finds the Modules that concern its node."""

    resolve: Callable[[Key], ResolvedModule]
    dependents_of: Callable[[Key], Iterable[Key]]
    asking_for: Callable[[str], Iterable[Key]]
    """Given a name from `ownership`: the Modules with a revision that has it."""
    is_outdated: Callable[[Worker | Puller], bool] = lambda _: False
    """Whether the manager's settings have changed since a failing Pod was made."""
    devices: Callable[[Node, Iterable[str]], DeviceCount] = lambda node, names: DeviceCount()
    """Counts a node's devices of some DRA drivers or extended resources."""


def plan_node(module: ResolvedModule, node: ModuleOnNode) -> NodePlan:
    decision = assign(module, node)
    return converge(module, node, decision, pull_ahead(module, node, decision))


class NodeSnapshot:
    """Each Module is resolved and planned once, so that all plans agree with each other."""

    def __init__(
        self,
        node: Node,
        nmc: NodeModulesConfig | None,
        module_pods: Iterable[Pod],
        workloads: Sequence[Workload],
        modules: Modules,
        is_live: bool = False,
    ) -> None:
        self.node = node
        self.nmc = nmc
        self.workloads = workloads
        """All the node's Pods if they were read live, and otherwise the users that are known."""
        self.is_live = is_live
        self.wanted = {entry.key: entry for entry in nmc.spec.modules} if nmc else {}
        self.recorded = {entry.key: entry for entry in nmc.status.modules} if nmc else {}
        self.plugins: dict[Key, list[Pod]] = {}
        self.own_pods: dict[Key, list[Pod]] = {}
        """The workers, pull Pods and health checks that were made for this node."""
        self._module_pods = tuple(module_pods)
        for pod in self._module_pods:
            if pods.made_for_node(pod):
                self.own_pods.setdefault(pods.module_of(pod.metadata), []).append(pod)
            elif pods.is_plugin(pod):
                self.plugins.setdefault(pods.module_of(pod.metadata), []).append(pod)
        self._users: dict[Key, tuple[DeviceUser, ...]] = {}
        self._modules = modules
        self._resolved: dict[Key, ResolvedModule] = {}
        self._views: dict[Key, ModuleOnNode] = {}
        self._plans: dict[Key, NodePlan] = {}

    def with_node(self, node: Node) -> "NodeSnapshot":
        """Return the snapshot as it will be once the Node has been changed so."""
        parts = (self._module_pods, self.workloads, self._modules, self.is_live)
        changed = NodeSnapshot(node, self.nmc, *parts)
        changed._resolved = self._resolved
        return changed

    def resolve(self, module: Key) -> ResolvedModule:
        if module not in self._resolved:
            self._resolved[module] = self._modules.resolve(module)
        return self._resolved[module]

    def plan(self, module: Key) -> NodePlan:
        if module not in self._plans:
            self._plans[module] = NodePlan()  # What a cycle of dependencies sees of itself.
            self._plans[module] = plan_node(self.resolve(module), self.view(module))
        return self._plans[module]

    def view(self, module: Key) -> ModuleOnNode:
        if module not in self._views:
            self._views[module] = self._cut(module)
        return self._views[module]

    def is_outdated(self, module: Key) -> bool:
        """Whether the node is selected, and runs another revision than the spec's or none."""
        plan, spec = self.plan(module), self.resolve(module).current(self.node)
        is_waiting = plan.loaded is not None and not same_driver(plan.loaded, spec)
        return plan.selected and (is_waiting or not same_revision(plan.revision, spec))

    def device_names(self, module: Key) -> Collection[str]:
        """Name the DRA drivers or extended resources under which the Module's devices count."""
        own, resolved = assignment_of(self.node, module), self.resolve(module)
        plugin = (own and own.revision.id.plugin) or resolved.revision_id.plugin
        # What a plugin of the other kind has left behind are the same devices over again.
        if plugin and plugin.role == "dra":
            return self.dra_drivers(module)
        named = resolved.resource_names
        if own and plugin != resolved.revision_id.plugin and not self.count(named).offered:
            return self.resources(module).before_renaming()
        return named

    @lazy
    def traces(self) -> set[Key]:
        """The Modules that have something here to clean up, were they deleted."""
        metadata = self.node.metadata
        parsed = (names.parse_label(*label) for label in metadata.labels.items())
        found = {label.module for label in parsed if label and label.kind != "requested"}
        nmc_labels = self.nmc.metadata.labels if self.nmc else {}
        named = (
            *map(names.module_in_use, nmc_labels),
            *map(names.module_of_annotation, metadata.annotations),
            taints.upgraded_by(self.node),
        )
        found.update(filter(None, named))
        found.update(key for key, entry in self.recorded.items() if not entry.keep_loaded)
        return found.union(self.wanted, self.own_pods, self.plugins)

    def dra_drivers(self, module: Key) -> set[str]:
        """Return the Module's DRA driver, and any that it ran here before an edit."""
        dra, entry = self.resolve(module).spec.dra, self.recorded.get(module)
        named = {dra.driver_name if dra else "", entry.dra_driver if entry else ""}
        return (named | self.running_dra_drivers(module)) - {""}

    def reloaded_with(self, module: Key) -> list[Key]:
        """Return the Modules that must unload before this one can."""
        found = [module]
        for key in found:
            found.extend(each for each in self._dependents_here(key) if each not in found)
        return found[1:]

    def affected_by(self, module: Key) -> list[Key]:
        """Return the other Modules that a reload of this one interrupts."""
        resolved, turn = self.resolve(module), self.view(module).upgrade or self.plan(module).turn
        if reboots(resolved, turn) if turn else resolved.policy.reload == "Reboot":
            return sorted({*self.wanted, *self.plugins} - {module})
        return self.reloaded_with(module)

    def owners_of(self, name: str) -> list[Key]:
        is_dra_driver = name.startswith(ownership.DRA_DRIVER)
        return (self._dra_drivers if is_dra_driver else self._kernel_modules).get(name, [])

    @lazy
    def leaving(self) -> list[Key]:
        """The Modules that have a load here, and no longer want one."""
        return sorted(self.recorded.keys() - self.wanted.keys())

    @lazy
    def takers(self) -> dict[str, Worker]:
        return takers_on(self)

    @lazy
    def _kernel_modules(self) -> Owners:
        return kernel_module_owners(self)

    @lazy
    def _dra_drivers(self) -> Owners:
        return dra_driver_owners(self)

    @lazy
    def _needed_by(self) -> dict[str, list[Key]]:
        """A Module that never unloads may have been deleted. Its entry still says what it needs."""
        found: dict[str, list[Key]] = {}
        for key, entry in self.recorded.items():
            for needed in entry.needs:
                found.setdefault(needed, []).append(key)
        return found

    @lazy
    def _inherited_dependents(self) -> dict[Key, list[Key]]:
        """By Module: those that stand on a load which it has taken over."""
        found: dict[Key, list[Key]] = {}
        for other in sorted({*self.recorded, *self.plugins}):
            below = (each.module for each in self.resolve(other).dependencies.values())
            givers = (self.resolve(key).snapshot for key in below if key not in self.recorded)
            for name in (name for each in givers for name in ownership.of_spec(each)):
                for heir in set(self._kernel_modules.get(name, ())) - {other}:
                    found.setdefault(heir, []).append(other)
        return found

    def _cut(self, key: Key) -> ModuleOnNode:
        module = self.resolve(key)
        dependents = tuple(self._dependents_here(key))
        reloaded = self.reloaded_with(key) if dependents else []
        above = map(self.recorded.get, reloaded)
        worker, pullers, surplus = pods.sort_out(
            self.own_pods.get(key, ()), self._modules.is_outdated
        )
        rivalry = Rivalry(self, self._modules.asking_for)
        is_pinned = module.policy.reload != "Reboot" and self._is_ever_pinned(key)
        return ModuleOnNode(
            node=self.node,
            wanted=self.wanted.get(key),
            recorded=self.recorded.get(key),
            worker=worker,
            pullers=pullers,
            surplus=surplus,
            startup_checks=tuple(filter(pods.is_startup_check, self.own_pods.get(key, ()))),
            plugins=tuple(pod for pod in self.plugins.get(key, ()) if not pod.finished),
            users=self.users(key),
            is_live=self.is_live,
            blocking_upgrade=tuple(self.holders([key, *reloaded])),
            missing=tuple(self._missing(module)),
            dependents=dependents,
            pinned_by=tuple(entry.key for entry in above if entry and entry.keep_loaded),
            rival=rivalry.rival(module),
            heir=rivalry.heir(module),
            inherits_from=rivalry.predecessor(key),
            assignment=assignment_of(self.node, key),
            devices=self._devices(module),
            has_successor=rivalry.has_successor(module),
            moves_at_boot=is_pinned or not module.drain,
        )

    def _is_ever_pinned(self, module: Key) -> bool:
        """Whether a Module that never unloads stands on this one here, once both are up."""
        found = [module]
        for key in found:
            above = (k for k in self._modules.dependents_of(key) if k in self.wanted)
            found.extend(each for each in above if each not in found)
        return any(self.wanted[key].keep_loaded for key in found[1:])

    def users(self, key: Key) -> tuple[DeviceUser, ...]:
        if key not in self._users and self.workloads:
            module, own = self.resolve(key), assignment_of(self.node, key)
            resources, drivers = self.resources(key), self.dra_drivers(key)
            found = users_of(
                module, self.workloads, drivers, resources.ours(), resources.not_ours()
            )
            # After a boot, a Pod may wait for the very driver that a failed upgrade must restore.
            spares = own and own.is_committed and module.drain != "Evict"
            self._users[key] = tuple(each for each in found if each.running or not spares)
        return self._users.get(key, ())

    def holders(self, modules: Iterable[Key]) -> list[DeviceUser]:
        """Return each Pod that keeps one of the Modules on the node, once."""
        if not self.workloads:
            return []
        views = (
            (self.resolve(key), ModuleOnNode(self.node, users=self.users(key))) for key in modules
        )
        found = sorted((user for each in views for user in holders(*each)), key=lambda u: u.certain)
        return list({user.pod: user for user in found}.values())

    def resources(self, key: Key) -> ExtendedResources:
        neighbours = [self.resolve(other) for other in self.plugins if other != key]
        own = assignment_of(self.node, key)
        return ExtendedResources(self.resolve(key), self.node, own, neighbours)

    def count(self, names: Iterable[str]) -> DeviceCount:
        """Count the node's devices of some DRA drivers or extended resources."""
        return self._modules.devices(self.node, names)

    def _devices(self, module: ResolvedModule) -> DeviceCount:
        named, own = self.device_names(module.key), assignment_of(self.node, module.key)
        named = named or self.resources(module.key).only_candidate()
        counted, enough = self.count(named), _accepted_devices(module, self.node)
        best = max(counted.best, own.best_devices if own and named else 0)
        return DeviceCount(counted.offered, min(best, enough), enough)

    def running_dra_drivers(self, module: Key) -> set[str]:
        running = self.plugins.get(module, ())
        found = {pod.metadata.annotations.get(labels.DRA_DRIVER, "") for pod in running}
        if assignment := assignment_of(self.node, module):
            found.add(self.resolve(module).plugin_sets.dra_driver(assignment.revision.id.plugin))
        return found - {""}

    def _dependents_here(self, module: Key) -> Iterator[Key]:
        lingering = self._needed_by.get(str(module), ())
        selecting = self._modules.dependents_of(module)
        inherited = self._inherited_dependents.get(module, ())
        for other in dict.fromkeys((*selecting, *lingering, *inherited)):
            entry = self.recorded.get(other)
            loaded = entry and not kernel_state.rebooted(ModuleOnNode(self.node, recorded=entry))
            working = any(map(pods.as_worker, self.own_pods.get(other, ())))
            needs = {label.module for label in self.resolve(module).dependencies.values()}
            # Two Modules that select each other would otherwise wait for each other.
            if other not in needs and (loaded or working or other in self.plugins):
                yield other

    def _missing(self, module: ResolvedModule) -> Iterator[Dependency]:
        have = self.node.metadata.labels
        for label, (other, kind) in module.dependencies.items():
            plan, value = self.plan(other), module.spec.selector[label]
            labelled = have.get(label) == value
            if plan.wanted is None:
                if labelled:
                    continue
                starts = not plan.state.failed and has_plugin_target(other, have)
                # A rollout that swaps a plugin takes nothing out of the kernel.
                is_plugin_alone = plan.revision.id.plugin and not plan.revision.has_loader
                swaps = is_plugin_alone and self.resolve(other).rolling
                if plan.selected and (starts or swaps):
                    yield Dependency(label, other, loaded=True)
                elif plan.awaits_dependency or (plan.eligible and not plan.state.settled):
                    yield Dependency(label, other, loaded=False)
                continue
            # After an oops it goes with a reboot, and unloading what stands on it could hang too.
            is_unloaded = plan.leaving and plan.state is not State.NEEDS_REBOOT
            stays = plan.loaded is not None and not is_unloaded
            version = (plan.loaded if stays and plan.loaded else plan.wanted).version
            if kind == "version-ready" and version != value:
                continue
            # A label can outlive the truth for a moment, say just after a reboot.
            if not labelled or plan.loaded is None:
                is_looked_for = kernel_state.lacks_record(self.view(other), other)
                yield Dependency(label, other, loaded=stays or is_looked_for)


def _accepted_devices(module: ResolvedModule, node: Node) -> int:
    """Return how many devices an administrator has declared to be enough."""
    objects = (node, module.module) if module.module else (node,)
    counts = (each.metadata.annotations.get(labels.ACCEPT_DEVICES, "") for each in objects)
    return min(
        (int(each) for each in counts if each and re.fullmatch("[0-9]{1,9}", each)),
        default=sys.maxsize,
    )
