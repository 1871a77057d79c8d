"""Decides which nodes a Module's rollout works on, and which may lose the driver.

It alone writes status.rollout and the ledger. The node reconciler takes each
admitted node through its upgrade.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from threading import Lock
from typing import Any

from controllers.helpers.status import problems_of
from controllers.helpers.watches import module_watches
from controllers.rollout.observe import observe
from controllers.rollout.plan import Observation, plan_rollout
from controllers.runtime.clock import utc_now
from controllers.runtime.controller import Watch
from controllers.runtime.writer import Writer
from controllers.state.caches import Caches, rollouts_on
from controllers.state.census import LEAST_SECONDS
from controllers.state.results import NodeResults
from informers.client import Client
from informers.resource import Key
from informers.transport import ApiError
from kmm.api.core import Node
from kmm.api.dra import ResourceClaim
from kmm.api.module import Module
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.rollout.summary import Trait

STEP_SECONDS = 0.2
"""Changes on the upgrading nodes within this time share one write of the status."""
SECONDS_A_NODE = 0.01
"""With many upgrading nodes, that time is this much for each of them."""


def step_delay(caches: Caches, key: Key) -> float:
    """A pass looks at every upgrading node, so with more of them it lets more changes gather."""
    module = caches.modules.get(key)
    rollout = module.status.rollout if module else None
    return SECONDS_A_NODE * len(rollout.nodes) if rollout else 0


class RolloutReconciler:
    def __init__(
        self,
        caches: Caches,
        results: NodeResults,
        client: Client,
        writer: Writer,
        now: Callable[[], datetime] = utc_now,
    ) -> None:
        self._now = now
        self._caches = caches
        self._results = results
        self._client = client
        self._writer = writer
        self._admitting = Lock()
        """Modules share budgets and nodes, so they plan in turn. No request is made under it."""
        self._promised: dict[Key, list[str]] = {}
        self._waiting_for_pods: set[Key] = set()
        self._held: dict[Key, tuple[object, datetime]] = {}
        self._written_at: dict[Key, datetime] = {}

    def watches(self) -> Iterable[Watch[Any, Key]]:
        return [
            *module_watches(self._caches),
            Watch(self._caches.modules, self._after_status, delay=STEP_SECONDS),
            Watch(self._caches.nodes, _after_node, delay=STEP_SECONDS, predicate=_after_node),
            Watch(self._caches.claims, self._after_claim, delay=STEP_SECONDS),
        ]

    def _after_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> list[Key]:
        """A node that has become idle may take the place of one whose drain is blocked."""
        if not (old and old.status.reserved_for) or (new and new.status.reserved_for):
            return []
        modules = self._caches.modules.all()
        return [m.metadata.key for m in modules if m.status.rollout and m.status.rollout.nodes]

    def _after_status(self, old: Module | None, new: Module | None) -> list[Key]:
        """A place in one Module's budget may be what another is waiting for."""
        if not (old and new) or old.status.rollout == new.status.rollout:
            return []
        rolling = (each for each in self._caches.modules.all() if each.status.rollout)
        return [new.metadata.key, *(each.metadata.key for each in rolling)]

    def reconcile(self, key: Key) -> float | None:
        module = self._caches.resolve(key)
        next_census = self._take_census(module)
        if module.gone or module.frozen:
            for memo in (self._held, self._written_at, self._promised):
                memo.pop(key, None)
            self._results.found(module, "rollout", [])
            return self._writer.apply(key, []).requeue(next_census)
        with self._admitting:
            now = self._now()
            self._promised.pop(key, None)
            seen = observe(self._caches, self._results, module, self._promised)
            held_since, written_at = self._held_since(seen, now), self._written_at.get(key)
            plan = plan_rollout(
                replace(seen, held_since=held_since, status_written_at=written_at), now
            )
            self._promised[key] = [each.node for each in plan.rollout.nodes] if plan.rollout else []
        outcome = self._writer.apply(key, plan.writes)
        if plan.writes:
            self._written_at[key] = now
        self._results.found(module, "rollout", plan.problems + problems_of(outcome))
        return outcome.requeue(
            next_census, *((timer - now).total_seconds() for timer in plan.timers)
        )

    def _take_census(self, module: ResolvedModule) -> float | None:
        """List other people's Pods while a node waits for them, and say when to do so again."""
        caches = self._caches
        # This also brings the summary up to date, which is too slow to do under the lock.
        with self._results.summary(module) as summary:
            waits = Trait.WAITS_FOR_PODS in summary.traits
        if not waits:
            self._waiting_for_pods.discard(module.key)
            if not self._waiting_for_pods:
                caches.census.discard()
            return None
        self._waiting_for_pods.add(module.key)
        try:
            due = caches.census.refresh(self._client, caches.pod_selectors(), self._now())
        except ApiError:
            return LEAST_SECONDS  # An old list only delays a node, or makes the order less ideal.
        return max((due - self._now()).total_seconds(), 0)

    def _held_since(self, seen: Observation, now: datetime) -> datetime:
        before, since = self._held.get(seen.module.key, (None, now))
        since = since if before == seen.held else now
        self._held[seen.module.key] = (seen.held, since)
        return since


def _after_node(old: Node | None, new: Node | None) -> set[Key]:
    seen = [each and (each.metadata.annotations, each.spec, each.up_since) for each in (old, new)]
    changed = (each for each in (old, new) if each and seen[0] != seen[1])
    return {key for node in changed for key in rollouts_on(node)}
