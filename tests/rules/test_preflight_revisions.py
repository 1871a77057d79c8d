"""Which revisions a preflight tries. The node runs 6.1.0, and 7.0 is asked about."""

import pytest
from msgspec.structs import replace

from controllers.preflight import drivers_held
from kmm import labels
from kmm.api.preflight import PreflightSpec
from kmm.rules.module.preflight import Result, trial_configs
from kmm.rules.node.assignment import encode
from tests.harness import build
from tests.rules.values import KERNEL, KEY, assigned, mapping, node, rolling, table

ONLY_6, BOTH = {KERNEL: "old:6"}, {KERNEL: "old:6", "7.0": "old:7"}
NEWER = {KERNEL: "new:6", "7.0": "new:7"}


def with_plugin(images, plugin, **fields):
    mappings = [{"literal": kernel, "containerImage": image} for kernel, image in images.items()]
    spec = {
        "moduleLoader": build.loader(kernelMappings=mappings),
        "devicePlugin": {"container": {"image": plugin}},
    }
    return rolling(spec=spec, **fields)


def holding(module, **have):
    made = node(have=have)
    annotations = {labels.node_assignment(*KEY): encode(assigned(module))}
    return [replace(made, metadata=replace(made.metadata, annotations=annotations))]


OLD, OLD_PLUGIN = mapping(ONLY_6), with_plugin(ONLY_6, "plugin:1")


@pytest.mark.parametrize(
    ("module", "nodes", "expected"),
    table(
        {
            "an edit that only adds the kernel reaches the nodes at once": (
                mapping(BOTH, proven=[OLD], paused=True),
                holding(OLD),
                ["old:7"],
            ),
            "not if it changes the plugin too": (
                with_plugin(BOTH, "plugin:2", proven=[OLD_PLUGIN], paused=True),
                holding(OLD_PLUGIN),
                "which nodes still hold",
            ),
            "nor if the node's removal is held": (
                mapping(BOTH, proven=[OLD]),
                holding(OLD, **dict.fromkeys(build.SELECTOR, "other")),
                "which nodes still hold",
            ),
            "a pool with no nodes will get the proven revision": (
                mapping(NEWER, proven=[mapping(BOTH)]),
                [],
                ["new:7", "old:7"],
            ),
            "or a canary, if that has no mapping": (mapping(NEWER, proven=[OLD]), [], ["new:7"]),
            "which a pause keeps back": (mapping(NEWER, proven=[OLD], paused=True), [], "paused"),
            "unless the Module has never served": (mapping(NEWER, paused=True), [], ["new:7"]),
        }
    ),
)
def test_every_revision_that_a_node_could_take_to_the_kernel_is_tried(module, nodes, expected):
    found = trial_configs(PreflightSpec("7.0"), module, drivers_held(module, nodes))
    if isinstance(found, Result):
        assert found.status == "Failure"
        assert expected in found.reason
    else:
        assert [each.images[0].image for each in found] == expected
