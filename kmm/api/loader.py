"""A Module's spec.moduleLoader. Each field's docstring is its description in the CRD."""

from msgspec import field

from informers.resource import Value
from kmm.api.core import Json, Reference


class TLS(Value, frozen=True):
    insecure: bool = False
    """Allow plain HTTP to the registry."""
    insecure_skip_tls_verify: bool = field(default=False, name="insecureSkipTLSVerify")
    """Accept any certificate from the registry."""
    ca_config_map: Reference | None = None
    """The ConfigMap whose key `ca.crt` holds more certificate authorities for the builder."""


class BuildArg(Value, frozen=True):
    name: str
    """The name in the Dockerfile's ARG line."""
    value: str = ""
    """Passed as it is."""


class KanikoParams(Value, frozen=True):
    tag: str = ""
    """Replaces the tag of the builder image."""


class Build(Value, frozen=True):
    dockerfile_config_map: Reference
    """The ConfigMap whose key `dockerfile` holds the Dockerfile."""
    build_args: tuple[BuildArg, ...] = ()
    """Given to the build along with KERNEL_FULL_VERSION, KMM_ARCH, MOD_NAME and MOD_NAMESPACE."""
    secrets: tuple[Reference, ...] = ()
    """Secrets that the build finds under /run/secrets/<name>."""
    selector: dict[str, str] = {}
    """Labels of the nodes that may build, by default the Module's. They must have the kernel's
    architecture, unless this names kubernetes.io/arch."""
    base_image_registry_tls: TLS = field(default=TLS(), name="baseImageRegistryTLS")
    """How to reach the registries of the Dockerfile's base images."""
    kaniko_params: KanikoParams = KanikoParams()
    """Settings of the builder."""
    resources: Json = {}
    """The builder's requests and limits, as in a Pod."""
    node_headers: bool = False
    """Build on a node that has the kernel installed, with that node's programs, libraries and
    headers mounted read-only under /host."""


class Sign(Value, frozen=True):
    key_secret: Reference
    """The Secret whose key `key` holds the private key."""
    cert_secret: Reference
    """The Secret whose key `cert` holds the certificate."""
    files_to_sign: tuple[str, ...] = ()
    """Paths or globs under dirName, where ** is any depth. Each must match a file."""
    unsigned_image: str = ""
    """The image to sign, when there is no build."""
    unsigned_image_registry_tls: TLS = field(default=TLS(), name="unsignedImageRegistryTLS")
    """How to reach the registry of the unsigned image."""


class ModprobeArgs(Value, frozen=True):
    load: tuple[str, ...] = ()
    """Arguments for loading."""
    unload: tuple[str, ...] = ()
    """Arguments for unloading."""


class Modprobe(Value, frozen=True):
    module_name: str = ""
    """The kernel module to load. Required unless rawArgs is set."""
    parameters: tuple[str, ...] = ()
    """The kernel module's parameters, each as name=value. A dependency's is module.name=value."""
    dir_name: str = ""
    """The folder of the image that holds lib/modules/<kernel>. Defaults to /opt."""
    args: ModprobeArgs = ModprobeArgs()
    """More arguments for modprobe, placed before the module's name."""
    raw_args: ModprobeArgs = ModprobeArgs()
    """All of modprobe's arguments, in place of those that the other fields would give."""
    firmware_path: str = ""
    """A folder of the image whose files are copied to the node's firmware folder."""
    modules_loading_order: tuple[str, ...] = ()
    """Starts with moduleName; each module needs the next, so the last loads first."""
    modprobed_dir: str = ""
    """A folder of the image whose files configure modprobe, as those of /etc/modprobe.d do."""

    @property
    def root(self) -> str:
        return self.dir_name or "/opt"


class KernelMapping(Value, frozen=True):
    literal: str = ""
    """Matches exactly this kernel. Set either this or regexp."""
    regexp: str = ""
    """Matches the kernels in which this RE2 expression is found."""
    container_image: str = ""
    """Overrides the container's containerImage."""
    in_tree_modules_to_remove: tuple[str, ...] | None = None
    """Overrides the container's inTreeModulesToRemove."""
    in_tree_module_to_remove: str = ""
    """Deprecated: use inTreeModulesToRemove."""
    registry_tls: TLS | None = field(default=None, name="registryTLS")
    """Overrides the container's registryTLS."""
    build: Build | None = None
    """Merged over the container's build: buildArgs by name, and secrets are added."""
    sign: Sign | None = None
    """Merged over the container's sign: filesToSign are added."""


class LoaderContainer(Value, frozen=True):
    kernel_mappings: tuple[KernelMapping, ...]
    """Which image serves which kernel. The first that matches a node's kernel is used."""
    modprobe: Modprobe
    """What to load, and how."""
    version: str = ""
    """Names this driver, so that nodes and their plugins can move to the next one by one."""
    container_image: str = ""
    """The image with the kernel module. May use $KERNEL_FULL_VERSION and its kin."""
    image_pull_policy: str = ""
    """Always, IfNotPresent (the default) or Never."""
    in_tree_modules_to_remove: tuple[str, ...] = ()
    """Modules of the node's own kernel to unload first."""
    in_tree_module_to_remove: str = ""
    """Deprecated: use inTreeModulesToRemove."""
    registry_tls: TLS = field(default=TLS(), name="registryTLS")
    """How builds and signing reach the registry of containerImage."""
    build: Build | None = None
    """Builds the image in the cluster when the registry lacks it."""
    sign: Sign | None = None
    """Signs the kernel modules for Secure Boot when the registry lacks the image."""
    fallback_kernel_mappings: tuple[KernelMapping, ...] = ()
    """Written by a hub, for a kernel that it has not heard of yet. Tried after kernelMappings."""
    kernels_awaiting_images: tuple[str, ...] = ()
    """Written by a hub: kernels that get no fallback, since their images are not there yet."""


class ModuleLoader(Value, frozen=True):
    container: LoaderContainer
    """The kernel module and its images."""
    service_account_name: str = ""
    """The ServiceAccount of the worker Pods."""
