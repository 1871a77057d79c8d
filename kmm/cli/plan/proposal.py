"""The manager's caches as they would be just after a manifest was applied."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from controllers.state.caches import Caches
from controllers.state.earlier_formats import migrate_revision
from informers.cache import Cache
from informers.client import JSON_PATCH, Client
from informers.resource import Key, Meta
from informers.transport import ApiError
from kmm import labels
from kmm.api.core import CONFIG_MAPS, Json
from kmm.api.module import MODULES, Module
from kmm.api.revision import Revision
from kmm.cli.target import unless_forbidden
from kmm.cli.terminal import plain, warn
from kmm.manifests.image_pods import DOCKERFILE_KEY
from kmm.rules.module.ledger import page_of
from kmm.rules.module.resolved import resolve_module
from kmm.rules.module.revisions import snapshot_of
from kmm.rules.node.assignment import assignment_of
from kmm.rules.rollout import outcome
from kmm.rules.rollout.removals import NO_LIMIT

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_COPIED = (
    "modules",
    "nodes",
    "nmcs",
    "mics",
    "pods",
    "daemon_sets",
    "revisions",
    "claims",
    "slices",
)


def as_stored(
    client: Client, module: Module, document: Json, stored: Module | None, now: datetime
) -> Module:
    """Return the Module as the API server would hold it, once a dry run has accepted it."""
    if stored is None:
        _dry_run(client, module, None)
        meta = replace(module.metadata, generation=1, creation_timestamp=f"{now:%FT%TZ}")
        return Module(meta, module.spec)
    if stored.metadata.deleting:
        raise click.ClickException(f"{stored.metadata.key} is being deleted; plan once it is gone")
    current, spec = client.get_json(client.path(MODULES, *stored.metadata.key)), module.spec
    if stored.spec.upgrade_policy.paused and keeps_pause(document, current["metadata"]):
        spec = replace(spec, upgrade_policy=replace(spec.upgrade_policy, paused=True))
    _dry_run(client, replace(module, spec=spec), stored)
    generation = stored.metadata.generation + (spec != stored.spec)
    annotations = applied_annotations(module.metadata.annotations, current["metadata"])
    meta = replace(stored.metadata, generation=generation, annotations=annotations)
    return Module(meta, spec, stored.status)


def applied_annotations(manifest: dict[str, str], metadata: Json) -> dict[str, str]:
    """Annotations retry, abort and approve. Applying removes those that the last manifest had."""
    have = metadata.get("annotations", {})
    kept = {
        k: v for k, v in have.items() if not _was_applied(metadata, "metadata", "annotations", k)
    }
    return kept | manifest


def keeps_pause(document: Json, metadata: Json) -> bool:
    """Applying a manifest leaves a field alone that neither it nor its predecessor names."""
    paused = ("spec", "upgradePolicy", "paused")
    return not (_has(document, *paused) or _was_applied(metadata, *paused))


def _was_applied(metadata: Json, *path: str) -> bool:
    last_applied = msgspec.json.decode(metadata.get("annotations", {}).get(_LAST_APPLIED, "{}"))
    on_server = (e for e in metadata.get("managedFields", ()) if e["operation"] == "Apply")
    fields = [f"f:{name}" for name in path]
    return _has(last_applied, *path) or any(_has(e, "fieldsV1", *fields) for e in on_server)


def edited_dockerfiles(client: Client, dockerfiles: Mapping[Key, str]) -> Iterator[Key]:
    """Name the ConfigMaps whose Dockerfile is known to differ from the cluster's."""
    for key, dockerfile in dockerfiles.items():
        with unless_forbidden():
            stored = client.get(CONFIG_MAPS, key)
            if stored is None or stored.data.get(DOCKERFILE_KEY) != dockerfile:
                yield key


def without_guards(module: Module) -> Module:
    """Return the Module as it would act once it is resumed and its removals are approved."""
    policy = replace(module.spec.upgrade_policy, paused=False, max_removals=NO_LIMIT)
    return replace(module, spec=replace(module.spec, upgrade_policy=policy))


def caches_with(client: Client, present: Caches, modules: Sequence[Module]) -> Caches:
    """Copy the caches, and add the Modules with what the manager writes before any node changes.

    That is the finalizer, the spec's ControllerRevision and status.rollout.
    """
    caches = Caches(Cache(client))
    added: dict[str, list[Any]] = {name: [] for name in _COPIED}
    for module in modules:
        key, history = (
            module.metadata.key,
            [*map(migrate_revision, present.revisions_of[module.metadata.key])],
        )
        revision = _recorded(module, history)
        others = [each for each in history if each.data != revision.data]
        resolved = resolve_module(key, module, [*others, revision])
        rollout = None
        if resolved.rolling:
            marked = {n.metadata.name: assignment_of(n, key) for n in present.nodes_in_rollout[key]}
            assignments = {name: each for name, each in marked.items() if each}
            rollout = outcome.resumed(resolved, page_of(revision).stop, revision.revision)
            rollout = outcome.concluded(resolved, rollout, assignments, outcome.Evidence())
        meta = replace(module.metadata, finalizers=(labels.MODULE_FINALIZER,))
        added["modules"].append(Module(meta, module.spec, replace(module.status, rollout=rollout)))
        added["revisions"].append(revision)
    for name, objects in added.items():
        # Of two objects with one name, a store keeps the later.
        getattr(caches, name).replace([*getattr(present, name).all(), *objects], 0, rewind=True)
    if caches.has_users_without_claims():
        with unless_forbidden():
            caches.census.refresh(client, caches.pod_selectors(), datetime.now(UTC))
    return caches


def _recorded(module: Module, history: Sequence[Revision]) -> Revision:
    namespace, name = module.metadata.key
    snapshot, newest = snapshot_of(module.spec), max((r.revision for r in history), default=0)
    if known := next((each for each in history if each.data == snapshot), None):
        return known if known.revision == newest else replace(known, revision=newest + 1)
    owner = {labels.MODULE_NAME: name, labels.MODULE_NAMESPACE: namespace}
    return Revision(Meta(f"{name}-planned", namespace, labels=owner), newest + 1, snapshot)


def _dry_run(client: Client, module: Module, stored: Module | None) -> None:
    """Only the server knows the rules for an update, and the cluster's own policies."""
    key, dry_run = module.metadata.key, {"dryRun": "All"}
    try:
        if stored:
            patch = [{"op": "add", "path": "/spec", "value": module.spec}]
            path = client.path(MODULES, *key)
            client.transport.request(
                "PATCH", path, query=dry_run, body=patch, content_type=JSON_PATCH
            )
        else:
            meta = {**key._asdict(), "labels": module.metadata.labels}
            header = {"apiVersion": MODULES.api_version(), "kind": MODULES.kind}
            body = {**header, "metadata": meta, "spec": module.spec}
            path = client.path(MODULES, key.namespace)
            client.transport.request("POST", path, query=dry_run, body=body)
    except ApiError as error:
        unauthorized = error.code == 403 and 'resource "modules"' in str(error)
        # The manifest may bring the Module's namespace along.
        if not unauthorized and error.code != 404:
            raise click.ClickException(plain(f"{key} would be refused: {error}")) from None
        warn(f"{key} was not tried on the API server: {error}")


def _has(value: Any, *path: str) -> bool:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value is not None
