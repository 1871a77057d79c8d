"""OpenAPI schemas of our own types, and of the Kubernetes types that they hold whole."""

import ast
import inspect
from functools import cache
from itertools import pairwise

import kubernetes.client
import msgspec
from msgspec import inspect as types

from kmm.api.core import Json

_MODELS = {
    "env": "List[V1EnvVar]",
    "resources": "V1ResourceRequirements",
    "volumeMounts": "List[V1VolumeMount]",
    "startupProbe": "V1Probe",
    "livenessProbe": "V1Probe",
    "securityContext": "V1SecurityContext",
    "podSelector": "object",
    "volumes": "List[V1Volume]",
    "selectors": "List[V1DeviceSelector]",
    "config": "List[V1DeviceClassConfiguration]",
}
"""What each Json field of kmm.api holds, as the `kubernetes` package names it."""

_INT_OR_STRING: Json = {"x-kubernetes-int-or-string": True}
_STRINGS: Json = {"type": "object", "additionalProperties": {"type": "string"}}
_PLAIN: dict[str, Json] = {
    "str": {"type": "string"},
    "int": {"type": "integer", "format": "int64"},
    "bool": {"type": "boolean"},
    "datetime": {"type": "string", "format": "date-time"},
    "object": {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
    "Dict[str, str]": _STRINGS,
    "V1ObjectMeta": {
        "type": "object",
        "properties": {
            "labels": {"description": "The claim's labels.", **_STRINGS},
            "annotations": {"description": "The claim's annotations.", **_STRINGS},
        },
    },
}
# The `kubernetes` package calls a quantity a string, though `cpu: 1` is one too.
_QUANTITIES: dict[str, Json] = {
    "limits": {"type": "object", "additionalProperties": _INT_OR_STRING},
    "requests": {"type": "object", "additionalProperties": _INT_OR_STRING},
    "sizeLimit": _INT_OR_STRING,
    "divisor": _INT_OR_STRING,
}
_TOP_LEVEL = {"spec": "What is wanted.", "status": "What the operator has found."}


def object_schema(kind: type[msgspec.Struct]) -> Json:
    """Return the schema of a whole object. It requires no spec: objects were stored without."""
    properties: Json = {
        "apiVersion": {"description": "The API group and version.", "type": "string"},
        "kind": {"description": "The kind of object.", "type": "string"},
        "metadata": {"type": "object"},
    }
    for field in msgspec.structs.fields(kind):
        if description := _TOP_LEVEL.get(field.name):
            schema = _schema(types.type_info(field.type), field.name)
            properties[field.name] = {"description": description, **schema}
    return {"type": "object", "properties": properties}


def _schema(info: types.Type, name: str) -> Json:
    match info:
        case types.StructType(cls=cls, fields=fields):
            properties = {
                f.encode_name: {
                    "description": _descriptions(cls)[f.name],
                    **_schema(f.type, f.encode_name),
                }
                for f in fields
            }
            return _object(properties, [f.encode_name for f in fields if f.required])
        case (
            types.DictType(value_type=types.AnyType())
            | types.VarTupleType(item_type=types.DictType(value_type=types.AnyType()))
        ):
            return _model(_MODELS[name])
        case types.DictType(value_type=types.StrType()):
            return _STRINGS
        case types.VarTupleType(item_type=item):
            return {"type": "array", "items": _schema(item, name)}
        case types.UnionType(types=(only, types.NoneType())):
            return _schema(only, name)
        case types.UnionType(types=(types.IntType(), types.StrType(), *_)):
            return _INT_OR_STRING
        case types.LiteralType(values=values):
            return {"type": "string", "enum": list(values)}
    return _PLAIN[type(info).__name__.removesuffix("Type").lower()]


def _model(name: str) -> Json:
    if name in _PLAIN:
        return _PLAIN[name]
    if name.startswith("List["):
        return {"type": "array", "items": _model(name[5:-1])}
    model = getattr(kubernetes.client, name)
    properties, required = {}, []
    for attribute, kind in model.openapi_types.items():
        field = model.attribute_map[attribute]
        description = f"As in Kubernetes' {name.rpartition('V1')[2]}."
        # A probe's port may be a name, which the package expresses as "any object".
        special = _INT_OR_STRING if (field, kind) == ("port", "object") else _QUANTITIES.get(field)
        properties[field] = {"description": description, **(special or _model(kind))}
        # A Probe's `exec` has another attribute name in model_fields, and is optional.
        if attribute in model.model_fields and model.model_fields[attribute].is_required():
            required.append(field)
    return _object(properties, required)


def _object(properties: Json, required: list[str]) -> Json:
    return {"type": "object", "properties": properties} | (
        {"required": required} if required else {}
    )


@cache
def _descriptions(cls: type) -> dict[str, str]:
    """Return each field's docstring, which Python itself does not keep."""
    found = {}
    for base in cls.__mro__:
        if base.__module__.startswith("kmm."):
            (definition,) = ast.parse(inspect.getsource(base)).body
            for pair in pairwise(ast.iter_child_nodes(definition)):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = " ".join(text.split())
    return found
