"""The life cycle that a Module's DRA driver and device plugin share."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from controllers.helpers.daemonsets import DesiredSet
from controllers.helpers.plugin_plan import (
    Observation,
    PluginPlan,
    plan_identification,
    plan_plugin,
)
from controllers.helpers.status import problems_of, set_status
from controllers.helpers.watches import COALESCE_SECONDS, module_watches
from controllers.runtime.backoff import is_refusal
from controllers.runtime.controller import Watch
from controllers.runtime.writer import Writer
from controllers.state.caches import Caches
from controllers.state.results import NodeResults
from informers.client import Client
from informers.resource import Key
from informers.transport import ApiError
from informers.writes import Create, Patch, Write
from kmm import labels
from kmm.api.core import DAEMON_SETS, PODS, DaemonSet
from kmm.api.module import Counts
from kmm.manifests.settings import KUBELET_ROOT_DIR
from kmm.rules import pods
from kmm.rules.module.conditions import Problem
from kmm.rules.module.plugins import InUse
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.rollout.summary import Trait
from kmm.rules.states import State
from kmm.rules.text import truncate

REFUSAL_POLL_SECONDS = 10.0
"""No watch tells us that the server takes a DaemonSet's Pods again."""
_QUOTA_REMEDY = (
    "; on GKE, give the namespace a ResourceQuota whose scopeSelector has the PriorityClass"
    " system-node-critical"
)


class PluginReconciler:
    role: labels.Role
    status_field: str

    def __init__(
        self,
        caches: Caches,
        results: NodeResults,
        client: Client,
        writer: Writer,
        kubelet_root_dir: str = KUBELET_ROOT_DIR,
    ) -> None:
        self._caches = caches
        self._results = results
        self._client = client
        self._writer = writer
        self._kubelet_root_dir = kubelet_root_dir

    def watches(self) -> Iterable[Watch[Any, Key]]:
        return [
            *module_watches(self._caches),
            Watch(self._caches.daemon_sets, self._of_role, delay=COALESCE_SECONDS),
        ]

    def _of_role(self, old: DaemonSet | None, new: DaemonSet | None) -> set[Key]:
        metas = [each.metadata for each in (old, new) if each]
        return {pods.module_of(meta) for meta in metas if pods.role_of(meta) == self.role}

    def reconcile(self, key: Key) -> float | None:
        module = self._caches.resolve(key)
        if module.frozen and module.restores_daemon_sets:
            plan = self._plan_daemon_sets(module)
        elif module.frozen:
            # In a rollout, a Module stays frozen until its DaemonSets are identified.
            identifies = (
                module.rolling and not module.problems and module.snapshot in module.snapshots
            )
            plan = plan_identification(module, self.role) if identifies else PluginPlan()
        else:
            plan = self._plan(module)
            plan.writes += self._plan_status(module)
        outcome = self._writer.apply(key, plan.writes)
        refusals = list(filter(None, map(self._pod_refusal, plan.podless)))
        self._results.found(module, self.role, plan.problems + refusals + problems_of(outcome))
        return outcome.requeue(plan.poll_seconds, REFUSAL_POLL_SECONDS if refusals else None)

    def _plan(self, module: ResolvedModule) -> PluginPlan:
        with self._results.summary(module) as summary:
            roles = {slot.role for slot, _ in summary.kept} | {p.role for p in summary.plugins}
        if self.role not in {module.spec.role, *roles} and not self._sets(module.key):
            return PluginPlan()
        if not module.gone and (takeover := plan_identification(module, self.role)).writes:
            return takeover
        return self._plan_daemon_sets(module)

    def _plan_daemon_sets(self, module: ResolvedModule) -> PluginPlan:
        plan = plan_plugin(self._observe(module))
        return replace(plan, writes=[self._unless_mislaid(module, each) for each in plan.writes])

    def _sets(self, key: Key) -> list[DaemonSet]:
        sets = self._caches.daemon_sets_of[key]
        return [each for each in sets if pods.role_of(each.metadata) == self.role]

    def _observe(self, module: ResolvedModule) -> Observation:
        caches = self._caches
        with self._results.summary(module) as summary:
            in_use = InUse(
                set(summary.versions),
                set(summary.served),
                set(summary.plugins),
                set(summary.on_old_driver),
                set(summary.kept),
            )
            kept = summary.may_have_holders()
            held = bool(summary.traits.keys() & {Trait.REMOVAL_HELD, Trait.KEEPS_TOLERATIONS})
        others = (m.metadata.key for m in caches.modules.all() if m.spec.dra and self.role == "dra")
        return Observation(
            module,
            self.role,
            self._sets(module.key),
            in_use,
            caches.nodes.all(),
            caches.pods_of[module.key],
            lambda node: caches.snapshot(node).plan(module.key),
            kept_for_users=kept,
            removals_held=held,
            claims=lambda driver: {c.metadata.key: c.nodes for c in caches.claims_for[driver]},
            neighbours=[caches.resolve(key) for key in others if key != module.key],
            kubelet_root_dir=self._kubelet_root_dir,
        )

    def _unless_mislaid(self, module: ResolvedModule, write: Write) -> Write:
        """One of ours that has lost a label is in no cache. It only needs its labels back."""
        request = write.request
        found = self._client.get(DAEMON_SETS, request.key) if isinstance(request, Create) else None
        owner = found.metadata.controller if found else None
        if not (isinstance(request, Create) and found and owner and module.module):
            return write
        relabel = Patch(
            DAEMON_SETS, found, {"metadata": {"labels": request.body["metadata"]["labels"]}}
        )
        return Write(relabel, write.subjects) if owner.uid == module.module.metadata.uid else write

    def _plan_status(self, module: ResolvedModule) -> Iterator[Write]:
        if module.module is None:
            return
        sets, status = self._sets(module.key), module.module.status
        have = status.dra if self.role == "dra" else status.device_plugin
        if module.role == self.role:
            with self._results.summary(module) as summary:
                eligible = summary.traits.count(Trait.ELIGIBLE)
            counts: Counts | None = Counts(
                eligible, eligible, sum(s.status.number_available for s in sets)
            )
        elif module.gone and have:
            # While a Module is deleted, this counts down the plugins that are left.
            counts = Counts(0, 0, sum(s.status.number_available for s in sets))
        elif sets or have in (None, Counts()):
            return
        else:
            counts = None
        if counts != have:
            yield set_status(module.module, {self.status_field: counts})

    def _pod_refusal(self, desired: DesiredSet) -> Problem | None:
        """Ask, by a dry run, why the server would refuse a DaemonSet's Pods."""
        template = desired.body["spec"]["template"]
        pod = template | {"metadata": template["metadata"] | {"name": desired.key.name}}
        path = self._client.path(PODS, desired.key.namespace)
        try:
            self._client.transport.request("POST", path, query={"dryRun": "All"}, body=pod)
        except ApiError as error:
            if not (is_refusal(error) or error.code >= 500):
                raise
            remedy = (
                _QUOTA_REMEDY if "insufficient quota to match these scopes" in str(error) else ""
            )
            return Problem(State.PLUGIN_FAILED, truncate(str(error)) + remedy, failed=True)
        return None
