"""The manifests for a DKMS package: its source, a recipe for each distribution, and the Module.

The recipes are fixed text. All that comes from the user reaches them as build arguments.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from kmm.api.core import Json
from kmm.api.module import MODULES
from kmm.cli.dkms.conf import Package
from kmm.cli.dkms.distributions import NODE_HEADERS, Release
from kmm.cli.dkms.source import Download, Embedded, FromImage, Source
from kmm.manifests.image_pods import CA_KEY, DOCKERFILE_KEY
from kmm.rules.images.kernels import tag_safe
from kmm.rules.names import digest

SECRET_BYTES = 128 * 1024
"""`kubectl apply` copies an object into an annotation, and all annotations may hold 256 KiB."""
_NO_FLUX_SUBSTITUTION = {"kustomize.toolkit.fluxcd.io/substitute": "disabled"}
"""Flux's postBuild would otherwise empty each ${VARIABLE} of the Module and the Dockerfiles."""


@dataclass(frozen=True)
class Driver:
    name: str
    namespace: str | None
    package: Package
    overrides_conf: bool
    """The package's name or version comes from a flag, so the build must write it to dkms.conf."""
    source: Source
    given_conf: bytes
    """The dkms.conf for a source that the build fetches. Empty if the source has its own."""
    repository: str
    selector: dict[str, str]
    releases: tuple[Release, ...]
    """Each gets a kernel mapping, in this order."""
    base_images: Mapping[str, str]
    """By a release's name or its recipe's."""
    extra_packages: tuple[tuple[str, str], ...]
    """Each with the recipe that it is for, or with "" for all."""
    package_mirror: str
    certificates: str
    parameters: tuple[str, ...]
    in_tree_modules: tuple[str, ...]
    registry_secret: str | None
    signing: Json | None
    plugin: Json
    """The Module's devicePlugin or dra, with that key. It is empty without a plugin."""


def manifests(driver: Driver) -> list[Json]:
    """The Module comes last, so that it finds the rest there when they are applied in order."""
    secrets = _source_secrets(driver)
    recipes = {release.recipe: _recipe(driver, release) for release in driver.releases}
    return [*secrets, *_authorities(driver), *recipes.values(), _module(driver, secrets)]


def _object(driver: Driver, kind: str, suffix: str, fields: Json) -> Json:
    namespace = {"namespace": driver.namespace} if driver.namespace else {}
    metadata = {"name": driver.name + suffix, **namespace, "annotations": _NO_FLUX_SUBSTITUTION}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}


def _source_secrets(driver: Driver) -> list[Json]:
    """A build can mount only Secrets. Each source has its own, so that a rollback finds the old."""
    if isinstance(driver.source, Download) and driver.source.may_hold_a_token:
        data = {"source.url": base64.b64encode(driver.source.url.encode()).decode()}
        return [_object(driver, "Secret", f"-source-{driver.source.sha256[:8]}", {"data": data})]
    if not isinstance(driver.source, Embedded):
        return []
    archive = driver.source.archive
    parts = (
        archive[start : start + SECRET_BYTES] for start in range(0, len(archive), SECRET_BYTES)
    )
    return [
        _object(
            driver,
            "Secret",
            f"-source-{driver.source.sha256[:8]}-{number}",
            {"data": {"source.tar.xz.part": base64.b64encode(part).decode()}},
        )
        for number, part in enumerate(parts, 1)
    ]


def _authorities(driver: Driver) -> list[Json]:
    data = {"data": {CA_KEY: driver.certificates}}
    return [_object(driver, "ConfigMap", "-ca", data)] if driver.certificates else []


def _recipe(driver: Driver, release: Release) -> Json:
    fetch = {Embedded: "secrets", Download: "url", FromImage: "image"}[type(driver.source)]
    recipe, installer, has_packages = release.recipe, release.installer, release != NODE_HEADERS
    steps = {
        "start-with-image" if isinstance(driver.source, FromImage) else "start": True,
        f"trust-{installer}": has_packages and driver.certificates,
        f"mirror-{'apt' if installer == 'apt' else recipe}": has_packages and driver.package_mirror,
        f"install-{recipe}": True,
        f"extra-{installer}": _extra_packages(driver, release),
        f"source-{fetch}": True,
        "given-conf" if driver.given_conf else "find-conf": not isinstance(driver.source, Embedded),
        "place-source": True,
        "override-conf": driver.overrides_conf,
        "build": True,
    }
    folder = files(__package__) / "recipes"
    texts = (
        (folder / f"{step}.Dockerfile").read_text() for step, needed in steps.items() if needed
    )
    return _object(driver, "ConfigMap", f"-{recipe}", {"data": {DOCKERFILE_KEY: "\n".join(texts)}})


