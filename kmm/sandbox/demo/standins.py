"""What a Module refers to and its file does not hold."""

from collections.abc import Iterator, Sequence

import msgspec

from informers.resource import Key
from kmm import labels
from kmm.api.core import Json
from kmm.api.module import MODULES, Module
from kmm.rules.module.references import PULL_SECRET, referents
from kmm.rules.names import ModuleLabel, parse_label

_CONTENTS: dict[str, Json] = {
    "ServiceAccount": {},
    "Secret": {"stringData": {"key": "stand-in", "cert": "stand-in"}},
    "ConfigMap": {"data": {"dockerfile": "FROM scratch\n", "ca.crt": "stand-in"}},
}
_PULL_SECRET = {"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": "{}"}}


def references(module: Module) -> Iterator[Json]:
    """Yield an object for each ServiceAccount, ConfigMap and Secret that the manager needs."""
    for each in referents(module.spec):
        kind = each.resource.kind
        content = _PULL_SECRET if each.field == PULL_SECRET else _CONTENTS[kind]
        metadata = {"name": each.name, "namespace": module.metadata.namespace}
        yield {"apiVersion": "v1", "kind": kind, "metadata": metadata, **content}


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
