"""Which Modules a PreflightValidation checks, with which images, and how each would fare."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from informers.resource import Key, Meta
from kmm.api.images import ImageSpec, ImageState, MicSpec, ModuleImagesConfig
from kmm.api.preflight import PreflightSpec
from kmm.rules.images import distributions, image_configs, tags
from kmm.rules.images.kernels import architecture_in
from kmm.rules.module.ledger import Group
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.names import matches
from kmm.rules.text import truncate

_WORST_FIRST = ("Failure", "InProgress", "Success")
_STILL_HELD = "which nodes still hold or would get"


class Result(NamedTuple):
    """How a Module would fare on the coming kernel."""

    status: Literal["Success", "Failure", "InProgress"]
    reason: str


def covers(spec: PreflightSpec, module: Meta) -> bool:
    named = not spec.modules or any(
        each.namespace == module.namespace and each.name in ("", module.name)
        for each in spec.modules
    )
    return named and not module.deleting and matches(spec.module_selector, module.labels)


def absent_modules(spec: PreflightSpec, modules: Iterable[Meta]) -> list[Key]:
    """Name the Modules that the spec lists and that do not exist, so that a typo does not pass."""
    named = {Key(each.namespace, each.name) for each in spec.modules if each.name}
    return sorted(named - {module.key for module in modules if not module.deleting})


def trial_configs(
    spec: PreflightSpec, module: ResolvedModule, held: Mapping[str, Collection[str]]
) -> list[MicSpec] | Result:
    """Return a config for each image to try, or the result if it is plain without them.

    `held` has, for each architecture of the Module's nodes, the drivers that they are assigned.
    Until a rollout has moved it on, a node takes its own revision to the new kernel. A node
    that joins gets what has proven itself, also if no node has that any more.
    """
    kernel = spec.kernel_version.strip().removesuffix("+")
    if module.problems:
        return Result("Failure", truncate(f"the Module is invalid: {module.problems[0]}"))
    if module.module is None or module.spec.module_loader is None:
        return Result("Success", "it loads no kernel module")
    stated, current = architecture_in(kernel), module.revision_id.driver
    images: dict[tuple[str, str], ImageSpec] = {}
    for architecture in [stated] if stated else sorted(held) or [""]:
        safe = module.ledger_to_go_by.safe(Group(kernel, architecture)) if module.rolling else None
        on_joining = [safe.id.driver] if safe else []
        for driver in (current, *sorted(held.get(architecture, ())), *on_joining):
            image = module.image_for(driver, kernel, architecture)
            if image is None and driver == current:
                return Result("Failure", truncate(distributions.no_mapping(kernel)))
            if image is None:
                why = f"no kernel mapping matches {kernel} in the revision {driver}, {_STILL_HELD}"
                return Result("Failure", truncate(why))
            images.setdefault((image.image, architecture), image)
        if safe is None and _admits_no_canary(module):
            why = f"only an unproven edit maps {kernel}, and its rollout is paused or has stopped"
            return Result("Failure", truncate(why))
    push = spec.push_built_image
    return [image_configs.config(module.spec, [image], push=push) for image in images.values()]


def _admits_no_canary(module: ResolvedModule) -> bool:
    """A Module that has never served needs none."""
    has_served = any(each.passed for each in module.findings)
    return module.rolling and has_served and bool(module.paused or module.stopped)


def with_origin(result: Result, module: ResolvedModule, image: ImageSpec) -> Result:
    """Say why an image that the spec does not name has failed the Module."""
    current = module.image_for(module.revision_id.driver, image.kernel_version, image.architecture)
    if result.status != "Failure" or (current and current.image == image.image):
        return result
    return Result("Failure", f"{result.reason} (of an earlier revision, {_STILL_HELD})")


def result_of(config: ModuleImagesConfig, siblings: Sequence[ModuleImagesConfig]) -> Result:
    """Judge one architecture. The siblings are the Module's configs for all of them."""
    image = config.spec.images[0]
    name, state = image.image, _state(config)
    for other in (state, *map(_state, siblings)):
        if other.image == name and (conflict := tags.conflict(image, other)):
            return Result("Failure", f"{name}: {conflict}")
    if state.status == "Exists":
        return Result("Success", f"{name} {state.message or 'exists'}")
    if state.message:
        return Result("Failure", f"{name}: {truncate(state.message)}")
    if state.status == "DoesNotExist":
        return Result("Failure", f"{name} does not exist")
    doing = {"NeedsBuilding": "building", "NeedsSigning": "signing", None: "looking for"}
    return Result("InProgress", f"{doing[state.status]} {name}")


def worst(results: Sequence[Result]) -> Result:
    status = min((each.status for each in results), key=_WORST_FIRST.index)
    reasons = dict.fromkeys(each.reason for each in results if each.status == status)
    return Result(status, "; ".join(reasons))


def _state(config: ModuleImagesConfig) -> ImageState:
    name = config.spec.images[0].image
    return next((s for s in config.status.images_states if s.image == name), ImageState(name))
