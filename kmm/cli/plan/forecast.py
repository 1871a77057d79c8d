"""Puts one Module's plan together from three states of the cluster."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from dataclasses import replace as copy_with
from datetime import datetime

import msgspec
from msgspec.structs import replace

from controllers.rollout.observe import observe
from controllers.rollout.plan import plan_rollout
from controllers.state.caches import Caches
from controllers.state.earlier_formats import migrate_revision
from controllers.state.results import NodeResults
from informers.client import Client
from informers.resource import Key
from kmm.api.core import Node
from kmm.api.images import ImageSpec
from kmm.cli.cluster import belongs_to
from kmm.cli.failures import warn_once
from kmm.cli.history import Outcome, differences, outcome_of
from kmm.cli.plan import nodes, workloads
from kmm.cli.plan.images import KnownImages, plugin_images
from kmm.cli.plan.model import Action, Fate, ModulePlan, NodeChange
from kmm.cli.target import unless_forbidden
from kmm.rules.images import distributions
from kmm.rules.images.kernels import unknown_variables
from kmm.rules.module.conditions import Problem, of_module
from kmm.rules.module.ledger import group_of
from kmm.rules.node.assignment import Purpose
from kmm.rules.rollout import admission, windows
from kmm.rules.rollout.removals import SETTLING
from kmm.rules.rollout.snapshot import NodeSnapshot
from kmm.rules.states import Reason, State
from kmm.rules.text import join_first

_PARALLEL_READS = 8
_UNLOADS = (Action.RELOAD, Action.UNLOAD, Action.STOP_PLUGIN)


@dataclass(frozen=True)
class Forecast:
    client: Client
    present: Caches
    applied: Caches
    """With the manifest's Modules. It tells what the pause and maxRemovals would hold back."""
    unguarded: Caches
    """The same without those two. It tells what each node ends up with, and in which order."""
    edited_dockerfiles: frozenset[Key]
    """The ConfigMaps whose Dockerfile the manifest changes."""
    now: datetime

    def of(self, key: Key) -> ModulePlan:
        stored, module = self.present.modules.get(key), self.applied.resolve(key)
        concerned = list(self._concerned(key))
        order, budget = self._order(key)
        problems = self._rollout_problems(key)
        changes = [
            self._with_guards(key, nodes.change_on(before, after, key), after, order, problems)
            for before, after in concerned
        ]
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            changes = list(pool.map(lambda change: self._with_pods(key, change), changes))
        changes.sort(key=lambda each: (each.action is Action.NONE, each.turn or 0, each.node))

        known = self._known_images(key, [before for before, _ in concerned])
        needed = self._needed_images(key, [after for _, after in concerned])
        unmapped: dict[str, list[str]] = {}
        for change in changes:
            if change.held_by == State.NO_KERNEL_MAPPING:
                unmapped.setdefault(change.kernel, []).append(change.node)
        obstacles = [
            *(f"{each.reason}: {each.message}" for each in problems),
            *(f"on {join_first(n)}, {distributions.no_mapping(k)}" for k, n in unmapped.items()),
            *known.obstacles(needed),
            *_blocked(changes),
        ]
        schedule = windows.schedule(module.policy.windows if order else (), self.now)
        specs = (
            (msgspec.to_builtins(stored.spec), msgspec.to_builtins(module.spec)) if stored else None
        )
        return ModulePlan(
            *key,
            new=stored is None,
            strategy=module.strategy,
            changes=tuple(differences(*specs)) if specs else (),
            max_unavailable=budget,
            next_window=None if schedule.is_open else schedule.changes_at,
            nodes=tuple(changes),
            images=tuple({each.image: known.describe(each) for each in needed}.values()),
            unmapped_kernels=unmapped,
            obstacles=tuple(dict.fromkeys(obstacles)),
            warnings=tuple(self._warnings(key, [after for _, after in concerned], changes)),
        )

    def _concerned(self, key: Key) -> Iterator[tuple[NodeSnapshot, NodeSnapshot]]:
        for node in self.present.nodes.all():
            before, after = self.present.snapshot(node), self.unguarded.snapshot(node)
            if belongs_to(after, key):
                yield before, after

    def _order(self, key: Key) -> tuple[dict[str, int], int | None]:
        """Return each pending node's turn, and how many nodes may upgrade at once."""
        module = self.unguarded.resolve(key)
        if module.rollout is None:
            return {}, None
        seen = observe(self.unguarded, NodeResults(self.unguarded), module).in_rollout
        groups = {node.metadata.name: group_of(node) for node in self.present.nodes.all()}
        order = {name: n for n, name in enumerate(nodes.turns(module.rollout, seen, groups), 1)}
        return order, admission.max_unavailable(module.policy, seen.total)

    def _rollout_problems(self, key: Key) -> list[Problem]:
        """Return the failures that the Module and its rollout would report at once."""
        module = self.applied.resolve(key)
        seen = observe(self.applied, NodeResults(self.applied), module)
        plan = plan_rollout(copy_with(seen, held_since=self.now - SETTLING), self.now)
        return [each for each in (*of_module(module), *plan.problems) if each.failed]

    def _with_guards(
        self,
        key: Key,
        change: NodeChange,
        after: NodeSnapshot,
        order: dict[str, int],
        problems: list[Problem],
    ) -> NodeChange:
        if change.action is Action.NONE:
            return change
        module, turn = self.applied.resolve(key), order.get(change.node)
        decision = self.applied.snapshot(after.node).plan(key).decision
        guard = decision.reason.state if decision.reason else None
        # A take-back waits for no pause, and only a failure or an abort brings one about.
        is_forward = turn and not (decision.turn and decision.turn.purpose is Purpose.TAKE_BACK)
        change = replace(change, turn=turn)
        if guard is State.REMOVAL_HELD and any(each.reason == guard for each in problems):
            return nodes.held(change, Reason(guard, "until `kmm rollout approve`"))
        if guard is State.PAUSED or (is_forward and module.paused):
            return nodes.held(change, Reason(State.PAUSED, "until `kmm rollout resume`"))
        if is_forward and module.stopped:
            return replace(change, held_by="RolloutFailed", detail="until `kmm rollout retry`")
        return change

    def _with_pods(self, key: Key, change: NodeChange) -> NodeChange:
        node = self._node(change.node)
        if change.turn:
            with unless_forbidden():
                drained = workloads.drained(self.client, self.unguarded, key, node)
                return replace(change, pods=tuple(drained))
            warn_once("you may not list Pods in every namespace, so no eviction is shown")
        elif change.action in _UNLOADS or change.action is Action.WITHDRAW:
            awaited = workloads.awaited(self.unguarded.snapshot(node), key)
            return replace(change, pods=tuple(awaited))
        return change

    def _node(self, name: str) -> Node:
        node = self.present.nodes.get(Key("", name))
        assert node is not None
        return node

    def _known_images(self, key: Key, snapshots: list[NodeSnapshot]) -> KnownImages:
        # Another Module may reach other registries, with other credentials. Its own state wins.
        configs = sorted(self.present.mics.all(), key=lambda each: each.metadata.key == key)
        states = {state.image: state for each in configs for state in each.status.images_states}
        entries = (entry for nmc in self.present.nmcs.all() for entry in nmc.status.modules)
        serving = (s for s in snapshots if any(pod.ready for pod in s.view(key).plugins))
        plugins = {nodes.running(each, key).id.plugin for each in serving}
        stored = self.present.resolve(key).plugin_sets.stored
        running = plugin_images(revision for p, revision in stored.items() if p in plugins)
        running += (entry.config.container_image for entry in entries)
        tried = [image for each in configs for image in each.spec.images]
        edited = {name for namespace, name in self.edited_dockerfiles if namespace == key.namespace}
        return KnownImages(states, frozenset(running), tried, edited)

    def _needed_images(self, key: Key, snapshots: list[NodeSnapshot]) -> list[ImageSpec]:
        module, drivers = self.unguarded.resolve(key), list[ImageSpec]()
        for snapshot in snapshots:
            goal = nodes.goal_of(snapshot, key)
            entry = module.entry(goal) if goal else None
            image = module.image_of(entry, snapshot.node) if entry else None
            drivers += [image] if image and image not in drivers else []
        others = plugin_images([module.snapshot])
        if module.rolling and module.policy.health_check:
            others.append(module.policy.health_check.container.image)
        drivers.sort(key=lambda each: (each.image, each.kernel_version))
        return [*drivers, *(ImageSpec(image, "") for image in others)]

    def _warnings(
        self, key: Key, snapshots: list[NodeSnapshot], changes: list[NodeChange]
    ) -> Iterator[str]:
        module, before = self.unguarded.resolve(key), self.present.resolve(key)
        yield from unknown_variables(module.snapshot.container)
        plans = (snapshot.plan(key) for snapshot in snapshots)
        if not any(plan.selected or plan.awaits_dependency for plan in plans):
            yield "no node matches the selector"
        if losing := [c.node for c in changes if c.action in (Action.UNLOAD, Action.STOP_PLUGIN)]:
            yield f"the driver or its plugin is taken from {join_first(losing)}"
        yield from filter(None, (nodes.health_warning(each, key) for each in snapshots))
        if module.spec.repair and not before.spec.repair and before.revision_id.plugin:
            yield "a plugin that release 0.1.0 started is updated once, to tolerate a quarantine"
        if module.frozen:
            yield "the plan is incomplete, since this release's manager has not seen the Module yet"
        for revision in map(migrate_revision, self.present.revisions_of[key]):
            outcome, detail = outcome_of(before, revision)
            if revision.data == module.snapshot != before.snapshot and outcome is Outcome.FAILED:
                yield f"this is revision {revision.revision}, which has failed before: {detail}"


def _blocked(changes: list[NodeChange]) -> Iterator[str]:
    for change in changes:
        pods = [Key(pod.namespace, pod.name) for pod in change.pods if pod.fate is Fate.BLOCK]
        if pods:
            yield f"the drain of {change.node} is blocked by {join_first(pods)}"
