"""When a ManagedClusterModule is refused: by its own rules, and by a Module's for moduleSpec."""

import re
from collections.abc import Iterator

from informers.resource import Meta
from kmm.api.hub import ManagedClusterModule
from kmm.api.module import Module
from kmm.rules.validation import module_rules
from kmm.rules.validation.checks import (
    Rule,
    Text,
    at_most,
    number_or_percentage,
    optional,
    required,
)

_PROGRESSIVE = "spec.rolloutStrategy.progressive"
_DURATION = r"0|([0-9]{1,6}(\.[0-9]{1,9})?(ms|s|m|h)){1,4}"

NAMESPACE_MOVED = (
    "spec.spokeNamespace: cannot change under Progressive, since that unloads the driver from all"
    " of a cluster's nodes at once; to accept that, set rolloutStrategy.type to All"
)


def problems(fleet: ManagedClusterModule) -> list[str]:
    """Return what is wrong with it, each as "path.to.field: fault; remedy"."""
    if fleet.unreadable:
        return [module_rules.unreadable_problem(fleet.unreadable)]
    metadata = Meta(fleet.metadata.name, fleet.spec.spoke_namespace)
    of_module = module_rules.problems(Module(metadata, fleet.spec.module_spec))
    own = [problem for rule in RULES for problem in rule.problems(fleet)]
    return own + [under_module_spec(problem) for problem in of_module]


def under_module_spec(text: str) -> str:
    """Turn a Module's CEL expression or message into that of a ManagedClusterModule."""
    moved = re.sub(r"\bspec(?=[.:])", "spec.moduleSpec", text)
    return moved.replace("request.namespace", "object.spec.spokeNamespace")


def _rules() -> Iterator[Rule]:
    message = "is no namespace's name; use up to 63 lower-case letters, digits and '-'"
    yield required("spec.spokeNamespace", Text(("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$",)), message)
    yield at_most("spec.selector", 64, "labels")
    yield from module_rules.selector_rules("spec.selector")
    for field in ("fallbackKernelMappings", "kernelsAwaitingImages"):
        yield Rule(
            f"spec.moduleSpec.moduleLoader.container.{field}",
            "is written by the hub; remove it",
            lambda items, _: not items,
            "size(self) == 0",
        )
    for place in ("container", "container.kernelMappings[]"):
        yield Rule(
            f"spec.moduleSpec.moduleLoader.{place}.build.nodeHeaders",
            "needs the clusters' nodes, and a hub builds on its own; remove this build, or run"
            " kmm init with --node-headers never",
            lambda wanted, _: not wanted,
            "!self",
        )
    yield Rule(
        "spec.rolloutStrategy.type",
        "Progressive needs clusters that roll back by themselves;"
        " set spec.moduleSpec.upgradePolicy.strategy to Rolling",
        lambda kind, fleet: (
            kind != "Progressive" or fleet.spec.module_spec.upgrade_policy.strategy == "Rolling"
        ),
        "self != 'Progressive'"
        " || object.spec.?moduleSpec.?upgradePolicy.?strategy.orValue('') == 'Rolling'",
    )
    yield number_or_percentage(f"{_PROGRESSIVE}.maxConcurrency", 1)
    yield number_or_percentage(f"{_PROGRESSIVE}.maxFailures", 0, least_percent=0)
    yield number_or_percentage("spec.maxRemovals", 0)
    message = "is no duration; write it like 90s or 1h30m"
    yield optional(f"{_PROGRESSIVE}.minSuccessTime", Text((f"^({_DURATION})$",)), message)
    deadline = Text((f"^(None|{_DURATION})$",))
    yield optional(f"{_PROGRESSIVE}.progressDeadline", deadline, f"{message}, or None")


RULES = tuple(_rules())
