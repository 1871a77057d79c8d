"""Which image each kernel gets under a revision, and whether the hub may hand it out yet."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from informers.resource import Key
from kmm.api.images import ImageSpec, ImageState
from kmm.api.loader import TLS, KernelMapping, LoaderContainer
from kmm.api.nmc import Entry
from kmm.rules.hub.claims import Architectures
from kmm.rules.hub.revisions import SpecRevision
from kmm.rules.hub.states import ClusterFinding, ClusterState
from kmm.rules.images import kernels, pipeline, tags

_ARCH = "${KMM_ARCH}"
_UNTOLD = "the cluster does not say its architecture"


@dataclass(frozen=True, slots=True)
class Offer:
    """What a revision has for one kernel of a cluster."""

    mapping: KernelMapping
    template: str
    """The image with all but its architecture expanded."""
    drivers: tuple[Entry, ...]
    """What the kernel's nodes load, for each of their architectures."""
    images: tuple[ImageSpec, ...]
    obstacle: ClusterFinding | None
    """Why the cluster may not have the mapping yet."""
    looking: bool = False
    """The obstacle is only that the hub has yet to look for the image."""
    note: ClusterFinding | None = None

    def differs_by_architecture(self, other: KernelMapping) -> bool:
        pattern = re.escape(self.template).replace(re.escape(_ARCH), rf"(\w+|{re.escape(_ARCH)})")
        return _ARCH in self.template and bool(re.fullmatch(pattern, other.container_image))


class Catalog:
    """Works out each offer once, however many clusters have the kernel."""

    def __init__(
        self, name: str, states: Iterable[ImageState], hub_architectures: Collection[str]
    ) -> None:
        self._name = name
        self._states = {state.image: state for state in states}
        self._hub_architectures = hub_architectures
        self._offers: dict[tuple[str, str, Architectures], Offer | None] = {}
        self._containers: dict[str, LoaderContainer] = {}

    def offer(
        self, revision: SpecRevision, kernel: str, architectures: Architectures
    ) -> Offer | None:
        """Return None if no mapping matches the kernel."""
        key = (revision.name, kernel, architectures)
        if key not in self._offers:
            self._offers[key] = self._resolve(revision, kernel, architectures)
        return self._offers[key]

    def spoke_container(self, revision: SpecRevision) -> LoaderContainer:
        """Return what all clusters get alike: no build or sign, and the mappings as a fallback."""
        if revision.name not in self._containers:
            loader = revision.snapshot.module_spec.module_loader
            assert loader is not None
            self._containers[revision.name] = _for_spokes(loader.container)
        return self._containers[revision.name]

    def can_look_for(self, image: ImageSpec) -> bool:
        """Only a node of the image's architecture can tell whether a registry has it."""
        hub_lacks_it = image.architecture not in ("", *self._hub_architectures)
        return bool(image.build or image.sign) or not (self._hub_architectures and hub_lacks_it)

    def _resolve(
        self, revision: SpecRevision, kernel: str, architectures: Architectures
    ) -> Offer | None:
        loader = revision.snapshot.module_spec.module_loader
        module = Key(revision.snapshot.spoke_namespace, self._name)
        generic = loader and kernels.resolve(module, loader.container, kernel, _ARCH)
        if not (loader and generic):
            return None
        template = generic.image.image
        found = [
            resolved
            for architecture in architectures or [""]
            if (resolved := kernels.resolve(module, loader.container, kernel, architecture))
        ]
        images, version = [each.image for each in found], loader.container.version
        drivers = tuple(
            Entry(module.name, module.namespace, "", each.config, version=version) for each in found
        )
        mapping = KernelMapping(
            literal=kernel,
            # One literal cannot name two images, so the spoke then fills in each node's own.
            container_image=images[0].image if len(images) == 1 else template,
            in_tree_modules_to_remove=generic.config.in_tree or None,
            registry_tls=None
            if generic.image.registry_tls == TLS()
            else generic.image.registry_tls,
        )
        if _ARCH in template and not architectures:
            unknown = ClusterFinding(ClusterState.UNKNOWN_ARCHITECTURE, f"{template}: {_UNTOLD}")
            return Offer(mapping, template, drivers, (), unknown)

        on_nodes_only = loader.container.image_pull_policy == "Never"
        checked = [i for i in images if i.build or i.sign or not on_nodes_only]
        obstacles = filter(None, map(self._obstacle, filter(self.can_look_for, checked)))
        obstacle = min(obstacles, key=lambda each: each.state.rank, default=None)
        looking = not any(self._state(image).status for image in checked)
        note = None
        if not architectures and (generic.image.build or generic.image.sign):
            detail = f"{template} is made for the architecture of the hub's node: {_UNTOLD}"
            note = ClusterFinding(ClusterState.ARCHITECTURE_ASSUMED, detail)
        return Offer(mapping, template, drivers, tuple(checked), obstacle, looking, note)

    def _state(self, image: ImageSpec) -> ImageState:
        return self._states.get(image.image) or ImageState(image.image)

    def _obstacle(self, image: ImageSpec) -> ClusterFinding | None:
        state = self._state(image)
        if conflict := tags.conflict(image, state):
            return ClusterFinding(ClusterState.IMAGE_FAILED, f"{image.image}: {conflict}")
        if pipeline.is_settled(image, state):
            return None
        if state.status == "DoesNotExist":
            return ClusterFinding(ClusterState.IMAGE_FAILED, f"{image.image} does not exist")
        if state.message and not (image.build or image.sign):
            return None  # The spoke may reach a registry that the hub cannot, and tries itself.
        if state.message:
            return ClusterFinding(ClusterState.IMAGE_FAILED, f"{image.image}: {state.message}")
        doing = {"NeedsBuilding": "building", "NeedsSigning": "signing"}.get(state.status or "")
        return ClusterFinding(
            ClusterState.WAITING_FOR_IMAGE, f"{doing or 'looking for'} {image.image}"
        )


def _for_spokes(container: LoaderContainer) -> LoaderContainer:
    """Move into the mappings all that they inherit, so that an edit of images changes only them."""
    fallback = tuple(
        KernelMapping(
            literal=mapping.literal,
            regexp=mapping.regexp,
            container_image=mapping.container_image or container.container_image,
            in_tree_modules_to_remove=kernels.in_tree_modules(container, mapping) or None,
            registry_tls=mapping.registry_tls,
        )
        for mapping in container.kernel_mappings
    )
    return replace(
        container,
        kernel_mappings=(),
        fallback_kernel_mappings=fallback,
        container_image="",
        in_tree_modules_to_remove=(),
        in_tree_module_to_remove="",
        build=None,
        sign=None,
    )
