"""The life cycle that a Module's DRA driver and device plugin share."""

from collections.abc import Iterable
from typing import Any

from controllers.helpers import daemonset_writes
from controllers.helpers.cluster import Cluster
from controllers.helpers.daemonset import daemon_set
from controllers.helpers.survey import Survey
from controllers.helpers.wake import COALESCE_SECONDS, intent_watches
from controllers.helpers.writes import Attempts, set_status
from controllers.runtime.controller import Watch
from informers.client import Client
from informers.resource import Key
from kmm import labels
from kmm.api.core import DAEMON_SETS, DaemonSet, Json
from kmm.api.module import DRA, MODULES, Counts, Module, Plugin
from kmm.rules import plugins, pods, taints
from kmm.rules.conditions import Finding
from kmm.rules.intent import Intent
from kmm.rules.plugins import Needed
from kmm.rules.verdict import State, some

_UPDATING = "UpdatingPlugin"
_DAEMON_SET_WAKES_US = (_UPDATING, State.PLUGIN_FAILED)


class PluginReconciler:
    role: labels.Role
    status_field: str

    def __init__(self, cluster: Cluster, survey: Survey, client: Client) -> None:
        self._cluster = cluster
        self._survey = survey
        self._client = client

    def watches(self) -> Iterable[Watch[Any, Key]]:
        return [
            *intent_watches(self._cluster),
            Watch(self._cluster.daemon_sets, self._of_role, delay=COALESCE_SECONDS),
        ]

    def _of_role(self, old: DaemonSet | None, new: DaemonSet | None) -> set[Key]:
        metas = [each.metadata for each in (old, new) if each]
        return {pods.module_of(meta) for meta in metas if pods.role_of(meta) == self.role}

    def reconcile(self, key: Key) -> float | None:
        intent, attempts = self._cluster.intent(key), Attempts()
        again = None if intent.frozen else self._converge(intent, attempts)
        if intent.module and not intent.frozen:
            with attempts.attempt("status"):
                self._write_status(intent, intent.module)
        self._survey.found(intent, self.role, attempts.findings)
        attempts.raise_errors()
        return again

    def _sets(self, key: Key) -> list[DaemonSet]:
        sets = self._cluster.daemon_sets_of[key]
        return [each for each in sets if pods.role_of(each.metadata) == self.role]

    def _converge(self, intent: Intent, attempts: Attempts) -> float | None:
        """Return when to look again, if something waits on a change that will not wake us."""
        sets = self._sets(intent.key)
        if intent.role != self.role and not sets:
            return None
        with self._survey.tally(intent) as tally:
            plan = plugins.plan(intent, self.role, sets, tally.versions.keys(), tally.served.keys())
            held = any(state is State.WAITING_FOR_HOLDERS for state, _ in tally.reasons)

        waiting = False
        for surplus in (*plan.twins, *plan.retired):
            if (surplus in plan.twins and not held) or plugins.idle(
                surplus, self._cluster.pods_of[intent.key], self._cluster.nodes.all(), held=held
            ):
                with attempts.attempt(f"DaemonSet {surplus.metadata.name}"):
                    self._client.delete(DAEMON_SETS, surplus)
            else:
                waiting = True
        for needed in plan.needed:
            desired = daemon_set(intent.key, intent.spec, needed.plugin, needed.version)
            with attempts.attempt(f"DaemonSet {desired['metadata']['name']}"):
                if finding := self._apply(intent, needed, desired):
                    attempts.findings.append(finding)
                    waiting = waiting or finding.reason not in _DAEMON_SET_WAKES_US
        return COALESCE_SECONDS if waiting else None

    def _apply(self, intent: Intent, needed: Needed, desired: Json) -> Finding | None:
        """Create or update a DaemonSet, and say what it still waits for."""
        assert intent.module is not None
        owner, existing = MODULES.as_owner(intent.module), needed.existing
        if existing and daemonset_writes.is_as_written(existing, desired, owner):
            return self._progress(existing, desired)
        if obstacle := self._obstacle(intent, needed, desired):
            return obstacle
        if existing is None:
            return self._progress(daemonset_writes.create(self._client, desired, owner), desired)
        if stranded := self._stranded(intent, needed.plugin):
            # New Pods get the new template, and no running one is restarted for it.
            held = desired | {"spec": desired["spec"] | {"updateStrategy": {"type": "OnDelete"}}}
            if not daemonset_writes.is_as_written(existing, held, owner):
                daemonset_writes.update(self._client, existing, held, owner)
            message = f"a taint would keep the driver from its holders on {some(stranded)}"
            return Finding(State.WAITING_FOR_HOLDERS, message)
        updated = daemonset_writes.update(self._client, existing, desired, owner)
        return self._progress(updated, desired)

    def _progress(self, existing: DaemonSet, desired: Json) -> Finding | None:
        name, status = existing.metadata.name, existing.status
        if status.observed_generation < existing.metadata.generation:
            return Finding(_UPDATING, f"{name} is starting its Pods")
        updated, wanted = status.updated_number_scheduled, status.desired_number_scheduled
        if updated >= wanted:
            return None
        if not updated and (refusal := daemonset_writes.pod_refusal(self._client, desired)):
            return Finding(State.PLUGIN_FAILED, pods.brief(refusal), failed=True)
        return Finding(_UPDATING, f"{name} has updated {updated} of {wanted} Pods")

    def _obstacle(self, intent: Intent, needed: Needed, desired: Json) -> Finding | None:
        """Say why a new template would stop a Pod that must stay, or start one that must not."""
        cluster = self._cluster
        if needed.existing and isinstance(needed.plugin, DRA):
            driver = needed.existing.spec.template.metadata.annotations.get(labels.DRA_DRIVER, "")
            if driver != needed.plugin.driver_name and (claims := cluster.claims_for[driver]):
                held = some(claim.metadata.key for claim in claims)
                return Finding(State.WAITING_FOR_HOLDERS, f"{driver} stays for the claims {held}")
        nodes = plugins.unprepared(
            intent,
            needed,
            desired["spec"]["template"]["spec"]["nodeSelector"],
            cluster.nodes.all(),
            lambda node: cluster.site(node).verdict(intent.key),
        )
        message = f"the DaemonSet waits for the labels of {some(nodes)}"
        return Finding("LabellingNodes", message) if nodes else None

    def _stranded(self, intent: Intent, plugin: Plugin) -> list[str]:
        """Name the nodes with holders where a DRA driver, once stopped, could not start again."""
        if intent.spec.module_loader or not isinstance(plugin, DRA):
            return []
        held = self._cluster.nodes_holding(plugin.driver_name)
        return [
            node.metadata.name
            for node in filter(None, (self._cluster.nodes.get(Key("", name)) for name in held))
            if any(map(taints.bars_plugins, taints.untolerated(node, intent.spec.tolerations)))
        ]

    def _write_status(self, intent: Intent, module: Module) -> None:
        sets = self._sets(intent.key)
        have = module.status.dra if self.role == "dra" else module.status.device_plugin
        if intent.role == self.role:
            with self._survey.tally(intent) as tally:
                eligible = tally.marks.count("eligible")
            counts = Counts(eligible, eligible, sum(s.status.number_available for s in sets))
            if counts != have:
                set_status(self._client, module, {self.status_field: counts})
        elif not sets and not intent.gone and have not in (None, Counts()):
            set_status(self._client, module, {self.status_field: None})
