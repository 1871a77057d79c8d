"""KMM's own metrics. None is per node, and a deleted Module's series disappear."""

from collections import Counter as Count
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import get_args

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from controllers.state.caches import Caches
from controllers.state.results import NodeResults
from informers.resource import Key
from informers.store import Store
from kmm.api.module import Module
from kmm.api.preflight import PreflightValidation
from kmm.api.rollout import Rollout
from kmm.rules.pods import Action, Worker
from kmm.rules.rollout.summary import ModuleSummary, Trait
from kmm.rules.states import State

_MODULE = ["namespace", "name"]
_HELD = (
    *(State.REMOVAL_HELD, State.PAUSED, State.DEFERRED, State.SKIPPED),
    *(State.WAITING_FOR_OWNER, State.SHARED_DRIVER, State.WAITING_FOR_REBOOT),
    *(State.QUARANTINED, State.NEEDS_REBOOT),
)
"""The states that may last until somebody acts."""
WORKER_SECONDS = Histogram(
    "kmm_worker_duration_seconds",
    "From a worker Pod's creation until it succeeded",
    [*_MODULE, "action"],
    buckets=(1, 2.5, 5, 10, 30, 60, 120, 300, 600),
)
WORKER_FAILURES = Counter("kmm_worker_failures", "Workers that began to fail", [*_MODULE, "action"])


def start_at_zero(module: Key) -> None:
    """Prometheus sees no increase in a series that is born at 1."""
    for action in get_args(Action):
        WORKER_FAILURES.labels(*module, action)
        if action in ("Load", "Unload"):
            WORKER_SECONDS.labels(*module, action)


def forget(module: Key) -> None:
    for action in get_args(Action):
        for metric in (WORKER_SECONDS, WORKER_FAILURES):
            with suppress(KeyError):  # prometheus-client 0.21 raises it for an absent series.
                metric.remove(*module, action)


def observe_duration(module: Key, worker: Worker) -> None:
    began, ended = worker.pod.metadata.creation_timestamp, worker.exit
    if began and ended and ended.finished_at:
        took = datetime.fromisoformat(ended.finished_at) - datetime.fromisoformat(began)
        WORKER_SECONDS.labels(*module, worker.action).observe(max(0, took.total_seconds()))


class ModuleMetrics(Collector):
    """Reads the caches at each scrape."""

    def __init__(
        self, caches: Caches, results: NodeResults, preflights: Store[PreflightValidation]
    ) -> None:
        self._caches = caches
        self._results = results
        self._preflights = preflights

    def collect(self) -> Iterator[GaugeMetricFamily]:
        modules = self._caches.modules.all()
        yield from _totals(modules)
        preflights = len(self._preflights.all())
        yield GaugeMetricFamily("kmm_preflight_num", "PreflightValidations", preflights)
        yield from _arguments(modules)
        nodes = _gauge("kmm_module_nodes", "A Module's nodes, by state", "state")
        conditions = _gauge("kmm_module_condition", "1 if the condition is true", "condition")
        progress = _gauge("kmm_rollout_nodes", "A rolling Module's nodes, by progress", "state")
        failed = _gauge("kmm_rollout_failed", "1 if a node did not become healthy")
        paused = _gauge("kmm_rollout_paused", "1 if the rollout is paused")
        aborted = _gauge("kmm_rollout_aborted", "1 if the rollout was aborted")
        window = _gauge("kmm_rollout_next_window_timestamp_seconds", "0 unless a window is awaited")
        held = _gauge("kmm_module_held_nodes", "Nodes that may need an administrator", "state")
        unhealthy = _gauge("kmm_module_unhealthy_nodes", "Nodes whose fault outlasts the deadline")
        for module in modules:
            key, rollout = module.metadata.key, module.status.rollout
            with self._results.as_it_is(key) as summary:
                if summary is None:
                    continue
                by_state = _by_state(summary)
                unhealthy.add_metric(key, summary.traits.count(Trait.UNHEALTHY))
                by_progress = _by_progress(summary, rollout) if rollout else {}
            for family, counts in ((nodes, by_state), (progress, by_progress)):
                for state, count in counts.items():
                    family.add_metric([*key, state], count)
            for state in _HELD:
                held.add_metric([*key, state], by_state.get(state, 0))
            for each in module.status.conditions:
                conditions.add_metric([*key, each.type], each.status == "True")
            if rollout:
                failed.add_metric(key, rollout.failure is not None)
                paused.add_metric(key, module.spec.upgrade_policy.paused)
                aborted.add_metric(key, rollout.aborted)
                opening = rollout.next_window
                window.add_metric(key, opening.timestamp() if opening else 0)
        yield from (nodes, held, unhealthy, conditions, progress, failed, paused, aborted, window)


def _totals(modules: list[Module]) -> Iterator[GaugeMetricFamily]:
    containers = [m.spec.module_loader.container for m in modules if m.spec.module_loader]
    built = sum(bool(c.build or any(m.build for m in c.kernel_mappings)) for c in containers)
    signed = sum(bool(c.sign or any(m.sign for m in c.kernel_mappings)) for c in containers)
    plugins = sum(module.spec.device_plugin is not None for module in modules)
    yield GaugeMetricFamily("kmm_module_num", "Modules", len(modules))
    yield GaugeMetricFamily("kmm_device_plugin_num", "Modules with a device plugin", plugins)
    yield GaugeMetricFamily("kmm_in_cluster_build_num", "Modules with a build", built)
    yield GaugeMetricFamily("kmm_in_cluster_sign_num", "Modules with signing", signed)


def _gauge(name: str, meaning: str, *more: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, meaning, labels=[*_MODULE, *more])


def _arguments(modules: list[Module]) -> Iterator[GaugeMetricFamily]:
    plain = _gauge("kmm_modprobe_args", "A Module's args.load", "modprobeArgs")
    raw = _gauge("kmm_modprobe_raw_args", "A Module's rawArgs.load", "modprobeRawArgs")
    for module in modules:
        if loader := module.spec.module_loader:
            modprobe = loader.container.modprobe
            for family, arguments in ((plain, modprobe.args), (raw, modprobe.raw_args)):
                if arguments.load:
                    family.add_metric([*module.metadata.key, ",".join(arguments.load)], 1)
    yield from (plain, raw)


def _by_state(summary: ModuleSummary) -> dict[str, int]:
    counts: Count[str] = Count()
    for reason, names in summary.reasons.items():
        counts[reason.state] += len(names)
    return counts


def _by_progress(summary: ModuleSummary, rollout: Rollout) -> dict[str, int]:
    upgrading = {each.node for each in rollout.nodes}
    assigned, outdated, skipped = (
        summary.traits.get(trait, set()) - upgrading
        for trait in (Trait.ASSIGNED, Trait.OUTDATED, Trait.SKIPPED)
    )
    unloaded = summary.traits.get(Trait.WANTED, set()) - summary.traits.get(Trait.AVAILABLE, set())
    return {
        "updated": len(assigned - outdated - unloaded),
        "upgrading": len(upgrading),
        "pending": len(outdated - skipped),
        "skipped": len(skipped),
    }
