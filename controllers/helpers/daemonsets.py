"""The writes that create and update a plugin's DaemonSet. Pure.

The server's defaults hide whether a spec is still ours. So an annotation records a hash of what we
wrote and the generation that it gave: anybody else's edit moves the generation on.
"""

from dataclasses import dataclass, replace

from msgspec import convert, structs, to_builtins

from informers.resource import Key
from informers.writes import Create, Patch, ReplaceFields, Request
from kmm import labels
from kmm.api.core import DAEMON_SETS, DaemonSet, Json, Toleration
from kmm.api.module import MODULES
from kmm.api.revision import Snapshot
from kmm.manifests.daemonset import ON_DELETE, ROLLING_UPDATE, daemon_set
from kmm.manifests.settings import KUBELET_ROOT_DIR
from kmm.rules import names, taints
from kmm.rules.module.plugins import DEFAULT_HEALTH_PORT
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import id_of, plugin_of
from kmm.rules.node.assignment import encode

_RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"


@dataclass(frozen=True, slots=True)
class DesiredSet:
    body: Json
    owner: Json | None
    annotations: dict[str, str]
    has_repair: bool = False

    @property
    def key(self) -> Key:
        return Key(self.body["metadata"]["namespace"], self.body["metadata"]["name"])

    @property
    def pod_spec(self) -> Json:
        spec: Json = self.body["spec"]["template"]["spec"]
        return spec

    @property
    def tolerations(self) -> tuple[Toleration, ...]:
        return convert(to_builtins(self.pod_spec["tolerations"]), tuple[Toleration, ...])

    @property
    def hash(self) -> str:
        body = self.body if self.has_repair else self.without_quarantine().body
        return names.digest(body, self.owner)

    def without_quarantine(self) -> "DesiredSet":
        """A DaemonSet of the first two stored formats does not tolerate the quarantine.

        That alone is worth a restart of its Pods only if its own Module may quarantine nodes.
        """
        others = [t for t in self.pod_spec["tolerations"] if t != to_builtins(taints.QUARANTINED)]
        spec, template = self.body["spec"], self.body["spec"]["template"]
        template = template | {"spec": self.pod_spec | {"tolerations": others}}
        return replace(self, body=self.body | {"spec": spec | {"template": template}})

    def with_strategy(self, strategy: Json) -> "DesiredSet":
        return replace(
            self, body=self.body | {"spec": self.body["spec"] | {"updateStrategy": strategy}}
        )

    def was_written_to(self, existing: DaemonSet) -> bool:
        """Whether our last write was this, with either update strategy."""
        written = existing.metadata.annotations.get(labels.APPLIED, "").partition("/")[0]
        return any(self.with_strategy(each).hash == written for each in (ROLLING_UPDATE, ON_DELETE))


def desired_set(
    module: ResolvedModule,
    snapshot: Snapshot,
    schedule: str,
    port: int = DEFAULT_HEALTH_PORT,
    more_tolerations: tuple[Toleration, ...] = (),
    kubelet_root_dir: str = KUBELET_ROOT_DIR,
) -> DesiredSet:
    plugin, stored = plugin_of(snapshot), module.module
    assert plugin is not None
    assert stored is not None
    has_loader = bool(snapshot.driver)
    spec = structs.replace(module.spec, tolerations=module.spec.tolerations + more_tolerations)
    body = daemon_set(
        module.key,
        spec,
        plugin,
        schedule,
        has_loader=has_loader,
        health_port=port,
        kubelet_root_dir=kubelet_root_dir,
    )
    annotations = {labels.PLUGIN_REVISION: encode(id_of(snapshot).plugin) or ""}
    if port != DEFAULT_HEALTH_PORT:
        annotations[labels.HEALTH_PORT] = str(port)
    # The garbage collector would take at once what a deleted Module owns.
    owner = None if stored.metadata.deleting else MODULES.as_owner(stored)
    return DesiredSet(body, owner, annotations, module.spec.repair is not None)


def is_untouched(existing: DaemonSet) -> bool:
    """Whether nobody has edited its spec since our last write."""
    meta = existing.metadata
    return meta.annotations.get(labels.APPLIED, "").endswith(f"/{meta.generation}")


def is_as_written(existing: DaemonSet, desired: DesiredSet) -> bool:
    meta = existing.metadata
    return (
        names.matches(_annotations(desired, meta.generation), meta.annotations)
        and names.matches(desired.body["metadata"]["labels"], meta.labels)
        and (meta.controller is not None or desired.owner is None)
    )


def create(desired: DesiredSet) -> Create:
    ours = {"ownerReferences": _owners(desired), "annotations": _annotations(desired, 1)}
    return Create(DAEMON_SETS, desired.body | {"metadata": desired.body["metadata"] | ours})


def update(existing: DaemonSet, desired: DesiredSet) -> Request:
    if _does_without_quarantine(existing, desired):
        desired = desired.without_quarantine()
    old, spec = existing.metadata, desired.body["spec"]
    if names.matches(_annotations(desired, old.generation + 1), old.annotations):
        # Our last update changed nothing in the spec, so the generation stayed where it was.
        corrected = {"metadata": {"annotations": _annotations(desired, old.generation)}}
        return Patch(DAEMON_SETS, existing, corrected)
    template, notes = spec["template"], existing.spec.template.metadata.annotations
    restarted = {_RESTARTED_AT: notes[_RESTARTED_AT]} if _RESTARTED_AT in notes else {}
    pod_meta = template["metadata"] | {
        # The selector cannot change, and may hold an older release's labels.
        "labels": template["metadata"]["labels"] | existing.spec.selector.match_labels,
        "annotations": template["metadata"]["annotations"] | restarted,
    }
    others = [each for each in old.owner_references if not each.controller]
    fields = {
        "/metadata/labels": old.labels | desired.body["metadata"]["labels"],
        "/metadata/annotations": old.annotations | _annotations(desired, old.generation + 1),
        "/metadata/ownerReferences": [*others, *_owners(desired)],
        "/spec/template": template | {"metadata": pod_meta},
        "/spec/updateStrategy": spec["updateStrategy"],
    }
    return ReplaceFields(DAEMON_SETS, existing, fields)


def _does_without_quarantine(existing: DaemonSet, desired: DesiredSet) -> bool:
    """It gets the toleration along with its next plugin, which restarts the Pods anyway."""
    have = existing.metadata.annotations
    keeps_plugin = labels.APPLIED in have and names.matches(desired.annotations, have)
    lacks_it = taints.QUARANTINED not in existing.spec.template.spec.tolerations
    return keeps_plugin and lacks_it and not desired.has_repair


def _owners(desired: DesiredSet) -> list[Json]:
    return [desired.owner] if desired.owner else []


def _annotations(desired: DesiredSet, generation: int) -> dict[str, str]:
    return desired.annotations | {labels.APPLIED: f"{desired.hash}/{generation}"}
