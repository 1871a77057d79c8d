"""Keeps a Module's ModuleImagesConfig at the images that its nodes need."""

from collections.abc import Iterable
from typing import Any

from controllers.helpers.watches import COALESCE_SECONDS, module_watches
from controllers.images import takeover
from controllers.images.requesters import CONFIG_REVIEWED, as_problems
from controllers.runtime.controller import Watch, itself
from controllers.runtime.writer import Writer
from controllers.state.caches import Caches
from controllers.state.coming_kernels import ComingKernels, changed_records
from controllers.state.results import NodeResults
from informers.client import Client
from informers.resource import Key
from informers.writes import Create, Delete, Patch, Request, Write
from kmm import labels
from kmm.api.core import Json
from kmm.api.images import MICS, MicSpec, ModuleImagesConfig
from kmm.api.module import MODULES, Module
from kmm.manifests.settings import Settings
from kmm.rules.images import image_configs
from kmm.rules.module.conditions import Problem


class ModuleImagesReconciler:
    def __init__(
        self,
        caches: Caches,
        results: NodeResults,
        client: Client,
        writer: Writer,
        settings: Settings,
        coming: ComingKernels,
    ) -> None:
        self._coming = coming
        self._caches = caches
        self._results = results
        self._client = client
        self._writer = writer
        self._settings = settings

    def watches(self) -> Iterable[Watch[Any, Key]]:
        return [
            *module_watches(self._caches),
            Watch(self._caches.mics, itself),
            Watch(self._caches.nodes, changed_records, COALESCE_SECONDS, predicate=changed_records),
        ]

    def reconcile(self, key: Key) -> float | None:
        resolved, config = self._caches.resolve(key), self._caches.mics.get(key)
        if resolved.frozen or self._caches.mics.unreadable(key):
            return None
        module, wanted = resolved.module, None
        if module and not resolved.gone and resolved.spec.module_loader:
            with self._results.summary(resolved) as summary:
                needed = summary.images()
            needed += [image for image in self._coming.images(resolved) if image not in needed]
            wanted = image_configs.for_nodes(module, needed)
            if self._settings.managed:
                wanted = image_configs.made_elsewhere(wanted)
        requests = plan_config(module, config, wanted)
        if any(isinstance(each, Delete) for each in requests) and self._is_stale(key, module):
            requests = []
        outcome = self._writer.apply(key, [Write(request, [key]) for request in requests])
        problems = [*_name_taken(config, wanted), *as_problems(outcome.failures)]
        self._results.found(resolved, CONFIG_REVIEWED, problems)
        return outcome.requeue()

    def _is_stale(self, key: Key, cached: Module | None) -> bool:
        """The cache of Modules may be behind that of the configs."""
        live = self._client.get(MODULES, key)
        return (live and live.metadata.uid) != (cached and cached.metadata.uid)


def plan_config(
    module: Module | None, config: ModuleImagesConfig | None, wanted: MicSpec | None
) -> list[Request]:
    """Without a wanted spec, the Module has no use for a config."""
    if config is None:
        return [_create(module, wanted)] if module and wanted else []
    if config.metadata.deleting or _other_owner(config):
        return []
    made_for = _module_uid(config)
    if module and wanted and made_for in ("", module.metadata.uid):
        return _update(module, config, wanted)
    return [Delete(MICS, config)] if made_for else []


def _create(module: Module, spec: MicSpec) -> Create:
    namespace, name = module.metadata.key
    metadata: Json = {"name": name, "namespace": namespace, "labels": {labels.MODULE_NAME: name}}
    if module.metadata.deleting:
        # Its deletion is held back. The garbage collector would remove what it owns at once.
        metadata["annotations"] = {labels.APPLIED: module.metadata.uid}
    else:
        metadata["ownerReferences"] = [MODULES.as_owner(module)]
    return Create(MICS, {"metadata": metadata, "spec": spec})


def _update(module: Module, config: ModuleImagesConfig, spec: MicSpec) -> list[Request]:
    requests: list[Request] = []
    # A restored backup may have lost its owners.
    if not (config.metadata.owner_references or module.metadata.deleting):
        owned = {"metadata": {"ownerReferences": [MODULES.as_owner(module)]}}
        requests.append(Patch(MICS, config, owned))
    if takeover.needs_no_update(config, spec):
        return requests
    return requests + image_configs.update_spec(config, spec)


def _module_uid(config: ModuleImagesConfig) -> str:
    """Return the UID of the Module that the config was made for, or "" if that is lost."""
    owner = config.metadata.controller
    return owner.uid if owner else config.metadata.annotations.get(labels.APPLIED, "")


def _other_owner(config: ModuleImagesConfig) -> str:
    owner = config.metadata.controller
    return f"{owner.kind} {owner.name}" if owner and owner.kind != MODULES.kind else ""


def _name_taken(config: ModuleImagesConfig | None, wanted: MicSpec | None) -> list[Problem]:
    if not (config and wanted and (owner := _other_owner(config))):
        return []
    message = f"{MICS.kind} {config.metadata.name} belongs to {owner}"
    return [Problem("WriteFailed", message, failed=True)]
