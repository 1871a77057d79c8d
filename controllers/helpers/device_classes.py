"""The writes for a Module's DeviceClasses. Pure.

DeviceClasses are cluster-scoped, so labels say who owns them.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from controllers.state.caches import class_owner
from informers.writes import Action, Create, Delete, Patch, ReplaceFields, Request, Write
from kmm import labels
from kmm.api.dra import DEVICE_CLASSES, DeviceClass
from kmm.api.module import DeviceClassTemplate
from kmm.manifests.device_class import device_class
from kmm.rules.module.conditions import Problem
from kmm.rules.module.resolved import ResolvedModule

FIELD_DROPPED = "ExtendedResourceNotSupported"


def templates_of(module: ResolvedModule) -> dict[str, DeviceClassTemplate]:
    dra = None if module.gone else module.spec.dra
    return {template.name: template for template in dra.device_classes} if dra else {}


def plan_classes(
    module: ResolvedModule,
    owned: Iterable[DeviceClass],
    namesakes: Mapping[str, DeviceClass],
    server_version: str,
) -> tuple[list[Write], list[Problem]]:
    """`namesakes` are the existing classes that the spec names, whoever owns them."""
    wanted, problems, in_use = templates_of(module), [], _runs_an_earlier_driver(module)
    requests: list[tuple[Request, str]] = [
        (Delete(DEVICE_CLASSES, each, if_unchanged=True), "the spec no longer has it")
        for each in owned
        if each.metadata.name not in wanted and not (each.metadata.deleting or in_use)
    ]
    for name, template in wanted.items():
        result = _converge(module, template, namesakes.get(name), server_version)
        if isinstance(result, Problem):
            problems.append(result)
        elif result:
            requests.append((result, "it differs from the spec"))
    return [_write(module, request, why) for request, why in requests], problems


def _runs_an_earlier_driver(module: ResolvedModule) -> bool:
    """Until a rollout has replaced a DRA driver everywhere, claims need that driver's classes."""
    templates = (each.spec.template.metadata for each in module.daemon_sets)
    drivers = {each.annotations.get(labels.DRA_DRIVER, "") for each in templates}
    dra = module.spec.dra
    is_guarded = module.paused or module.policy.max_removals is not None
    may_stay = module.rolls_plugin or (not module.gone and (is_guarded or (module.rolling and dra)))
    return bool(may_stay) and bool(drivers - {"", dra.driver_name if dra else ""})


def _converge(
    module: ResolvedModule, template: DeviceClassTemplate, have: DeviceClass | None, server: str
) -> Request | Problem | None:
    desired = device_class(module.key, template)
    name, spec = template.name, desired["spec"]
    if have is None:
        return Create(DEVICE_CLASSES, desired)
    if (owner := class_owner(have)) != [module.key]:
        whose = f"the Module {owner[0]}" if owner else "somebody else"
        message = f"the DeviceClass {name} belongs to {whose}; rename ours, or delete that one"
        return Problem("DeviceClassConflict", message, failed=True)
    annotations = have.metadata.annotations
    if have.spec == spec:
        forget = {"metadata": {"annotations": {labels.APPLIED: None}}}
        return Patch(DEVICE_CLASSES, have, forget) if labels.APPLIED in annotations else None
    if have.spec != replace(spec, extended_resource_name="") or not spec.extended_resource_name:
        return ReplaceFields(DEVICE_CLASSES, have, {"/spec": spec})
    # A server without the feature drops extendedResourceName. Try once for each server version.
    tried = f"{spec.extended_resource_name} dropped by {server}"
    if annotations.get(labels.APPLIED) != tried:
        fields = {"/spec": spec, "/metadata/annotations": annotations | {labels.APPLIED: tried}}
        return ReplaceFields(DEVICE_CLASSES, have, fields)
    message = (
        f"the API server drops extendedResourceName from the DeviceClass {name}; turn on its"
        " feature gate DRAExtendedResource and delete the class, or remove the field"
    )
    return Problem(FIELD_DROPPED, message, failed=True)


def _write(module: ResolvedModule, request: Request, why: str) -> Write:
    verb = {Create: "create", Delete: "delete"}.get(type(request), "update")
    about = {"module": str(module.key), "device_class": request.key.name}
    action = Action(f"{verb} DeviceClass", why, about)
    return Write(request, [module.key], [action], independent=True)
