"""Names that we derive, and the Module behind a node's label."""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

import msgspec

from informers.resource import Key
from kmm import labels

ROLES: tuple[labels.Role, ...] = get_args(labels.Role)
MAX_NAME = 253
MAX_LABEL = 63

LabelKind = Literal["ready", "version-ready", "target", "plugin-ready", "cleared", "requested"]


def digest(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:10]


def unique(name: str, *identity: object) -> str:
    """Return a valid object name that starts like name, and that no other identity gets."""
    return f"{name[: MAX_NAME - 11].rstrip('.-')}-{digest(*identity)}"


class ModuleLabel(NamedTuple):
    module: Key
    kind: LabelKind


# Each is a label with a star for its Module. Those that end in the Module's name come first, as
# that name may itself end like one of the others.
_FORMS: list[tuple[list[str], LabelKind]] = [
    (label.split("*.*"), kind)
    for label, kind in list[tuple[str, LabelKind]](
        [
            (labels.version_module("*", "*"), "requested"),
            (labels.skip_upgrade("*", "*"), "requested"),
            (labels.version_worker_pod("*", "*"), "cleared"),
            (labels.version_schedule_pod("*", "*"), "cleared"),
            (labels.version_device_plugin("*", "*"), "cleared"),
            (labels.version_ready("*", "*"), "version-ready"),
            (labels.ready("*", "*"), "ready"),
            *((labels.plugin_target("*", "*", role), "target") for role in ROLES),
            *((labels.plugin_ready("*", "*", role), "plugin-ready") for role in ROLES),
        ]
    )
]


def parse_label(label: str, value: str) -> ModuleLabel | None:
    """Say which Module a node's label is about, if any."""
    return _parse(label, bool(value)) if "kmm.node.kubernetes.io/" in label else None


@lru_cache(8192)
def _parse(label: str, has_value: bool) -> ModuleLabel | None:
    for (prefix, suffix), kind in _FORMS:
        # The value tells gpu's version.ready from the ready of a Module named gpu.version.
        if has_value != (kind in ("version-ready", "cleared")) and kind != "requested":
            continue
        if label.startswith(prefix) and label.endswith(suffix):
            namespace, _, name = label.removeprefix(prefix).removesuffix(suffix).partition(".")
            if name:
                return ModuleLabel(Key(namespace, name), kind)
    return None


def matches(selector: dict[str, str], have: dict[str, str]) -> bool:
    return selector.items() <= have.items()


@lru_cache(8192)
def module_in_use(label: str) -> Key | None:
    """Say which Module a NodeModulesConfig's label is about, if any."""
    return _module_named(label, _NMC_LABELS)


@lru_cache(8192)
def module_of_annotation(annotation: str) -> Key | None:
    """Say which Module a Node's annotation is about, if any."""
    return _module_named(annotation, _NODE_ANNOTATIONS)


def _affixes(*forms: Callable[[str, str], str]) -> list[list[str]]:
    """Return what stands before and after the Module's name in each."""
    return [form("*", "*").split("*.*") for form in forms]


_NMC_LABELS = _affixes(labels.module_in_use, labels.module_configured)
_NODE_ANNOTATIONS = _affixes(labels.node_assignment, labels.node_removal)


def _module_named(text: str, affixes: list[list[str]]) -> Key | None:
    for prefix, suffix in affixes:
        if text.startswith(prefix) and text.endswith(suffix):
            namespace, _, name = text.removeprefix(prefix).removesuffix(suffix).partition(".")
            return Key(namespace, name)
    return None
