"""The life cycle that a Module's DRA driver and device plugin share."""

from collections.abc import Iterable
from typing import Any

from controllers.helpers.cluster import Cluster
from controllers.helpers.daemonset import daemon_set
from controllers.helpers.survey import Survey
from controllers.helpers.wake import COALESCE_SECONDS, edited
from controllers.helpers.writes import Attempts, set_status
from controllers.runtime.controller import Watch, each
from informers.client import Client
from informers.resource import Key
from kmm import labels
from kmm.api.core import DAEMON_SETS, DaemonSet, Json
from kmm.api.module import MODULES, Counts, Module, ModuleSpec, ModuleStatus, Plugin
from kmm.api.revision import Snapshot
from kmm.rules import names, pods
from kmm.rules.conditions import Finding
from kmm.rules.intent import Intent
from kmm.rules.verdict import State, some

_RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"


class PluginReconciler:
    role: labels.Role
    status_field: str

    def __init__(self, cluster: Cluster, survey: Survey, client: Client) -> None:
        self._cluster = cluster
        self._survey = survey
        self._client = client

    def _plugin(self, source: ModuleSpec | Snapshot) -> Plugin | None:
        return source.dra if self.role == "dra" else source.device_plugin

    def _counts(self, status: ModuleStatus) -> Counts | None:
        return status.dra if self.role == "dra" else status.device_plugin

    def watches(self) -> Iterable[Watch[Any, Key]]:
        module_of = each(lambda obj: [pods.module_of(obj.metadata)])
        return [
            Watch(self._cluster.modules, edited),
            Watch(self._cluster.revisions, module_of),
            Watch(self._cluster.daemon_sets, self._of_role, delay=COALESCE_SECONDS),
        ]

    def _of_role(self, old: DaemonSet | None, new: DaemonSet | None) -> set[Key]:
        metas = [each.metadata for each in (old, new) if each]
        return {pods.module_of(meta) for meta in metas if pods.role_of(meta) == self.role}

    def reconcile(self, key: Key) -> float | None:
        intent, attempts = self._cluster.intent(key), Attempts()
        waiting = not intent.frozen and self._converge(intent, attempts)
        if intent.module and not intent.frozen:
            with attempts.attempt("status"):
                self._write_status(intent, intent.module)
        self._survey.found(intent, self.role, attempts.findings)
        attempts.raise_errors()
        return COALESCE_SECONDS if waiting else None

    def _sets(self, key: Key) -> list[DaemonSet]:
        sets = (
            s for s in self._cluster.daemon_sets_of[key] if pods.role_of(s.metadata) == self.role
        )
        return sorted(sets, key=lambda s: (s.metadata.creation_timestamp, s.metadata.name))

    def _converge(self, intent: Intent, attempts: Attempts) -> bool:
        """Return whether something waits on a change that will not wake us."""
        plugin = None if intent.gone else self._plugin(intent.spec)
        sets = self._sets(intent.key)
        if plugin is None and not sets:
            return False
        with self._survey.tally(intent) as tally:
            named, served = set(tally.versions), set(tally.served)
            held = any(state is State.WAITING_FOR_HOLDERS for state, _ in tally.reasons)
        current = intent.spec.version
        served = served - {""} if current else set()
        named |= {upgrade.previous.version for upgrade in intent.upgrades.values()}
        needed = {current, *served, *(named - {""} if current else ())} if plugin else set()

        waiting, by_version = False, dict[str, DaemonSet]()
        for existing in sets:
            meta, version = existing.metadata, pods.version_of(existing.metadata)
            twin = by_version.setdefault(version, existing) is not existing
            if meta.deleting or (version in needed and not twin):
                continue
            if (twin and not held) or self._idle(existing, held):
                with attempts.attempt(f"DaemonSet {meta.name}"):
                    self._client.delete(DAEMON_SETS, existing)
            else:
                waiting = True
        if plugin is None:
            return waiting
        # An earlier version's DaemonSet is only ever restored: an update would restart its Pods.
        for version in sorted({current, *(served - by_version.keys())}):
            earlier = (self._plugin(s) for s in intent.snapshots if s.container.version == version)
            source = plugin if version == current else next(filter(None, earlier), plugin)
            desired = daemon_set(intent.key, intent.spec, source, version)
            with attempts.attempt(f"DaemonSet {desired['metadata']['name']}"):
                if finding := self._apply(intent, desired, version, by_version.get(version)):
                    attempts.findings.append(finding)
                    waiting = True
        return waiting

    def _idle(self, existing: DaemonSet, held: bool) -> bool:
        """Whether deleting a DaemonSet takes nothing from anybody."""
        module, uid = pods.module_of(existing.metadata), existing.metadata.uid
        gates = {labels.ready(*module), labels.plugin_target(*module, self.role)}
        if gates.isdisjoint(existing.spec.template.spec.node_selector):
            return not held  # The Go operator's, without a loader: no label of ours empties it.
        owners = (pod.metadata.controller for pod in self._cluster.pods_of[module])
        if any(owner and owner.uid == uid for owner in owners):
            return False
        return not any(pods.runs_on(existing, n.metadata.labels) for n in self._cluster.nodes.all())

    def _apply(
        self, intent: Intent, desired: Json, version: str, existing: DaemonSet | None
    ) -> Finding | None:
        """Create or update a DaemonSet, or say why not yet.

        The server's defaults hide whether a spec is still ours, so an annotation records what we
        wrote and the generation that gave: anybody else's edit moves the generation on.
        """
        assert intent.module is not None
        owner = MODULES.as_owner(intent.module)
        written = names.digest(desired, owner)
        meta, template = desired["metadata"], desired["spec"]["template"]
        if existing and _is_as_written(existing, written, meta["labels"]):
            status = existing.status
            done = status.observed_generation >= existing.metadata.generation
            if done and status.updated_number_scheduled >= status.desired_number_scheduled:
                return None
            updated = f"{status.updated_number_scheduled} of {status.desired_number_scheduled}"
            return Finding("UpdatingPlugin", f"{existing.metadata.name} has updated {updated} Pods")
        if obstacle := self._obstacle(intent, template, version, existing):
            return obstacle
        if existing is None:
            meta |= {"ownerReferences": [owner], "annotations": {labels.APPLIED: f"{written}/1"}}
            existing = self._client.create(DAEMON_SETS, desired)
        else:
            existing = self._update(existing, desired, owner, written)
        return Finding("UpdatingPlugin", f"{existing.metadata.name} is starting its Pods")

    def _update(self, existing: DaemonSet, desired: Json, owner: Json, written: str) -> DaemonSet:
        old, template = existing.metadata, desired["spec"]["template"]
        # The selector cannot change, and may hold an older release's labels.
        template["metadata"]["labels"] |= existing.spec.selector.match_labels
        if restarted := existing.spec.template.metadata.annotations.get(_RESTARTED_AT):
            template["metadata"]["annotations"][_RESTARTED_AT] = restarted
        stamp = {labels.APPLIED: f"{written}/{old.generation + 1}"}
        others = [each for each in old.owner_references if not each.controller]
        fields = {
            "/metadata/labels": old.labels | desired["metadata"]["labels"],
            "/metadata/annotations": old.annotations | stamp,
            "/metadata/ownerReferences": [*others, owner],
            "/spec/template": template,
            "/spec/updateStrategy": desired["spec"]["updateStrategy"],
        }
        new = self._client.replace_fields(DAEMON_SETS, existing, fields)
        if new.metadata.generation == old.generation:
            stamp = {labels.APPLIED: f"{written}/{old.generation}"}
            new = self._client.patch(DAEMON_SETS, new, {"metadata": {"annotations": stamp}})
        return new

    def _obstacle(
        self, intent: Intent, template: Json, version: str, existing: DaemonSet | None
    ) -> Finding | None:
        """Say why a new template would stop a Pod that must stay, or start one that must not."""
        key, selector = intent.key, template["spec"]["nodeSelector"]
        if existing:
            before = existing.spec.template
            driver = before.metadata.annotations.get(labels.DRA_DRIVER, "")
            renamed = driver != template["metadata"]["annotations"].get(labels.DRA_DRIVER)
            if renamed and (claims := self._cluster.claims_for[driver]):
                held = some(claim.metadata.key for claim in claims)
                return Finding(State.WAITING_FOR_HOLDERS, f"{driver} stays for the claims {held}")
            if before.spec.node_selector == selector:
                return None
        unready = []
        for node in self._cluster.nodes.all():
            have = node.metadata.labels
            selected = pods.selects(selector, key, version, have)
            running = existing is not None and pods.runs_on(existing, have)
            if selected != running:
                verdict = self._cluster.site(node).verdict(key)
                settled = {k: v for k, v in (have | verdict.labels).items() if v is not None}
                held_here = running and verdict.state is State.WAITING_FOR_HOLDERS
                if held_here or pods.selects(selector, key, version, settled) != selected:
                    unready.append(node.metadata.name)
        message = f"the DaemonSet waits for the labels of {some(unready)}"
        return Finding("LabellingNodes", message) if unready else None

    def _write_status(self, intent: Intent, module: Module) -> None:
        sets, have = self._sets(intent.key), self._counts(module.status)
        if intent.role == self.role:
            with self._survey.tally(intent) as tally:
                eligible = tally.marks.count("eligible")
            counts = Counts(eligible, eligible, sum(s.status.number_available for s in sets))
            if counts != have:
                set_status(self._client, module, {self.status_field: counts})
        elif not sets and not intent.gone and have not in (None, Counts()):
            set_status(self._client, module, {self.status_field: None})


def _is_as_written(existing: DaemonSet, written: str, marks: dict[str, str]) -> bool:
    meta = existing.metadata
    stamped = meta.annotations.get(labels.APPLIED) == f"{written}/{meta.generation}"
    return stamped and meta.controller is not None and names.matches(marks, meta.labels)
