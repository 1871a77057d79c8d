"""ManagedClusterModules, each with the field that gets it refused, or None if it is valid."""

from tests.admission import cases as modules
from tests.hub.manifests import fleet, loader, progressive

_PACE = "spec.rolloutStrategy.progressive"
_FROM_NODE = {"dockerfileConfigMap": {"name": "recipe"}, "nodeHeaders": True}


def _around(module, field=None):
    """Every case of a Module is a case of a moduleSpec too."""
    manifest = fleet(module["metadata"]["name"], namespace="default")
    manifest["spec"]["moduleSpec"] = module["spec"]
    return manifest, field and field.replace("spec", "spec.moduleSpec", 1)


def _paced(field, value, valid=False):
    return fleet(strategy=progressive(**{field: value})), None if valid else f"{_PACE}.{field}"


def _with_max_removals(most):
    manifest = fleet()
    manifest["spec"]["maxRemovals"] = most
    return manifest


CASES = {
    **{name: _around(module) for name, module in modules.VALID.items()},
    **{name: _around(*case) for name, case in modules.REFUSED.items() if case[0].get("spec")},
    "no loader": (fleet(moduleLoader=None), None),
    "every cluster": (fleet(selector={}), None),
    "a selector that is no label": (fleet(selector={"a b": "c"}), "spec.selector"),
    "an empty namespace": (fleet(namespace=""), "spec.spokeNamespace"),
    "a namespace with a dot": (fleet(namespace="a.b"), "spec.spokeNamespace"),
    "too long with the spoke's namespace": (fleet(namespace="n" * 39), "metadata.name"),
    "Progressive without Rolling": (
        fleet(strategy=progressive(), upgradePolicy=None),
        "spec.rolloutStrategy.type",
    ),
    "a strategy that only OCM has": (
        fleet(strategy={"type": "ProgressivePerGroup"}),
        "spec.rolloutStrategy.type",
    ),
    **{
        f"maxRemovals {most!r}": (_with_max_removals(most), field)
        for most, field in [
            (0, None),
            ("100%", None),
            (-1, "spec.maxRemovals"),
            ("3", "spec.maxRemovals"),
        ]
    },
    "a build from a node's headers": (
        fleet(moduleLoader=loader(build=_FROM_NODE)),
        "spec.moduleSpec.moduleLoader.container.build.nodeHeaders",
    ),
    "a mapping's build from a node's headers": (
        fleet(moduleLoader=loader(kernelMappings=[{"regexp": ".", "build": _FROM_NODE}])),
        "spec.moduleSpec.moduleLoader.container.kernelMappings[0].build.nodeHeaders",
    ),
    "a field that the hub writes": (
        fleet(moduleLoader=loader(fallbackKernelMappings=[{"literal": "a"}])),
        "spec.moduleSpec.moduleLoader.container.fallbackKernelMappings",
    ),
    **{
        f"{field} {value!r}": _paced(field, value, valid)
        for field, good, bad in [
            ("maxConcurrency", (1, "100%"), (0, "0%", "2", "101%")),
            ("maxFailures", (0, "0%", "10%"), (-1, "ten")),
            ("minSuccessTime", ("0", "", "1h30m", "0.5s"), ("None", "10", "-1s", "1d")),
            ("progressDeadline", ("None", "2h"), ("none", "2h ")),
        ]
        for values, valid in ((good, True), (bad, False))
        for value in values
    },
}
