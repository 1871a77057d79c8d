"""Keeps an image that was built before `sign` was set from passing for signed.

A config knows only the images that its nodes have needed. A preflight or an earlier release may
have built the same tag for other kernels, so the tag is remembered for all of them.
"""

from kmm.api.images import ImageSpec, ImageState, ModuleImagesConfig
from kmm.rules.images.kernels import tag_safe

MAX_TAGS = 200


def to_remember(config: ModuleImagesConfig) -> tuple[str, ...]:
    """Return the tags that must outlast the config's present spec, the latest first."""
    built = (_for_any_node(each) for each in config.spec.images if each.build and not each.sign)
    new = sorted(set(built) - set(config.status.unsigned_tags))
    return (*new, *config.status.unsigned_tags)[:MAX_TAGS]


def first_state(config: ModuleImagesConfig, image: ImageSpec) -> ImageState:
    """Return what to assume of an image that the config has no record of."""
    suspect = bool(image.sign) and _for_any_node(image) in config.status.unsigned_tags
    return ImageState(image.image, unsigned=suspect)


def _for_any_node(image: ImageSpec) -> str:
    name = image.image
    for part in (tag_safe(image.kernel_version), image.architecture):
        name = name.replace(part, "*") if part else name
    return name
