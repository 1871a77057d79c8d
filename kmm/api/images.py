"""ModuleImagesConfig: the images that a Module's nodes need, and whether each exists."""

from typing import Literal

from msgspec import field

from informers.resource import Meta, Resource, Value
from kmm.api.core import Reference, Toleration
from kmm.api.loader import TLS, Build, Sign
from kmm.api.nmc import GROUP

Presence = Literal["Exists", "DoesNotExist", "NeedsBuilding", "NeedsSigning"]


class ImageSpec(Value, frozen=True):
    image: str
    """The image, its variables expanded."""
    kernel_version: str
    """The kernel that it is for."""
    build: Build | None = None
    """How to build it when it is missing."""
    sign: Sign | None = None
    """How to sign it when it is missing."""
    registry_tls: TLS = field(default=TLS(), name="registryTLS")
    """How builds and signing reach its registry."""
    dir_name: str = ""
    """The folder of the image that holds lib/modules."""
    skip_wait_missing_image: bool = False
    """Stop looking for a missing image, instead of waiting for somebody to push it."""
    architecture: str = ""
    """The kubernetes.io/arch of the nodes that need it. Its Pods run on such a node."""


class MicSpec(Value, frozen=True):
    images: tuple[ImageSpec, ...] = ()
    """The images that are needed."""
    image_repo_secret: Reference | None = None
    """The Secret with which to pull and push them."""
    image_pull_policy: str = ""
    """With Never they are looked for on a node, otherwise in their registry."""
    push_built_image: bool = False
    """Push what is built. Otherwise the build is only tried."""
    tolerations: tuple[Toleration, ...] = ()
    """The tolerations of the pull, build and sign Pods."""
    image_rebuild_trigger_generation: int | None = None
    """When it changes, every image is looked for again."""


class BuiltFor(Value, frozen=True):
    kernel_version: str
    """The kernel."""
    architecture: str = ""
    """The architecture, if it is known."""
    signed_from: str = ""
    """For an image that was signed but not built: a hash of unsignedImage and filesToSign."""


class ImageState(Value, frozen=True):
    image: str
    """The image."""
    status: Presence | None = None
    """Exists, DoesNotExist, NeedsBuilding or NeedsSigning. Unset while that is not known."""
    message: str = ""
    """What has gone wrong with it, if anything has. With Exists: what a trial left undone."""
    retries: int | None = None
    """How often it has been tried again. Each retry waits longer."""
    losses: int = 0
    """How often the registry has lost it. Each time, making it again waits longer."""
    unsigned: bool = False
    """The registry may hold it unsigned, from before sign was set. It is made again."""
    built_for: BuiltFor | None = None
    """What the cluster has made it for. Nodes that need another build do not load it."""
    missing_at: str | None = None
    """When it was found to be missing, unless making it has failed since."""


class MicStatus(Value, frozen=True):
    images_states: tuple[ImageState, ...] = ()
    """What is known of each image."""
    image_rebuild_trigger_generation: int | None = None
    """The last imageRebuildTriggerGeneration that was acted on."""
    earlier_images: tuple[ImageState, ...] = ()
    """The latest images that were made here and that no node needs now, in case one does again."""
    unsigned_tags: tuple[str, ...] = ()
    """The images that were once built without sign, with * for the kernel and the architecture."""


class ModuleImagesConfig(Value, frozen=True):
    metadata: Meta
    spec: MicSpec = MicSpec()
    status: MicStatus = MicStatus()


MICS = Resource(
    GROUP, ("v1beta1",), "ModuleImagesConfig", "moduleimagesconfigs", ModuleImagesConfig
)
