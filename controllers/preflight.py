"""Keeps a PreflightValidation's verdicts.

It makes a ModuleImagesConfig for each image of each Module, and reads the verdict from that
config's status. Such a config is never edited, so its status is always about its spec. Once an
image exists, a Pod checks its files.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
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
from kmm.api.core import PODS, Json, Node, Pod
from kmm.api.images import MICS, MicSpec, ModuleImagesConfig
from kmm.api.module import Module
from kmm.api.preflight import PREFLIGHTS, PreflightValidation, Verification
from kmm.manifests.kernel_check_pod import kernel_check_pod
from kmm.manifests.settings import Settings
from kmm.rules import names, pods
from kmm.rules.images import image_configs
from kmm.rules.images.jobs import SCHEDULING_SECONDS
from kmm.rules.images.kernels import ARCHITECTURE_LABEL, architecture_of
from kmm.rules.module import kernel_check, preflight
from kmm.rules.module.preflight import Result
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_revision
from kmm.rules.node.assignment import Assignment, assignment_of
from kmm.rules.text import truncate


@dataclass(frozen=True)
class ModulePlan:
    """What the preflight has found out about one Module, and what it still needs."""

    result: Result
    configs: Sequence[ModuleImagesConfig] = ()
    """The existing configs that are still in use."""
    writes: Sequence[Write] = ()
    checks: Sequence[Pod] = ()
    """The existing Pods that are still in use."""


class PreflightReconciler:
    def __init__(
        self,
        caches: Caches,
        preflights: Store[PreflightValidation],
        writer: Writer,
        settings: Settings,
    ) -> None:
        self._caches = caches
        self._preflights = preflights
        self._writer = writer
        self._settings = settings
        self._configs_of = caches.mics.index(_preflight_of)
        self._checks_of = caches.pods.index(_preflight_of)

    def watches(self) -> Iterable[Watch[Any, Key]]:
        after_node = self._after_node_change
        return [
            Watch(self._preflights, itself),
            Watch(self._caches.modules, self._after_module_change),
            Watch(self._caches.nodes, after_node, delay=COALESCE_SECONDS, predicate=after_node),
            Watch(self._caches.revisions, each(lambda _: self._all()), delay=COALESCE_SECONDS),
            Watch(self._caches.mics, each(_preflight_of), delay=0.2),
            Watch(self._caches.pods, each(_preflight_of), delay=0.2, predicate=each(_preflight_of)),
        ]

    def _after_module_change(self, old: Module | None, new: Module | None) -> list[Key]:
        def has_stopped(module: Module | None) -> bool:
            return bool(module and ResolvedModule(module.metadata.key, module).stopped)

        has_changed = edited(old, new) or _relabelled(old, new)
        return self._all() if has_changed or has_stopped(old) != has_stopped(new) else []

    def _after_node_change(self, old: Node | None, new: Node | None) -> list[Key]:
        is_reassigned = old and new and old.metadata.annotations != new.metadata.annotations
        return self._all() if is_reassigned or _relabelled(old, new) else []

    def _all(self) -> list[Key]:
        return [each.metadata.key for each in self._preflights.all()]

    def reconcile(self, key: Key) -> float | None:
        if self._preflights.unreadable(key):
            return None
        validation, configs = self._preflights.get(key), self._configs_of[key]
        if validation and validation.metadata.deleting:
            validation = None
        checks = self._checks_of[key]
        plans = self._plan_modules(validation, configs, checks) if validation else {}
        outcome = self._writer.apply((key, "configs"), plan_configs(plans, configs, checks))
        # The status quotes a config that cannot be created, so it is planned second.
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        status = plan_status(validation, plans, outcome.failures, now) if validation else []
        recorded = self._writer.apply(key, status)
        outcome.errors += recorded.errors
        # A Pod that no node takes, or that is due for another try, brings no event.
        is_open = any(plan.checks and plan.result.status != "Success" for plan in plans.values())
        return outcome.requeue(recorded.retry_after, SCHEDULING_SECONDS if is_open else None)

    def _plan_modules(
        self,
        validation: PreflightValidation,
        configs: Sequence[ModuleImagesConfig],
        checks: Sequence[Pod],
    ) -> dict[Key, ModulePlan]:
        modules = [module.metadata for module in self._caches.modules.all()]
        absent = preflight.absent_modules(validation.spec, modules)
        plans = dict.fromkeys(absent, ModulePlan(Result("Failure", "there is no such Module")))
        nodes = [self._caches.migrated(node) for node in self._caches.nodes.all()]
        for meta in modules:
            if preflight.covers(validation.spec, meta):
                module = self._caches.resolve(meta.key)
                plan = plan_module(validation, module, drivers_held(module, nodes), configs)
                plans[meta.key] = plan_checks(
                    validation, module, plan, checks, self._settings, datetime.now(UTC)
                )
        return plans


def drivers_held(module: ResolvedModule, nodes: Iterable[Node]) -> dict[str, set[str]]:
    """Return, by architecture, the drivers that the nodes have or could be rolled back to."""
    held: dict[str, set[str]] = {}
    for node in nodes:
        own = assignment_of(node, module.key) or Assignment()
        revisions = [own.revision, own.upgrade.fallback] if own.upgrade else [own.revision]
        is_selected = names.matches(module.spec.selector, node.metadata.labels)
        if is_selected:
            # A node that an edit changes nothing for is about to be assigned the spec.
            revisions = [r for r in revisions if not same_revision(r, module.current(node))]
        drivers = {each.id.driver for each in revisions if each.config}
        if drivers or is_selected:
            held.setdefault(architecture_of(node), set()).update(drivers)
    return held


def plan_module(
    validation: PreflightValidation,
    module: ResolvedModule,
    held: Mapping[str, Collection[str]],
    configs: Sequence[ModuleImagesConfig],
) -> ModulePlan:
    wanted = preflight.trial_configs(validation.spec, module, held)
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
    results = [
        preflight.with_origin(preflight.result_of(config, existing), module, config.spec.images[0])
        for config in existing
    ]
    results += [Result("InProgress", f"looking for {spec.images[0].image}") for spec in missing]
    writes = [_create(validation, module.key, spec) for spec in missing]
    return ModulePlan(preflight.worst(results), existing, writes)


def plan_checks(
    validation: PreflightValidation,
    module: ResolvedModule,
    plan: ModulePlan,
    checks: Sequence[Pod],
    settings: Settings,
    now: datetime,
) -> ModulePlan:
    """Once all of the Module's images exist, have a worker look into each."""
    if plan.result.status != "Success":
        return plan
    existing = {pod.metadata.key: pod for pod in checks}
    results, writes, kept = [plan.result], [*plan.writes], []
    for config in plan.configs:
        if not (entry := kernel_check.entry_for(module, config)):
            continue
        image, architecture = entry.config.container_image, config.spec.images[0].architecture
        selector = module.spec.selector | (
            {ARCHITECTURE_LABEL: architecture} if architecture else {}
        )
        inputs = (config.metadata.uid, entry, selector, settings.worker_image)
        name = names.unique(f"{module.key.name}-preflight", *inputs)
        status, reason = Result("InProgress", "")
        if pod := existing.get(Key(module.key.namespace, name)):
            status, reason = kernel_check.result_of(pod, now)
            kept += [] if kernel_check.is_due_again(pod, now) else [pod]
        else:
            secret = module.spec.image_repo_secret
            made = kernel_check_pod(entry, name, secret, settings, node_selector=selector)
            writes.append(_create_check(validation, module.key, made, image))
        if status == "InProgress":
            results.append(Result("InProgress", f"checking {image}"))
        elif reason:
            results.append(Result(status, reason if status == "Success" else f"{image}: {reason}"))
    return replace(plan, result=preflight.worst(results), writes=writes, checks=kept)


