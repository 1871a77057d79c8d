"""Keeps a Module's finalizer, revisions, conditions and status.moduleLoader."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from controllers.helpers.status import problems_of
from controllers.helpers.watches import COALESCE_SECONDS, module_watches
from controllers.module import revisions
from controllers.module.plan import Findings, plan_admission, plan_release, plan_status
from controllers.runtime.backoff import CONFLICT_SECONDS
from controllers.runtime.clock import utc_now
from controllers.runtime.controller import Watch, itself
from controllers.runtime.writer import Writer
from controllers.state import metrics
from controllers.state.caches import Caches, made_for_its_module
from controllers.state.results import NodeResults
from informers.client import Client, NotServedError
from informers.resource import Key
from informers.writes import Delete, Write
from kmm import labels
from kmm.api.core import DAEMON_SETS, NAMESPACES, PODS, Pod
from kmm.api.dra import DEVICE_CLASSES
from kmm.api.images import MICS
from kmm.api.module import Counts, Module
from kmm.api.nmc import NMCS
from kmm.api.revision import REVISIONS
from kmm.rules import pods
from kmm.rules.kernel_updates import overview
from kmm.rules.module.conditions import (
    Problem,
    mixed_digests,
    stall_deadline,
    stored_write_failures,
)
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.names import MAX_LABEL, ROLES
from kmm.rules.rollout.summary import Trait
from kmm.rules.states import State
from kmm.rules.text import join_first

_REPORTERS = {*ROLES, "rollout"}
"""The status describes a spec only once these reconcilers have seen it."""
_REDISCOVERY_SECONDS = 5.0
"""How long a new manager needs to find again that a write fails or does not last."""


class ModuleReconciler:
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
        self._leading_since: datetime | None = None

    def watches(self) -> Iterable[Watch[Any, Key]]:
        caches = self._caches
        return [
            *module_watches(caches),
            Watch(caches.modules, itself, delay=COALESCE_SECONDS),
            Watch(caches.mics, itself, delay=COALESCE_SECONDS),
        ]

    def reconcile(self, key: Key) -> float | None:
        self._leading_since = self._leading_since or self._now()
        module = self._caches.resolve(key)
        stored = module.module
        if stored is None:
            self._results.forget_module(key)
            metrics.forget(key)
        if stored is None or (stored.metadata.deleting and not _is_ours_to_release(stored)):
            self._writer.apply((key, "status"), [])
            return self._delete_abandoned_revisions(key)

        writes, problems = self._plan_deletion(module) if module.gone else self._plan(module)
        outcome = self._writer.apply(key, writes)
        again = COALESCE_SECONDS if module.gone else None
        # If those writes changed what the nodes get, a status would describe the moment before.
        if self._caches.resolve(key).node_key != module.node_key:
            return outcome.requeue(again)
        found, inherited = self._findings(module, stored, problems + problems_of(outcome))
        now = f"{self._now():%Y-%m-%dT%H:%M:%SZ}"
        status = self._writer.apply(
            (key, "status"), plan_status(module, found, now) if found else ()
        )
        rediscovery = COALESCE_SECONDS if inherited else None
        return outcome.requeue(status.requeue(again, rediscovery, self._until_stalled(stored)))

    def _delete_abandoned_revisions(self, key: Key) -> float | None:
        now, left = self._now(), self._caches.revisions_of[key]
        waits = [(revisions.abandoned_at(each) - now).total_seconds() for each in left]
        due = (each for each, wait in zip(left, waits, strict=True) if wait <= 0)
        outcome = self._writer.apply(key, [Write(Delete(REVISIONS, each), [key]) for each in due])
        return outcome.requeue(*(wait for wait in waits if wait > 0))

    def _until_stalled(self, module: Module) -> float | None:
        deadline, now = stall_deadline(module), self._now()
        # The extra second covers a deadline that passed while this status was being made.
        left = (deadline - now).total_seconds() + 1 if deadline else 0
        return left if left > 0 else None

    def _plan(self, module: ResolvedModule) -> tuple[list[Write], list[Problem]]:
        if module.spec.module_loader and not module.problems:
            metrics.start_at_zero(module.key)
        stored, in_use = self._caches.revisions_of[module.key], None
        if len(stored) > revisions.HISTORY and not module.frozen:
            with self._results.summary(module) as summary:
                in_use = summary.drivers.keys() | summary.plugins.keys()
        namespace = None
        if not module.problems and revisions.need_namespace(module.snapshot, stored):
            named = f"metadata.name={module.key.namespace}"
            namespace = next(self._client.list(NAMESPACES, fields=named), None)
        return list(plan_admission(module, stored, in_use, namespace)), []

    def _plan_deletion(self, module: ResolvedModule) -> tuple[list[Write], list[Problem]]:
        """The finalizer goes when the summary, and then the server, show nothing left."""
        assert module.module is not None
        with self._results.summary(module) as summary:
            if summary.results:
                return [], []
        if left := self._leftovers(module.key):
            return [], [Problem("Deleting", f"waiting for {join_first(left)}")]
        return list(plan_release(module.module, self._caches.revisions_of[module.key])), []

    def _leftovers(self, key: Key) -> list[str]:
        """Ask the server, since a cache may not have heard yet of what we made."""
        if len(labels.module_in_use(*key).partition("/")[2]) > MAX_LABEL:
            return []  # Too long a name for a label: nothing was ever made for it.
        client, named = self._client, f"{labels.MODULE_NAME}={key.name}"
        sets = client.list(DAEMON_SETS, key.namespace, labels=named)
        ours = (s for s in sets if made_for_its_module(s.metadata) and pods.role_of(s.metadata))
        left = [f"DaemonSet {each.metadata.name}" for each in ours]
        made = filter(_made_by_us, client.list(PODS, key.namespace, labels=named))
        left += [f"Pod {pod.metadata.name}" for pod in made]
        configs = client.list(NMCS, labels=labels.module_in_use(*key))
        left += [f"NodeModulesConfig {nmc.metadata.name}" for nmc in configs]
        try:
            owned = f"{named},{labels.MODULE_NAMESPACE}={key.namespace}"
            classes = client.list(DEVICE_CLASSES, labels=owned)
            return left + [f"DeviceClass {each.metadata.name}" for each in classes]
        except NotServedError:
            return left

    def _findings(
        self, module: ResolvedModule, stored: Module, own: list[Problem]
    ) -> tuple[Findings | None, bool]:
        """Also say whether they include a failure that the last manager reported."""
        reported = self._results.problems(module)
        if not reported.keys() >= _REPORTERS:
            return None, False  # Each of them enqueues us when it reports.
        kernels = reported.pop(overview.CONDITION, [])
        problems = [*own, *(problem for found in reported.values() for problem in found)]
        with self._results.summary(module) as summary:
            nodes = {reason: set(names) for reason, names in summary.reasons.items()}
            traits = (Trait.ELIGIBLE, Trait.WANTED, Trait.AVAILABLE)
            counts = Counts(*map(summary.traits.count, traits))
            faults = summary.own_faults(), summary.node_faults()
            notes = mixed_digests(summary.digests)
            unvisited = Trait.UNVISITED in summary.traits
        states = {reason.state for reason in nodes}
        inherited = []
        if State.WRITE_FAILED not in {*states, *(problem.reason for problem in problems)}:
            waiting = bool(problems) or not all(state.settled for state in states)
            if self._may_yet_rediscover(waiting=waiting, unvisited=unvisited):
                inherited = stored_write_failures(stored.status.conditions)
        mic = self._caches.mics.get(module.key)
        rebuilt = (mic.status if mic else stored.status).image_rebuild_trigger_generation
        found = Findings(nodes, counts, problems + inherited + notes, rebuilt, kernels, *faults)
        return found, bool(inherited)

    def _may_yet_rediscover(self, *, waiting: bool, unvisited: bool) -> bool:
        """A new manager has forgotten the failing writes. That must not pass for a recovery."""
        age = (self._now() - (self._leading_since or self._now())).total_seconds()
        patience = _REDISCOVERY_SECONDS + (CONFLICT_SECONDS if waiting else 0)
        return age < patience or (waiting and unvisited)


def _is_ours_to_release(module: Module) -> bool:
    return labels.MODULE_FINALIZER in module.metadata.finalizers


def _made_by_us(pod: Pod) -> bool:
    owner = pod.metadata.controller
    if owner and owner.kind == DAEMON_SETS.kind:
        # Our DaemonSets' Pods have the finalizer until they are deleted.
        return pod.metadata.deleting or labels.NODE_LABELER_FINALIZER in pod.metadata.finalizers
    return owner is not None and owner.kind in (NMCS.kind, MICS.kind)
