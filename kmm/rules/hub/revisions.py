"""The specs that a ManagedClusterModule has had, and which of them is proven.

Each is a ControllerRevision, whose number is 0 until the spec is proven. None is ever edited: a
proof stores the spec again with the highest number, and the earlier copy is then deleted.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from informers.resource import Object
from informers.writes import Action, Delete, Write
from kmm import labels
from kmm.api.core import Json
from kmm.api.hub import (
    FLEET_REVISIONS,
    MANAGED_CLUSTER_MODULES,
    FleetRevision,
    FleetSnapshot,
    ManagedClusterModule,
)
from kmm.api.module import ModuleSpec
from kmm.rules import controller_revisions, names


@dataclass(frozen=True, slots=True)
class SpecRevision:
    name: str
    """A hash of the snapshot."""
    snapshot: FleetSnapshot

    @staticmethod
    def of(snapshot: FleetSnapshot) -> "SpecRevision":
        return SpecRevision(names.digest(snapshot), snapshot)


@dataclass(frozen=True, slots=True)
class History:
    latest: SpecRevision
    """The spec as it is now, stored or not."""
    proven: SpecRevision | None
    by_name: Mapping[str, SpecRevision]
    stored: Sequence[FleetRevision]
    """The last proven first."""


def read_history(fleet: ManagedClusterModule, stored: Iterable[FleetRevision]) -> History:
    spec = without_immediate_settings(fleet.spec.module_spec)
    latest = SpecRevision.of(FleetSnapshot(fleet.spec.spoke_namespace, spec))
    ours = (each for each in stored if not belongs_to_namesake(fleet, each))
    ranked = sorted(ours, key=lambda each: -each.revision)
    # A Module in another namespace is another Module, and must not be handed out again.
    usable = [each for each in ranked if each.data.spoke_namespace == fleet.spec.spoke_namespace]
    revisions = [SpecRevision.of(each.data) for each in usable]
    proven = revisions[0] if usable and usable[0].revision else None
    return History(latest, proven, {each.name: each for each in (*revisions, latest)}, ranked)


def is_orphaning(fleet: ManagedClusterModule, stored: Iterable[FleetRevision]) -> bool:
    """Whether it is being deleted with --cascade=orphan.

    The garbage collector's finalizer says so only briefly. After that, the sign is a revision that
    was made for this very object, and has lost its owner.
    """
    ownerless = (each for each in stored if each.metadata.controller is None)
    return "orphan" in fleet.metadata.finalizers or any(
        each.metadata.name == _stored_name(fleet, each.data, each.revision) for each in ownerless
    )


def belongs_to_namesake(fleet: ManagedClusterModule, obj: Object) -> bool:
    """Whether it is left over from a deleted owner, and so awaits the garbage collector."""
    owner = obj.metadata.controller
    return owner is not None and owner.uid != fleet.metadata.uid


def with_immediate_settings(spec: ModuleSpec, source: ModuleSpec) -> ModuleSpec:
    """Copy the settings that reach all clusters at once, and so are part of no revision."""
    policy = replace(spec.upgrade_policy, paused=source.upgrade_policy.paused)
    return replace(spec, upgrade_policy=policy, kernel_updates=source.kernel_updates)


def without_immediate_settings(spec: ModuleSpec) -> ModuleSpec:
    return with_immediate_settings(spec, ModuleSpec({}))


def owned_metadata(fleet: ManagedClusterModule, namespace: str, name: str) -> Json:
    """Return the metadata of an object that the hub makes for a ManagedClusterModule."""
    return {
        "name": name,
        "namespace": namespace,
        "labels": {labels.MANAGED_CLUSTER_MODULE: fleet.metadata.name},
        "ownerReferences": [MANAGED_CLUSTER_MODULES.as_owner(fleet)],
    }


def plan_history(
    fleet: ManagedClusterModule,
    namespace: str,
    history: History,
    in_use: Collection[str],
    latest_is_proven: bool,
) -> Iterator[Write]:
    """Store the latest spec, record that it is proven, and delete the copies that nothing needs."""
    latest, subjects = history.latest, [fleet.metadata.key]
    copies = [each for each in history.stored if each.data == latest.snapshot]
    trusted = bool(copies) and latest_is_proven and history.proven != latest
    number = history.stored[0].revision + 1 if trusted else copies[0].revision if copies else 0
    name = _stored_name(fleet, latest.snapshot, number)
    if not any(each.metadata.name == name for each in copies):
        fields = {"managed_cluster_module": fleet.metadata.name, "revision": latest.name}
        action = (
            Action("trust revision", "it has proven itself, and no cluster awaits it", fields)
            if trusted
            else Action("record revision", "clusters may come to need it", fields)
        )
        metadata = owned_metadata(fleet, namespace, name)
        create = controller_revisions.create(FLEET_REVISIONS, metadata, number, latest.snapshot)
        # No cluster gets a spec that is not stored.
        yield Write(create, subjects, [action], independent=bool(copies))
        return

    unmet = {*in_use, history.proven.name if history.proven else ""} - {latest.name}
    for each in history.stored:
        if (revision := SpecRevision.of(each.data).name) in unmet:
            unmet.remove(revision)
        elif each.metadata.name != name:
            yield Write(Delete(FLEET_REVISIONS, each), subjects, independent=True)


def _stored_name(fleet: ManagedClusterModule, snapshot: FleetSnapshot, number: int) -> str:
    return names.unique(fleet.metadata.name, fleet.metadata.uid, snapshot, number)
