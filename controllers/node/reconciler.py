"""Brings one node to what its Modules ask: its NodeModulesConfig, labels, taints and Pods.

Each write causes a watch event, which triggers the reconcile that takes the next step.
"""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from controllers.node.actions import recorded_worker
from controllers.node.observe import Observation, observe
from controllers.node.plan import POLL_SECONDS, NodeWork, plan_work
from controllers.node.pod_writes import removal
from controllers.node.watches import NodeWatches
from controllers.runtime.clock import utc_now
from controllers.runtime.controller import Watch
from controllers.runtime.writer import Outcome, Writer
from controllers.state import metrics
from controllers.state.caches import Caches
from controllers.state.results import NodeResults
from informers.client import Client
from informers.resource import Key
from informers.writes import Action, Delete, Event, Write
from kmm.api.core import NODES, Node
from kmm.api.nmc import NMCS, NodeModulesConfig
from kmm.manifests.settings import Settings
from kmm.rules import pods
from kmm.rules.node.workers import FAILING
from kmm.rules.rollout.snapshot import NodeSnapshot
from kmm.rules.rollout.summary import NodeResult, concerns, result_of
from kmm.rules.text import truncate

_FAILED_ACTIONS = {state: action for action, state in FAILING.items()}


class NodeReconciler:
    def __init__(
        self,
        caches: Caches,
        results: NodeResults,
        client: Client,
        writer: Writer,
        settings: Settings,
        now: Callable[[], datetime] = utc_now,
    ) -> None:
        self._now = now
        self._caches = caches
        self._results = results
        self._client = client
        self._writer = writer
        self._settings = settings
        self._leading_since: datetime | None = None

    def watches(self) -> Iterable[Watch[Any, str]]:
        return NodeWatches(self._caches, self._results).watches()

    def reconcile(self, name: str) -> float | None:
        key, caches = Key("", name), self._caches
        if why := caches.nodes.unreadable(key) or caches.nmcs.unreadable(key):
            return self._leave_alone(name, why)
        node = caches.nodes.get(key)
        if node is None or _belongs_to_a_namesake(caches.nmcs.get(key), node):
            return self._clean_up_after(name)

        seen = observe(caches, self._client, node, self._results.modules(name))
        results = {key: self._results.result(key, name) for key in seen.modules}
        seen = replace(seen, vitals={key: each.vitals for key, each in results.items() if each})
        work = self._plan(seen)
        if edited := [key for key in seen.modules if not self._file(work, key)]:
            # Whoever reads the summary must be able to rely on it, so act on nothing unfiled.
            work = self._plan(replace(seen, modules=[k for k in seen.modules if k not in edited]))
        outcome = self._writer.apply(name, work.writes)
        self._report(seen, work, outcome)
        return outcome.requeue(work.requeue_after, 0 if edited else None)

    def _plan(self, seen: Observation) -> NodeWork:
        now = self._now()
        self._leading_since = self._leading_since or now
        return plan_work(seen, self._settings, now, self._leading_since)

    def _file(self, work: NodeWork, key: Key) -> bool:
        snapshot, name = work.snapshot, work.snapshot.node.metadata.name
        before, result = self._results.result(key, name) or NodeResult(), None
        if concerns(snapshot, key):
            upgrade = work.upgrades.get(key)
            result = result_of(snapshot, key)
            result = result._replace(
                was_healthy=result.was_healthy or before.was_healthy,
                waiting_for=upgrade.progress.waiting_for if upgrade else "",
                blocked=upgrade is not None and upgrade.blocked,
                vitals=work.vitals.get(key, before.vitals),
                write_failure=before.write_failure,
                reconciled_state=snapshot.plan(key).state,
            )
        if not self._results.file(snapshot.resolve(key), name, result):
            return False
        # With no earlier state the manager has restarted, and the failure is old news.
        if result and before.reconciled_state not in (None, result.reconciled_state):
            self._announce_failure(snapshot, key)
        return True

    def _announce_failure(self, snapshot: NodeSnapshot, key: Key) -> None:
        state, detail = snapshot.plan(key).reason
        if action := _FAILED_ACTIONS.get(state):
            metrics.WORKER_FAILURES.labels(*key, action).inc()
            self._writer.record(Event(NODES, snapshot.node, "Warning", state, f"{key}: {detail}"))

    def _report(self, seen: Observation, work: NodeWork, outcome: Outcome) -> None:
        name = seen.snapshot.node.metadata.name
        failures = {key: each.message for each in outcome.failures for key in each.subjects}
        for key, error in seen.unread.items():
            if error:
                self._results.file_write_failure(key, name, error)
        for key in seen.modules:
            # The node's name in a Pod's would make each node's failure a group of its own.
            message = truncate(failures.get(key, "").replace(f"-{name}-", "-NODE-"))
            self._results.file_write_failure(key, name, message)
        for key, plan in work.plans.items():
            worker = recorded_worker(work.snapshot, key, plan)
            if worker and key not in outcome.unfinished and work.snapshot.resolve(key).module:
                metrics.observe_duration(key, worker)

    def _leave_alone(self, name: str, why: str) -> float:
        """What cannot be decoded must not pass for absent, or we would load or unload by it."""
        for key in self._results.modules(name):
            message = f"its Node or NodeModulesConfig cannot be read, so it is left alone: {why}"
            self._results.file_write_failure(key, name, truncate(message))
        return 5 * POLL_SECONDS

    def _clean_up_after(self, name: str) -> float | None:
        """Remove what was made for a node that is gone, or that a namesake has replaced."""
        key, writes = Key("", name), list[Write]()
        nmc = self._caches.nmcs.get(key)
        own_pods = [pod for pod in self._caches.pods_on[name] if pods.made_for_node(pod)]
        if nmc or own_pods:
            live, cached = self._client.get(NODES, key), self._caches.nodes.get(key)
            if (live and live.metadata.uid) != (cached and cached.metadata.uid):
                return POLL_SECONDS
            requests = [each for pod in own_pods for each in removal(pod, force=live is None)]
            writes = [Write(request, [key]) for request in requests]
        if nmc:
            action = Action("forget node", "its Node was deleted", {"node": name})
            writes.append(Write(Delete(NMCS, nmc), [key], [action]))
        outcome = self._writer.apply(name, writes)
        self._results.forget_node(name)
        return outcome.requeue()


def _belongs_to_a_namesake(nmc: NodeModulesConfig | None, node: Node) -> bool:
    owners = nmc.metadata.owner_references if nmc else ()
    return any(each.kind == NODES.kind and each.uid != node.metadata.uid for each in owners)
