"""Keeps a PreflightValidation's verdicts.

It makes a ModuleImagesConfig for each Module and architecture, and reads the verdict from that
config's status. Such a config is never edited, so its status is always about its spec.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from controllers.helpers.watches import COALESCE_SECONDS, edited
from controllers.runtime.backoff import Failure
from controllers.runtime.controller import Watch, each, itself
from controllers.runtime.writer import Writer
from controllers.state.caches import Caches
from informers.resource import Key
from informers.store import Store
from informers.writes import Action, Create, Delete, Patch, Write
from kmm import labels
from kmm.api.core import Node
from kmm.api.images import MICS, MicSpec, ModuleImagesConfig
from kmm.api.module import Module
from kmm.api.preflight import PREFLIGHTS, PreflightValidation, Verification
from kmm.rules import names
from kmm.rules.images import image_configs
from kmm.rules.images.kernels import ARCHITECTURE_LABEL
from kmm.rules.module import preflight
from kmm.rules.module.preflight import Result
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.text import truncate


@dataclass(frozen=True)
class ModulePlan:
    """What the preflight has found out about one Module, and what it still needs."""

    result: Result
    configs: Sequence[ModuleImagesConfig] = ()
    """The existing configs that are still in use."""
    writes: Sequence[Write] = ()


class PreflightReconciler:
    def __init__(
        self, caches: Caches, preflights: Store[PreflightValidation], writer: Writer
    ) -> None:
        self._caches = caches
        self._preflights = preflights
        self._writer = writer
        self._configs_of = caches.mics.index(_preflight_of)

    def watches(self) -> Iterable[Watch[Any, Key]]:
        after_node = self._after_node_change
        return [
            Watch(self._preflights, itself),
            Watch(self._caches.modules, self._after_module_change),
            Watch(self._caches.nodes, after_node, delay=COALESCE_SECONDS, predicate=after_node),
            Watch(self._caches.mics, each(_preflight_of), delay=0.2),
        ]

    def _after_module_change(self, old: Module | None, new: Module | None) -> list[Key]:
        return self._all() if edited(old, new) or _relabelled(old, new) else []

    def _after_node_change(self, old: Node | None, new: Node | None) -> list[Key]:
        return self._all() if _relabelled(old, new) else []

    def _all(self) -> list[Key]:
        return [each.metadata.key for each in self._preflights.all()]

    def reconcile(self, key: Key) -> float | None:
        if self._preflights.unreadable(key):
            return None
        validation, configs = self._preflights.get(key), self._configs_of[key]
        if validation and validation.metadata.deleting:
            validation = None
        plans = self._plan_modules(validation, configs) if validation else {}
        outcome = self._writer.apply((key, "configs"), plan_configs(plans, configs))
        # The status quotes a config that cannot be created, so it is planned second.
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        status = plan_status(validation, plans, outcome.failures, now) if validation else []
        recorded = self._writer.apply(key, status)
        outcome.errors += recorded.errors
        return outcome.requeue(recorded.retry_after)

    def _plan_modules(
        self, validation: PreflightValidation, configs: Sequence[ModuleImagesConfig]
    ) -> dict[Key, ModulePlan]:
        modules = [module.metadata for module in self._caches.modules.all()]
        absent = preflight.absent_modules(validation.spec, modules)
        plans = dict.fromkeys(absent, ModulePlan(Result("Failure", "there is no such Module")))
        for meta in modules:
            if preflight.covers(validation.spec, meta):
                module = self._caches.resolve(meta.key)
                plans[meta.key] = plan_module(
                    validation, module, self._architectures(module), configs
                )
        return plans

    def _architectures(self, module: ResolvedModule) -> set[str]:
        nodes = (node.metadata.labels for node in self._caches.nodes.all())
        selected = (have for have in nodes if names.matches(module.spec.selector, have))
        return {have.get(ARCHITECTURE_LABEL, "") for have in selected}


def plan_module(
    validation: PreflightValidation,
    module: ResolvedModule,
    architectures: Iterable[str],
    configs: Sequence[ModuleImagesConfig],
) -> ModulePlan:
    wanted = preflight.trial_configs(validation.spec, module, architectures)
    if isinstance(wanted, Result):
        return ModulePlan(wanted)
    if module.module and labels.MODULE_FINALIZER not in module.module.metadata.finalizers:
        return ModulePlan(Result("InProgress", "the Module is new"))
    own = [config for config in configs if _is_for(config, validation, module.key)]
    existing, missing = [], []
    for spec in wanted:
        if config := next((c for c in own if image_configs.equivalent(c.spec, spec)), None):
            existing.append(config)
        else:
            missing.append(spec)
    results = [preflight.result_of(config, existing) for config in existing]
    results += [Result("InProgress", f"looking for {spec.images[0].image}") for spec in missing]
    writes = [_create(validation, module.key, spec) for spec in missing]
    return ModulePlan(preflight.worst(results), existing, writes)


def plan_configs(
    plans: Mapping[Key, ModulePlan], configs: Sequence[ModuleImagesConfig]
) -> list[Write]:
    in_use = {config.metadata.uid for plan in plans.values() for config in plan.configs}
    unused = (c for c in configs if c.metadata.uid not in in_use and not c.metadata.deleting)
    deletions = [Write(Delete(MICS, config), [config.metadata.key]) for config in unused]
    return [*(write for plan in plans.values() for write in plan.writes), *deletions]


def plan_status(
    validation: PreflightValidation,
    plans: Mapping[Key, ModulePlan],
    failures: Sequence[Failure],
    now: str,
) -> list[Write]:
    results = {key: plans[key].result for key in sorted(plans)}
    for failure in failures:
        failed = Result("Failure", truncate(failure.message))
        results |= {key: failed for key in failure.subjects if key in results}
    before = {Key(each.namespace, each.name): each for each in validation.status.modules}
    after = {}
    for key, (status, reason) in results.items():
        old = before.get(key)
        since = old.last_transition_time if old and old.verification_status == status else now
        stage: Literal["Image", "Done"] = "Image" if status == "InProgress" else "Done"
        after[key] = Verification(key.name, key.namespace, status, stage, since, reason)
    if after == before:
        return []
    body = {"status": {"modules": list(after.values())}}
    return [Write(Patch(PREFLIGHTS, validation, body, status=True), [validation.metadata.key])]


def _create(validation: PreflightValidation, module: Key, spec: MicSpec) -> Write:
    metadata = {
        "name": names.unique(f"{module.name}-preflight", validation.metadata.uid, spec),
        "namespace": module.namespace,
        "labels": {labels.MODULE_NAME: module.name},
        "ownerReferences": [PREFLIGHTS.as_owner(validation)],
    }
    fields = {"module": str(module), "image": spec.images[0].image}
    action = Action("preflight", f"{PREFLIGHTS.kind} {validation.metadata.name} asks", fields)
    return Write(Create(MICS, {"metadata": metadata, "spec": spec}), [module], [action])


def _is_for(config: ModuleImagesConfig, validation: PreflightValidation, module: Key) -> bool:
    owner = config.metadata.controller
    is_ours = owner is not None and owner.uid == validation.metadata.uid
    return is_ours and not config.metadata.deleting and image_configs.module_of(config) == module


def _preflight_of(config: ModuleImagesConfig) -> list[Key]:
    owner = config.metadata.controller
    return [Key("", owner.name)] if owner and owner.kind == PREFLIGHTS.kind else []


def _relabelled(old: Module | Node | None, new: Module | Node | None) -> bool:
    return not (old and new and old.metadata.labels == new.metadata.labels)
