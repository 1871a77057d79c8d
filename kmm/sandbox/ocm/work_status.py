"""The status that OCM's work agent writes on a ManifestWork with one manifest."""

import re
from typing import Any

from kmm.api.core import Json

_STEP = re.compile(r'\.(?P<field>(?:\\\.|[^.\[])+)|\[\?\(@\.(?P<key>\w+)=="(?P<value>[^"]*)"\)\]')
_TYPES = {bool: "Boolean", int: "Integer", str: "String"}


def work_status(generation: int, refusal: str, feedback: list[Json], exists: bool = True) -> Json:
    """The cause of a refusal is only on the manifest, and feedback says nothing of its age."""
    applied = {"type": "Applied", "status": str(not refusal), "observedGeneration": generation}
    available = {"type": "Available", "status": str(exists)}
    summary = "Failed to apply manifest work" if refusal else "Apply manifest work complete"
    manifest = {
        "conditions": [{**applied, "message": refusal or "Apply manifest complete"}, available],
        "statusFeedback": {"values": feedback},
    }
    return {
        "conditions": [{**applied, "message": summary}, available],
        "resourceStatus": {"manifests": [manifest]},
    }


def owns_objects(work_spec: Json) -> bool:
    """Whether the agent, on applying the spec, makes the objects go with their ManifestWork."""
    return bool(work_spec.get("deleteOption", {}).get("propagationPolicy") != "Orphan")


def feedback_on(work_spec: Json, obj: Json) -> list[Json]:
    """Answer the feedback rules. A path that leads to no plain value is left out."""
    names = {key: obj["metadata"][key] for key in ("name", "namespace")}
    configs = work_spec.get("manifestConfigs", ())
    own = (each for each in configs if names.items() <= each["resourceIdentifier"].items())
    values = []
    for rule in (rule for config in own for rule in config.get("feedbackRules", ())):
        for asked in rule["jsonPaths"]:
            found = _follow(asked["path"], obj)
            if kind := _TYPES.get(type(found)):
                value = {"type": kind, kind.lower(): found}
                values.append({"name": asked["name"], "fieldValue": value})
    return values


def _follow(path: str, value: Any) -> Any:
    """It knows the part of JSONPath that names a field, or filters a list by equality."""
    for step in _STEP.finditer(path):
        if step["field"]:
            value = (value or {}).get(step["field"].replace("\\.", "."))
        else:
            value = next((e for e in value or () if e.get(step["key"]) == step["value"]), None)
    return value
