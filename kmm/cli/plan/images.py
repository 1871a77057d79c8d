"""What the cluster already knows about the images that a plan needs. No registry is asked. Pure."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kmm.api.images import ImageSpec, ImageState
from kmm.api.revision import Snapshot
from kmm.cli.plan.model import Image, Presence
from kmm.rules.images import tags
from kmm.rules.images.pipeline import is_settled
from kmm.rules.module.revisions import plugin_of


@dataclass(frozen=True)
class KnownImages:
    states: Mapping[str, ImageState]
    """What the manager has found in the registries, by image."""
    running: frozenset[str]
    """The images of loaded kernel modules and of ready plugins."""
    tried: Sequence[ImageSpec] = ()
    """The entries that those states are about."""
    edited_dockerfiles: Collection[str] = ()
    """The ConfigMaps in the Module's namespace whose Dockerfile the manifest changes."""

    def describe(self, image: ImageSpec) -> Image:
        state, built = self.states.get(image.image), bool(image.build or image.sign)
        if state and is_settled(image, state):
            return Image(image.image, Presence.EXISTS, "the manager has found it", built)
        if state and state.status:
            detail = state.message or ("the cluster will build it" if built else state.status)
            return Image(image.image, Presence.MISSING, detail, built)
        if image.image in self.running:
            return Image(image.image, Presence.EXISTS, "a node runs it", built)
        detail = "the cluster builds it if it is missing" if built else ""
        return Image(image.image, Presence.UNCHECKED, (state and state.message) or detail, built)

    def obstacles(self, needed: Sequence[ImageSpec]) -> Iterator[str]:
        first_use: dict[str, ImageState] = {}
        for image in needed:
            stored, found = self.states.get(image.image), self.describe(image)
            as_built = ImageState(image.image, "Exists", built_for=tags.built_for(image))
            state = first_use.setdefault(image.image, stored if stored else as_built)
            # An edit of how the image is made may well be the repair.
            failed_build = stored and stored.message and self._was_tried(image)
            if conflict := tags.conflict(image, state):
                yield f"{image.image}: {conflict}"
            elif found.presence is Presence.MISSING and (
                failed_build or not found.built_in_cluster
            ):
                yield f"the image {image.image} is missing: {found.detail}"

    def _was_tried(self, image: ImageSpec) -> bool:
        if image.build and image.build.dockerfile_config_map.name in self.edited_dockerfiles:
            return False
        return image in self.tried


def plugin_images(revisions: Iterable[Snapshot]) -> list[str]:
    plugins = filter(None, map(plugin_of, revisions))
    return [c.image for each in plugins for c in (each.init_container, each.container) if c]
