"""Runs a Module's rolling upgrade: it alone writes status.rollout, and evicts.

The node reconciler follows that status. Each write of it is conditional on the last, so the budget
holds across crashes and changes of leader.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from heapq import nsmallest
from typing import Any, Literal

from cachetools import TTLCache
from msgspec.structs import replace

from controllers.helpers import devices, drain
from controllers.helpers.cluster import Cluster
from controllers.helpers.survey import Survey
from controllers.helpers.wake import edited, intent_watches
from controllers.helpers.writes import unless_gone
from controllers.runtime.controller import Watch
from controllers.runtime.events import Recorder
from informers.client import Client
from informers.resource import Key
from kmm.api.core import NODES, PODS, Node, Pod
from kmm.api.module import MODULES, Module
from kmm.api.rollout import Rollout, Upgrade
from kmm.rules import rollout, taints
from kmm.rules.intent import Intent
from kmm.rules.rollout import Observation
from kmm.rules.site import Site
from kmm.rules.verdict import State

POLL_SECONDS = 2.0
STEP_SECONDS = 0.1
# A Pod can be scheduled just before the fence goes up, and arrive after the drain.
_STILL_IN_USE = (State.WAITING_FOR_HOLDERS, State.WAITING_FOR_DEPENDENTS, State.UNLOAD_FAILED)


class RolloutReconciler:
    def __init__(self, cluster: Cluster, survey: Survey, client: Client, events: Recorder) -> None:
        self._cluster = cluster
        self._survey = survey
        self._client = client
        self._events = events
        self._requesting: TTLCache[tuple[str, ...], set[str]] = TTLCache(64, ttl=60)
        self._leading_since: datetime | None = None

    def watches(self) -> Iterable[Watch[Any, Key]]:
        # The echo of each step starts the next, also where the reply to its write was lost.
        stepped = Watch(self._cluster.modules, _stepped, delay=STEP_SECONDS)
        return [*intent_watches(self._cluster), stepped]

    def reconcile(self, key: Key) -> float | None:
        intent = self._cluster.intent(key)
        module = intent.module
        if module is None or intent.gone or intent.frozen:
            return None
        old, new = module.status.rollout, None
        if intent.snapshot and intent.strategy == "Rolling":
            new = rollout.restarted(module, intent.snapshot.driver)
            # The nodes' verdicts follow the stored rollout, so a fresh start is stored first.
            if new is old:
                new = self._admit(intent, self._advance(intent, new))
        if new != old:
            self._store(module, new)
            return POLL_SECONDS
        waiting = new and (new.nodes or self._pending(intent, new))
        return POLL_SECONDS if waiting else None

    def _store(self, module: Module, new: Rollout | None) -> None:
        old, latest = module.status.rollout, self._cluster.modules.get(module.metadata.key)
        # The rest of the status changes every second in a rollout, which must not starve this.
        if latest and not edited(module, latest) and latest.status.rollout == old:
            module = latest
        with unless_gone():
            self._client.patch(MODULES, module, {"status": {"rollout": new}}, status=True)
            if old and new:
                self._announce(module, old, new)

    def _advance(self, intent: Intent, state: Rollout) -> Rollout:
        self._leading_since = self._leading_since or _now()
        seen = {}
        for upgrade in state.nodes:
            if node := self._cluster.nodes.get(Key("", upgrade.node)):
                seen[upgrade.node] = self._observe(intent, state, upgrade, node)
        return rollout.advance(state, intent.spec.upgrade_policy, seen, _now())

    def _observe(self, intent: Intent, state: Rollout, upgrade: Upgrade, node: Node) -> Observation:
        site, holder = self._cluster.site(node), taints.fenced_by(node)
        verdict, fenced = site.verdict(intent.key), holder == intent.key
        policy = intent.spec.upgrade_policy
        if upgrade.phase == "Done" or rollout.is_called_off(upgrade, verdict, state, policy):
            return Observation(verdict, fenced=fenced)
        late = upgrade.phase == "Reloading" and verdict.state in _STILL_IN_USE
        blocker = ""
        if holder and not fenced:
            blocker = f"the Module {holder} is upgrading this node"
        elif fenced and (upgrade.phase == "Draining" or late):
            blocker = self._drain(intent, site, upgrade)
        # Beforehand even an unready plugin's devices count: they are what the node must get back.
        countable = verdict.healthy if upgrade.started_at else verdict.pulled
        count = devices.offered(self._client, intent.spec, node) if countable else None
        up = node.up_since is not None
        return Observation(verdict, up, fenced, blocker, count, self._leading_since)

    def _drain(self, intent: Intent, site: Site, upgrade: Upgrade) -> str:
        # A Module that depends on this one is unloaded with it, so its users must go too.
        affected = [intent.key, *site.reloaded_with(intent.key)]
        policies = [site.intent(key).spec.upgrade_policy for key in affected]
        drivers = {driver for key in affected for driver in site.drivers(key)}
        names = {name for policy in policies for name in policy.resource_names}
        users = drain.users(self._client, upgrade.node, drivers, names)

        def tell(pod: Pod) -> None:
            message = f"the Module {intent.key} is upgrading the driver on {upgrade.node}"
            self._events.record(PODS, pod, "Normal", "Evicted", message)

        evict = all(policy.drain == "Evict" for policy in policies)
        return drain.drain(self._client, users, upgrade.fenced_at, tell, evict=evict)

    def _pending(self, intent: Intent, state: Rollout) -> tuple[int, set[str]] | None:
        """Return how many nodes may start and those that could, if there are any of both."""
        with self._survey.tally(intent) as tally:
            pending = tally.marks.get("pending", set()) - {each.node for each in state.nodes}
            total, fenced = tally.marks.count("wanted"), tally.marks.get("fenced", ())
            room = rollout.room(state, intent.spec.upgrade_policy, total, fenced)
        return (room, pending) if room and pending else None

    def _admit(self, intent: Intent, state: Rollout) -> Rollout:
        room, pending = self._pending(intent, state) or (0, set())
        nodes = filter(None, (self._cluster.nodes.get(Key("", name)) for name in pending))
        free = [node for node in nodes if taints.fenced_by(node) is None]
        busy = self._busy(intent) if free else set()
        admitted = []
        for node in nsmallest(room, free, key=lambda n: (n.metadata.name in busy, n.metadata.name)):
            verdict = self._cluster.site(node).verdict(intent.key)
            if verdict.turn == "pending" and verdict.wanted:
                admitted.append(Upgrade(node.metadata.name, "Pulling", verdict.wanted))
        return replace(state, nodes=(*state.nodes, *admitted))

    def _busy(self, intent: Intent) -> set[str]:
        dra, names = intent.spec.dra, intent.spec.upgrade_policy.resource_names
        busy = self._cluster.nodes_holding(dra.driver_name) if dra else set()
        if names:
            # No watch has these Pods. An old answer only makes the order less than ideal.
            requesting = self._requesting.get(names)
            if requesting is None:
                requesting = self._requesting[names] = drain.nodes_requesting(self._client, names)
            busy |= requesting
        return busy

    def _announce(self, module: Module, old: Rollout, new: Rollout) -> None:
        before = {each.node: each for each in old.nodes}
        for upgrade in new.nodes:
            earlier, node = before.get(upgrade.node), self._cluster.nodes.get(Key("", upgrade.node))
            if event := earlier and _event(earlier, upgrade):
                kind, reason, message = event
                self._events.record(MODULES, module, kind, reason, f"{upgrade.node}: {message}")
                if node:
                    self._events.record(
                        NODES, node, kind, reason, f"{module.metadata.key}: {message}"
                    )


def _stepped(old: Module | None, new: Module | None) -> list[Key]:
    return [new.metadata.key] if old and new and old.status.rollout != new.status.rollout else []


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _event(old: Upgrade, new: Upgrade) -> tuple[Literal["Normal", "Warning"], str, str] | None:
    if new.rolling_back and not old.rolling_back:
        return "Warning", "RollingBack", new.waiting_for
    if old.phase == "Pulling" and new.phase == "Draining":
        return "Normal", "UpgradeStarted", "the new image is pulled; draining"
    if old.phase in ("Reloading", "Verifying") and new.phase == "Done" and not new.waiting_for:
        return "Normal", "RolledBack" if new.rolling_back else "Upgraded", "healthy"
    return None