def _extra_packages(driver: Driver, release: Release) -> str:
    wanted = (name for recipe, name in driver.extra_packages if recipe in ("", release.recipe))
    return "" if release == NODE_HEADERS else " ".join(wanted)


def _module(driver: Driver, secrets: list[Json]) -> Json:
    spec = {
        "selector": driver.selector,
        "imageRepoSecret": {"name": driver.registry_secret} if driver.registry_secret else None,
        "deletionProtection": True,
        "upgradePolicy": {"strategy": "Rolling", "maxUnavailable": 1, "maxRemovals": "10%"},
        "kernelUpdates": {"prepare": True},
        "moduleLoader": {"container": _container(driver, secrets)},
        **driver.plugin,
    }
    module = _object(driver, MODULES.kind, "", {"spec": _without_empty(spec)})
    return module | {"apiVersion": MODULES.api_version()}


def _container(driver: Driver, secrets: list[Json]) -> Json:
    package = driver.package
    modprobe = {
        "moduleName": package.load[0],
        "modulesLoadingOrder": list(package.load) if len(package.load) > 1 else None,
        "parameters": list(driver.parameters),
    }
    tls = {"caConfigMap": {"name": f"{driver.name}-ca"}} if driver.certificates else None
    shared = _build(
        f"{driver.name}-{driver.releases[0].recipe}",
        DKMS_NAME=package.name,
        DKMS_VERSION=package.version,
        **_source_arguments(driver),
        **_without_empty(
            {
                "DKMS_CONF_BASE64": base64.b64encode(driver.given_conf).decode(),
                "PACKAGE_MIRROR": driver.package_mirror,
            }
        ),
    )
    shared["secrets"] = [{"name": secret["metadata"]["name"]} for secret in secrets]
    modules = {"filesToSign": ["/opt/lib/modules/${KERNEL_FULL_VERSION}/extra/*.ko"]}
    container = {
        "modprobe": _without_empty(modprobe),
        "inTreeModulesToRemove": list(driver.in_tree_modules),
        "containerImage": f"{driver.repository}:{_tag(driver)}",
        "registryTLS": tls,
        "build": _without_empty(shared),
        "sign": driver.signing and driver.signing | modules,
        "kernelMappings": [_mapping(driver, release) for release in driver.releases],
    }
    return _without_empty(container)


def _mapping(driver: Driver, release: Release) -> Json:
    given = driver.base_images
    base = given.get(release.name) or given.get(release.recipe, release.base_image)
    arguments = {"EXTRA_PACKAGES": _extra_packages(driver, release), "BASE_IMAGE": base}
    build = _build(f"{driver.name}-{release.recipe}", **_without_empty(arguments))
    build["nodeHeaders"] = release == NODE_HEADERS
    return {"regexp": release.kernels, "build": _without_empty(build)}


def _build(recipe: str, **arguments: str) -> Json:
    listed = [{"name": name, "value": value} for name, value in arguments.items()]
    return {"dockerfileConfigMap": {"name": recipe}, "buildArgs": listed}


def _source_arguments(driver: Driver) -> dict[str, str]:
    match driver.source:
        case Download(url, sha256):
            public = "" if driver.source.may_hold_a_token else url
            return {"SOURCE_URL": public, "SOURCE_SHA256": sha256}
        case FromImage(image, path):
            return {"SOURCE_IMAGE": image, "SOURCE_PATH": path}
    return {}


def _tag(driver: Driver) -> str:
    """An image that exists is never rebuilt, so a new source, key or base needs a new tag."""
    source = driver.source
    origin = source if isinstance(source, FromImage) else source.sha256
    # What is not given is not hashed, so that a new flag changes no tag.
    optional = filter(None, (driver.given_conf, driver.extra_packages))
    content = digest(origin, driver.signing, driver.base_images, *optional)
    version = tag_safe(driver.package.version)[:40]
    return f"{version}-{content[:8]}-${{KERNEL_FULL_VERSION}}-${{KMM_ARCH}}"


def _without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
