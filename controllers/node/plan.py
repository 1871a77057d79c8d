"""All the writes for one node, in order. Pure.

Each relies on the ones before it. A worker's result is recorded before its Pod is deleted, and the
labels stop a plugin before an unloader starts.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime

from msgspec import Struct

from controllers.node import actions, nmc_writes, pod_writes
from controllers.node.node_writes import patch_node, with_assignment
from controllers.node.observe import Observation
from informers.resource import Key
from informers.writes import Delete, Write
from kmm.api.dra import RESOURCE_SLICES
from kmm.manifests.settings import Settings
from kmm.rules.node import health, node_taints
from kmm.rules.node.assignment import Draining, Reloading
from kmm.rules.node.health import Vitals
from kmm.rules.node.model import NodePlan, StartCheck, StartPull, StartWorker
from kmm.rules.rollout import node_upgrade
from kmm.rules.rollout.node_upgrade import UpgradeStep
from kmm.rules.rollout.snapshot import NodeSnapshot

POLL_SECONDS = 2.0
"""For what no watch tells us: other people's Pods, and a node's ResourceSlices."""
FIRST_POLL_SECONDS = 0.25


class NodeWork(Struct, frozen=True):
    snapshot: NodeSnapshot
    """The node, with its upgrades as they will be."""
    plans: Mapping[Key, NodePlan]
    upgrades: Mapping[Key, UpgradeStep]
    vitals: Mapping[Key, Vitals]
    writes: list[Write]
    requeue_after: float | None


def plan_work(
    seen: Observation, settings: Settings, now: datetime, watched_since: datetime
) -> NodeWork:
    snapshot, upgrades = _advance_upgrades(seen, now, watched_since)
    snapshot, vitals, timers = _note_health(seen, snapshot, now)
    plans = {key: snapshot.plan(key) for key in seen.modules if _may_act(seen, snapshot, key)}
    starts = [key for key, plan in plans.items() if _starts_a_pod(plan, upgrades.get(key))]
    config = nmc_writes.plan_config(snapshot, plans, needed_as_owner=starts)
    pods = pod_writes.PodWrites(snapshot, config, settings, now)
    writes = [
        *config.writes,
        *_remove_stale_slices(seen, snapshot, plans),
        *patch_node(seen, snapshot, plans, upgrades, settings, now),
        *(write for key, plan in plans.items() for write in pods.for_steps(key, plan)),
        *(write for key, step in upgrades.items() for write in pods.for_upgrade(key, step)),
    ]
    timers += (step.progress.timer for step in upgrades.values())
    timers += (pods.retry_at(plan) for plan in plans.values())
    waits = [max((timer - now).total_seconds(), 0) for timer in timers if timer]
    waits += (_poll_interval(step, now) for step in upgrades.values() if step.polls)
    if _polls(seen, plans):
        waits.append(POLL_SECONDS)
    return NodeWork(snapshot, plans, upgrades, vitals, writes, min(waits, default=None))


def _advance_upgrades(
    seen: Observation, now: datetime, watched_since: datetime
) -> tuple[NodeSnapshot, dict[Key, UpgradeStep]]:
    """Move each upgrade on first, so that its new phase and its labels share one patch."""
    snapshot, steps = seen.snapshot, {}
    for key, readings in seen.readings.items():
        module = snapshot.resolve(key)
        if module.frozen or key not in seen.modules:
            continue
        step = steps[key] = node_upgrade.plan_upgrade(snapshot, key, readings, now, watched_since)
        assignment = step.progress.assignment
        node = with_assignment(snapshot.node, key, assignment)
        node = node_taints.with_upgrade_taint(node, key, wanted=assignment.upgrade is not None)
        snapshot = snapshot if node == snapshot.node else snapshot.with_node(node)
    return snapshot, steps


def _note_health(
    seen: Observation, snapshot: NodeSnapshot, now: datetime
) -> tuple[NodeSnapshot, dict[Key, Vitals], list[datetime | None]]:
    vitals, timers = {}, []
    for key in seen.modules:
        module, view, plan = snapshot.resolve(key), snapshot.view(key), snapshot.plan(key)
        if module.frozen or not _may_act(seen, snapshot, key):
            continue
        vitals[key] = health.observe(module, view, plan, seen.vitals.get(key, Vitals()), now)
        assignment, timer = health.record(module, view, plan, vitals[key], now)
        timers.append(timer)
        if assignment != plan.decision.assignment:
            snapshot = snapshot.with_node(with_assignment(snapshot.node, key, assignment))
    return snapshot, vitals, timers


def _may_act(seen: Observation, snapshot: NodeSnapshot, key: Key) -> bool:
    """If a new phase needs facts that were not read, the pass after its write reads them."""
    plan, readings = snapshot.plan(key), seen.readings.get(key)
    if readings and plan.starts_plugin and node_upgrade.needs_slices(snapshot, key):
        return readings.slices is not None
    return snapshot.is_live or not plan.needs_live_read


def _starts_a_pod(plan: NodePlan, upgrade: UpgradeStep | None) -> bool:
    starts = any(isinstance(step, StartWorker | StartPull | StartCheck) for step in plan.steps)
    return starts or bool(upgrade and (upgrade.check_to_start or upgrade.log_reader_to_start))


def _remove_stale_slices(
    seen: Observation, snapshot: NodeSnapshot, plans: Mapping[Key, NodePlan]
) -> Iterator[Write]:
    for key in plans.keys() & seen.readings.keys():
        for stale in node_upgrade.stale_slices(snapshot, key, seen.readings[key]):
            why = "only what the next DRA driver publishes may count"
            action = actions.action("delete slice", why, snapshot, key, slice=stale.metadata.name)
            yield Write(Delete(RESOURCE_SLICES, stale), [key], [action])


def _poll_interval(step: UpgradeStep, now: datetime) -> float:
    """Most of an upgrade's waits are over in a moment, so look often at first."""
    upgrade = step.progress.assignment.upgrade
    match upgrade and upgrade.phase:
        case Draining(since) | Reloading(since):
            return min(max((now - since).total_seconds() / 4, FIRST_POLL_SECONDS), POLL_SECONDS)
    return POLL_SECONDS


def _polls(seen: Observation, plans: Mapping[Key, NodePlan]) -> bool:
    waits_for_pods = any(plan.polls for plan in plans.values())
    return bool(seen.unread or seen.differs_from_cache or waits_for_pods)
