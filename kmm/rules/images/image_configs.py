"""What a ModuleImagesConfig should hold."""

from collections.abc import Iterable

from msgspec.structs import replace

from informers.resource import Key
from informers.writes import Patch, ReplaceFields, Request
from kmm import labels
from kmm.api.images import MICS, ImageSpec, ImageState, MicSpec, ModuleImagesConfig
from kmm.api.module import Module, ModuleSpec
from kmm.api.preflight import PREFLIGHTS
from kmm.rules.images import tags, unsigned_tags
from kmm.rules.images.kernels import resolve

MAX_EARLIER_IMAGES = 50


def module_of(mic: ModuleImagesConfig) -> Key:
    """The Go operator's configs have no label, only a name."""
    meta, owner = mic.metadata, mic.metadata.controller
    trial = owner and owner.kind == PREFLIGHTS.kind
    name = meta.name.removesuffix("-preflight") if trial else meta.name
    return Key(meta.namespace, meta.labels.get(labels.MODULE_NAME, name))


def config(spec: ModuleSpec, images: Iterable[ImageSpec], *, push: bool = True) -> MicSpec:
    secret, loader = spec.image_repo_secret, spec.module_loader
    return MicSpec(
        images=tuple(images),
        image_repo_secret=secret if secret and secret.name else None,
        image_pull_policy=(loader and loader.container.image_pull_policy) or "IfNotPresent",
        push_built_image=push,
        tolerations=spec.pod_tolerations,
        image_rebuild_trigger_generation=spec.image_rebuild_trigger_generation,
    )


def for_kernel(module: Module, kernel: str, architecture: str = "") -> ImageSpec | None:
    loader = module.spec.module_loader
    resolved = loader and resolve(module.metadata.key, loader.container, kernel, architecture)
    return resolved.image if resolved else None


def for_nodes(module: Module, needed: Iterable[ImageSpec]) -> MicSpec:
    """An image that an earlier revision shares with the spec is made as the spec says."""

    def up_to_date(image: ImageSpec) -> ImageSpec:
        current = for_kernel(module, image.kernel_version, image.architecture)
        return current if current and current.image == image.image else image

    return config(module.spec, map(up_to_date, needed))


def made_elsewhere(spec: MicSpec) -> MicSpec:
    """A managed cluster builds and signs nothing. It waits until somebody pushes the images."""
    return replace(spec, images=tuple(replace(i, build=None, sign=None) for i in spec.images))


def update_spec(config: ModuleImagesConfig, spec: MicSpec) -> list[Request]:
    if equivalent(config.spec, spec):
        return []
    status: dict[str, object] = {}
    # This comes first, because afterwards nothing tells that an image was built unsigned.
    if (states := states_before(config, spec)) != config.status.images_states:
        status["imagesStates"] = states
    if (patterns := unsigned_tags.to_remember(config)) != config.status.unsigned_tags:
        status["unsignedTags"] = patterns
    requests = [Patch(MICS, config, {"status": status}, status=True)] if status else []
    return [*requests, ReplaceFields(MICS, config, {"/spec": spec})]


def equivalent(one: MicSpec, other: MicSpec) -> bool:
    """The Go operator lists the images in any order, some of them twice."""

    def rest(spec: MicSpec) -> object:
        secret = spec.image_repo_secret
        bare = replace(spec, images=(), image_repo_secret=None, image_pull_policy="")
        return bare, secret.name if secret else "", spec.image_pull_policy == "Never"

    return (
        rest(one) == rest(other)
        and all(image in other.images for image in one.images)
        and all(image in one.images for image in other.images)
    )


def by_name(spec: MicSpec, states: Iterable[ImageState] = ()) -> dict[str, ImageSpec]:
    """Return one entry for each image name.

    Where several share a name, the one that the image is already made for is preferred, so that a
    new node does not restart a build. After it comes any that says how to make the image.
    """
    known = {state.image: state for state in states}

    def rank(image: ImageSpec) -> tuple[bool, bool]:
        built_for = known.get(image.image, ImageState(image.image)).built_for
        return built_for != tags.built_for(image), not (image.build or image.sign)

    images: dict[str, ImageSpec] = {}
    for image in sorted(spec.images, key=rank):
        images.setdefault(image.image, image)
    return images


def states_before(mic: ModuleImagesConfig, new: MicSpec) -> tuple[ImageState, ...]:
    """Mark the images that were built without signing, if the new spec signs or drops them."""
    unsigned = {name for name, each in by_name(mic.spec).items() if each.build and not each.sign}
    wanted = by_name(new)

    def needs_mark(state: ImageState) -> bool:
        image = wanted.get(state.image)
        return bool(state.status and (image.sign if image else state.built_for))

    return tuple(
        replace(state, unsigned=True) if state.image in unsigned and needs_mark(state) else state
        for state in mic.status.images_states
    )


def earlier_images(mic: ModuleImagesConfig) -> tuple[ImageState, ...]:
    """Remember what each dropped tag holds, since the registry cannot tell that later."""
    needed = by_name(mic.spec)
    made = (
        ImageState(state.image, unsigned=state.unsigned, built_for=state.built_for)
        for state in (*mic.status.images_states, *mic.status.earlier_images)
        if state.image not in needed and state.built_for and state.status in ("Exists", None)
    )
    return tuple(made)[:MAX_EARLIER_IMAGES] if mic.spec.push_built_image else ()
