"""A cluster's ManifestWork: what the hub reads from it, and how it writes it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from informers.resource import Key, Meta
from informers.writes import Action, Create, Patch, Write
from kmm import labels
from kmm.api.core import Json
from kmm.api.hub import ManagedClusterModule
from kmm.api.module import MODULES
from kmm.api.ocm import (
    MANAGED_CLUSTERS,
    MANIFEST_WORKS,
    ORPHAN,
    ManagedCluster,
    ManifestWork,
    ModuleManifest,
    Workload,
    WorkSpec,
)
from kmm.rules import names
from kmm.rules.hub.delivery import Delivery
from kmm.rules.hub.feedback import manifest_config
from kmm.rules.hub.revisions import (
    owned_metadata,
    with_immediate_settings,
    without_immediate_settings,
)
from kmm.rules.hub.turns import ClusterTurn


@dataclass(frozen=True, slots=True)
class ClusterAssignment:
    """All that the hub decides for a cluster."""

    delivery: Delivery
    turn: ClusterTurn | None = None
    retry: str = ""
    """The retry annotation of the cluster's Module."""


def read_assignment(work: ManifestWork | None) -> ClusterAssignment | None:
    """The Go hub's ManifestWorks name no revision."""
    if work is None or (module := work.module) is None:
        return None
    notes, turn = work.metadata.annotations, None
    if labels.FLEET_TURN in notes:
        with suppress(msgspec.DecodeError):
            turn = msgspec.json.decode(notes[labels.FLEET_TURN], type=ClusterTurn)
    spec = without_immediate_settings(module.spec)
    delivery = Delivery(notes.get(labels.FLEET_REVISION, ""), module.metadata.namespace, spec)
    return ClusterAssignment(
        delivery, turn, module.metadata.annotations.get(labels.ROLLOUT_RETRY, "")
    )


def selector_was_edited(fleet: ManagedClusterModule, work: ManifestWork) -> bool:
    """Whether the selector has changed since it last selected the ManifestWork's cluster."""
    return work.metadata.annotations.get(labels.FLEET_SELECTOR) != names.digest(fleet.spec.selector)


def work_spec(fleet: ManagedClusterModule, assignment: ClusterAssignment) -> WorkSpec:
    module = Key(assignment.delivery.namespace, fleet.metadata.name)
    spec = with_immediate_settings(assignment.delivery.spec, fleet.spec.module_spec)
    notes = {labels.SPEC_HASH: names.digest(spec)}
    if assignment.retry:
        notes[labels.ROLLOUT_RETRY] = assignment.retry
    metadata = Meta(module.name, module.namespace, annotations=notes)
    manifest = ModuleManifest(MODULES.api_version(), MODULES.kind, metadata, spec)
    return WorkSpec(Workload((manifest,)), (manifest_config(module),), ORPHAN)


def plan_work(
    fleet: ManagedClusterModule,
    cluster: ManagedCluster,
    work: ManifestWork | None,
    assignment: ClusterAssignment,
    actions: Sequence[Action],
) -> Write | None:
    turn = msgspec.json.encode(assignment.turn).decode() if assignment.turn else None
    notes = {
        labels.FLEET_REVISION: assignment.delivery.revision or None,
        labels.FLEET_TURN: turn,
        labels.FLEET_SELECTOR: names.digest(fleet.spec.selector),
    }
    metadata = owned_metadata(fleet, cluster.metadata.name, fleet.metadata.name)
    # With a second owner, it outlasts a foreground deletion until the hub has removed its Module.
    plain_owner = {"controller": False, "blockOwnerDeletion": False}
    metadata["ownerReferences"].append(MANAGED_CLUSTERS.as_owner(cluster) | plain_owner)
    spec, subjects = work_spec(fleet, assignment), [fleet.metadata.key]
    if work is None:
        metadata["annotations"] = {name: value for name, value in notes.items() if value}
        create = Create(MANIFEST_WORKS, {"metadata": metadata, "spec": spec})
        return Write(create, subjects, actions, independent=True)

    body: Json = {}
    owners = {each.uid for each in work.metadata.owner_references}
    if any(work.metadata.annotations.get(name) != value for name, value in notes.items()):
        body["metadata"] = {"annotations": notes}
    if not owners >= {fleet.metadata.uid, cluster.metadata.uid}:
        # A backup was restored, or the owner was deleted with --cascade=orphan and made again.
        body.setdefault("metadata", {})["ownerReferences"] = metadata["ownerReferences"]
    if work.spec != spec:
        body["spec"] = spec
    if not body:
        return None
    return Write(Patch(MANIFEST_WORKS, work, body), subjects, actions, independent=True)
