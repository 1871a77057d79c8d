"""A ReplicaSet whose one Pod asks for a device of a Module's plugin."""

from collections.abc import Iterator

from kmm.api.core import Json
from kmm.api.module import DRA, Module
from kmm.sandbox.nodes.programs import DEVICE_RESOURCE

SELECTOR = "app=kmm-demo"


def manifests(module: Module) -> Iterator[Json]:
    name = f"{module.metadata.name.replace('.', '-')}-user"
    labels = {"app": "kmm-demo", "uses": module.metadata.name}
    metadata = {"name": name, "namespace": module.metadata.namespace, "labels": labels}
    container: Json = {"name": "app", "image": "registry.example.com/app:v1"}
    pod: Json = {"containers": [container]}
    if dra := module.spec.dra:
        device_class = _usable_class(dra)
        if not device_class:
            device_class = f"{module.metadata.namespace}.{name}"
            selector = {"cel": {"expression": f'device.driver == "{dra.driver_name}"'}}
            cluster_wide = {"name": device_class, "labels": labels}
            yield _resource("DeviceClass", cluster_wide, {"selectors": [selector]})
        request = {"name": "device", "exactly": {"deviceClassName": device_class}}
        claim = {"spec": {"devices": {"requests": [request]}}}
        yield _resource("ResourceClaimTemplate", metadata, claim)
        container["resources"] = {"claims": [{"name": "device"}]}
        pod["resourceClaims"] = [{"name": "device", "resourceClaimTemplateName": name}]
    else:
        resource = (*module.spec.upgrade_policy.resource_names, DEVICE_RESOURCE)[0]
        container["resources"] = {"limits": {resource: 1}}
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    yield {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata, "spec": spec}


def _usable_class(dra: DRA) -> str | None:
    """Simulated devices have no attributes, so a class may ask only for their driver."""
    plain = {f"device.driver=={quote}{dra.driver_name}{quote}" for quote in "'\""}
    for device_class in dra.device_classes:
        expressions = (s.get("cel", {}).get("expression", "") for s in device_class.selectors)
        if {"".join(expression.split()) for expression in expressions} <= plain:
            return device_class.name
    return None


def _resource(kind: str, metadata: Json, spec: Json) -> Json:
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}
