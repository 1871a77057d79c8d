"""What a Module refers to and its file does not hold."""

from collections.abc import Iterator, Sequence

import msgspec

from informers.resource import Key
from kmm import labels
from kmm.api.core import Json
from kmm.api.module import MODULES, Module
from kmm.rules.names import ModuleLabel, parse_label

_SECRET = {"stringData": {"key": "stand-in", "cert": "stand-in"}}
_PULL_SECRET = {"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": "{}"}}
_DOCKERFILE = {"data": {"dockerfile": "FROM scratch\n"}}


def references(module: Module) -> Iterator[Json]:
    """Yield an object for each ServiceAccount, ConfigMap and Secret that the manager needs."""
    spec = module.spec

    def stand_in(kind: str, name: str, content: Json) -> Iterator[Json]:
        if name:
            metadata = {"name": name, "namespace": module.metadata.namespace}
            yield {"apiVersion": "v1", "kind": kind, "metadata": metadata, **content}

    for part in (spec.module_loader, spec.device_plugin, spec.dra):
        yield from stand_in("ServiceAccount", part.service_account_name if part else "", {})
    if spec.image_repo_secret:
        yield from stand_in("Secret", spec.image_repo_secret.name, _PULL_SECRET)
    if spec.module_loader:
        container = spec.module_loader.container
        for build in filter(None, (container.build, *(m.build for m in container.kernel_mappings))):
            yield from stand_in("ConfigMap", build.dockerfile_config_map.name, _DOCKERFILE)
            for secret in build.secrets:
                yield from stand_in("Secret", secret.name, _SECRET)
        for sign in filter(None, (container.sign, *(m.sign for m in container.kernel_mappings))):
            yield from stand_in("Secret", sign.key_secret.name, _SECRET)
            yield from stand_in("Secret", sign.cert_secret.name, _SECRET)


def awaited(module: Module) -> dict[str, ModuleLabel]:
    """Return the labels in its selector that the manager sets for another Module."""
    parsed = {label: parse_label(label, value) for label, value in module.spec.selector.items()}
    return {label: about for label, about in parsed.items() if about and about.kind != "requested"}


def missing_modules(modules: Sequence[Module]) -> list[Module]:
    """Return a Module for each one whose labels a selector waits for, and that is absent."""
    present = {module.metadata.key for module in modules}
    image = "registry.example.com/stand-in:v1"
    specs: dict[Key, Json] = {}
    for module in modules:
        for label, (key, _) in awaited(module).items():
            container = {
                "modprobe": {"moduleName": "stand_in"},
                "kernelMappings": [{"regexp": ".", "containerImage": image}],
            }
            spec = specs.setdefault(key, {"selector": {}, "moduleLoader": {"container": container}})
            if version := module.spec.selector[label]:
                spec["moduleLoader"]["container"]["version"] = version
            elif label == labels.plugin_ready(*key, "dra"):
                spec["dra"] = {"driverName": "stand-in.example.com", "container": {"image": image}}
            elif label == labels.plugin_ready(*key, "device-plugin"):
                spec["devicePlugin"] = {"container": {"image": image}}
    return [
        MODULES.decode(msgspec.json.encode({"metadata": key._asdict(), "spec": spec}))
        for key, spec in specs.items()
        if key not in present
    ]