def plan_configs(
    plans: Mapping[Key, ModulePlan], configs: Sequence[ModuleImagesConfig], checks: Sequence[Pod]
) -> list[Write]:
    in_use = {config.metadata.uid for plan in plans.values() for config in plan.configs}
    unused = (c for c in configs if c.metadata.uid not in in_use and not c.metadata.deleting)
    deletions = [Write(Delete(MICS, config), [config.metadata.key]) for config in unused]
    kept = {pod.metadata.uid for plan in plans.values() for pod in plan.checks}
    spent = (p for p in checks if p.metadata.uid not in kept and pods.awaits_deletion(p.metadata))
    deletions += [Write(Delete(PODS, pod), [pod.metadata.key]) for pod in spent]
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
    action = _action(validation, module, spec.images[0].image)
    return Write(Create(MICS, {"metadata": metadata, "spec": spec}), [module], [action])


def _create_check(validation: PreflightValidation, module: Key, pod: Json, image: str) -> Write:
    metadata = pod["metadata"] | {"ownerReferences": [PREFLIGHTS.as_owner(validation)]}
    action = _action(validation, module, image)
    return Write(Create(PODS, pod | {"metadata": metadata}), [module], [action])


def _action(validation: PreflightValidation, module: Key, image: str) -> Action:
    fields = {"module": str(module), "image": image}
    return Action("preflight", f"{PREFLIGHTS.kind} {validation.metadata.name} asks", fields)


def _is_for(config: ModuleImagesConfig, validation: PreflightValidation, module: Key) -> bool:
    owner = config.metadata.controller
    is_ours = owner is not None and owner.uid == validation.metadata.uid
    return is_ours and not config.metadata.deleting and image_configs.module_of(config) == module


def _preflight_of(made: ModuleImagesConfig | Pod) -> list[Key]:
    owner = made.metadata.controller
    return [Key("", owner.name)] if owner and owner.kind == PREFLIGHTS.kind else []


def _relabelled(old: Module | Node | None, new: Module | Node | None) -> bool:
    return not (old and new and old.metadata.labels == new.metadata.labels)
