"""Which image and worker config a kernel gets."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from informers.resource import Key
from kmm.api.core import Node
from kmm.api.images import ImageSpec
from kmm.api.loader import TLS, Build, KernelMapping, LoaderContainer, Sign
from kmm.api.nmc import ModuleConfig
from kmm.rules.images.patterns import compile_pattern
from kmm.rules.images.templates import expand, names_without_default

ARCHITECTURE_LABEL = "kubernetes.io/arch"

_MAX_NOTES = 8
_ARCHITECTURES = {
    "amd64": "amd64",
    "x86_64": "amd64",
    "arm64": "arm64",
    "aarch64": "arm64",
    "ppc64le": "ppc64le",
    "powerpc64le": "ppc64le",
    "s390x": "s390x",
    "riscv64": "riscv64",
}


@dataclass(frozen=True, slots=True)
class Resolved:
    image: ImageSpec
    config: ModuleConfig


def tag_safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "_", text)


def variables(module: Key, kernel: str, architecture: str = "") -> dict[str, str]:
    x, y, z, *_ = [*re.split(r"[.-]", kernel), "", ""]
    return {
        "KERNEL_FULL_VERSION": kernel,
        "KERNEL_VERSION": kernel,
        "KERNEL_X": x,
        "KERNEL_Y": y,
        "KERNEL_Z": z,
        "KERNEL_XYZ": f"{x}.{y}.{z}",
        "KMM_ARCH": architecture,
        "MOD_NAME": module.name,
        "MOD_NAMESPACE": module.namespace,
    }


def unknown_variables(container: LoaderContainer) -> list[str]:
    """Return one note for each variable that does not exist, and so expands to nothing."""
    known = variables(Key("", ""), "")
    first_use: dict[str, str] = {}
    for path, template in _templates(container):
        for name in names_without_default(template):
            if name not in known:
                first_use.setdefault(name, path)
    notes = []
    for name, path in islice(first_use.items(), _MAX_NOTES):
        similar = difflib.get_close_matches(name[:64].upper(), known, 1)
        hint = f"; did you mean ${{{similar[0]}}}?" if similar else ""
        notes.append(f"{path}: ${{{name[:64]}}} is not a known variable, so it is empty{hint}")
    return notes


def _templates(container: LoaderContainer) -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each field in which variables are expanded."""
    places: dict[str, LoaderContainer | KernelMapping] = {"": container}
    places |= {f"kernelMappings[{i}].": each for i, each in enumerate(container.kernel_mappings)}
    for prefix, place in places.items():
        yield f"{prefix}containerImage", place.container_image
        if place.sign:
            yield f"{prefix}sign.unsignedImage", place.sign.unsigned_image
            yield from ((f"{prefix}sign.filesToSign", file) for file in place.sign.files_to_sign)


def architecture_of(node: Node) -> str:
    return node.metadata.labels.get(ARCHITECTURE_LABEL, "")


def architecture_in(kernel: str) -> str:
    """Return the kubernetes.io/arch that a kernel's name states. Ubuntu's names state none."""
    words = re.split(r"[-.+]", kernel)
    return next((_ARCHITECTURES[word] for word in words if word in _ARCHITECTURES), "")


def mapping_for(container: LoaderContainer, kernel: str) -> KernelMapping | None:
    awaiting = kernel in container.kernels_awaiting_images
    fallback = () if awaiting else container.fallback_kernel_mappings
    for mapping in container.kernel_mappings + fallback:
        if mapping.literal and mapping.literal == kernel:
            return mapping
        if mapping.regexp:
            program = compile_pattern(mapping.regexp).program
            if program is None:
                return None  # It may have been meant for this kernel, so no later mapping is tried.
            if program.search(kernel):
                return mapping
    return None


def resolve(
    module: Key, container: LoaderContainer, kernel: str, architecture: str = ""
) -> Resolved | None:
    """Apply the kernel's mapping to a valid container. The kernel has no trailing +."""
    mapping = mapping_for(container, kernel)
    if mapping is None:
        return None
    in_names = variables(module, tag_safe(kernel), architecture)
    in_paths = variables(module, kernel, architecture)
    tls = container.registry_tls if mapping.registry_tls is None else mapping.registry_tls
    image = ImageSpec(
        image=expand(mapping.container_image or container.container_image, in_names),
        kernel_version=kernel,
        build=_merge_builds(container.build, mapping.build),
        sign=_merge_signs(container.sign, mapping.sign, in_names, in_paths),
        registry_tls=tls,
        dir_name=container.modprobe.root,
        architecture=architecture,
    )
    config = ModuleConfig(
        kernel_version=kernel,
        container_image=image.image,
        insecure_pull=tls.insecure or tls.insecure_skip_tls_verify,
        modprobe=replace(container.modprobe, dir_name=container.modprobe.root),
        image_pull_policy=container.image_pull_policy,
        in_tree_modules_to_remove=in_tree_modules(container, mapping),
    )
    return Resolved(image, config)


def in_tree_modules(container: LoaderContainer, mapping: KernelMapping) -> tuple[str, ...]:
    if mapping.in_tree_module_to_remove:
        return (mapping.in_tree_module_to_remove,)
    if mapping.in_tree_modules_to_remove is not None:
        return mapping.in_tree_modules_to_remove
    if container.in_tree_module_to_remove:
        return (container.in_tree_module_to_remove,)
    return container.in_tree_modules_to_remove


def _either_tls(own: TLS, base: TLS) -> TLS:
    return base if own == TLS() else own


def _merge_builds(base: Build | None, own: Build | None) -> Build | None:
    if base is None or own is None:
        return own or base
    return Build(
        dockerfile_config_map=(
            own if own.dockerfile_config_map.name else base
        ).dockerfile_config_map,
        build_args=tuple({arg.name: arg for arg in base.build_args + own.build_args}.values()),
        secrets=tuple(dict.fromkeys(base.secrets + own.secrets)),
        selector=own.selector or base.selector,
        base_image_registry_tls=_either_tls(
            own.base_image_registry_tls, base.base_image_registry_tls
        ),
        kaniko_params=(own if own.kaniko_params.tag else base).kaniko_params,
        resources=own.resources or base.resources,
        node_headers=own.node_headers or base.node_headers,
    )


def _merge_signs(
    base: Sign | None, own: Sign | None, in_names: dict[str, str], in_paths: dict[str, str]
) -> Sign | None:
    base, own = base or own, own or base
    if base is None or own is None:
        return None
    files = dict.fromkeys(base.files_to_sign + own.files_to_sign)
    return Sign(
        key_secret=(own if own.key_secret.name else base).key_secret,
        cert_secret=(own if own.cert_secret.name else base).cert_secret,
        files_to_sign=tuple(expand(path, in_paths) for path in files),
        unsigned_image=expand(own.unsigned_image or base.unsigned_image, in_names),
        unsigned_image_registry_tls=_either_tls(
            own.unsigned_image_registry_tls, base.unsigned_image_registry_tls
        ),
    )
