"""The nodes that the demo makes up for a Module."""

import re

import msgspec
import pytest
import re2

from kmm import labels
from kmm.api.module import MODULES
from kmm.sandbox import SandboxError
from kmm.sandbox.demo.fit import plan_nodes
from kmm.sandbox.demo.kernels import kernels_matching
from kmm.sandbox.demo.standins import missing_modules
from tests.harness import build


def module(name="gpu", mappings=({"regexp": "."},), **spec):
    spec = {"moduleLoader": build.loader(kernelMappings=mappings), **spec}
    return MODULES.decode(msgspec.json.encode(build.module(name, "ns", **spec)))


@pytest.mark.parametrize(
    "regexp",
    [
        "^.+$",
        r"^.*\.x86_64$",
        r"^.*\.aarch64$",
        "4.18.0-372.58.1.el8_6.x86_64",
        r"^5\.15\.0-\d{2,4}-(aws|azure)$",
        r"^6\.1[0-9]\..*\+rt$",
        r"(?i)^(?:4|5)\.[[:digit:]]+\.[^a-z]\Q-rpi+\Ev8(-16k)?\z",
        r"el10(?P<minor>_\d)*",
        r"^4\.19",
        r"^5\.4\..*",
    ],
)
def test_a_regexp_gets_a_lifelike_kernel_that_it_matches(regexp):
    kernel = kernels_matching(regexp)[0]
    assert re2.search(regexp, kernel)
    assert re.fullmatch(r"\d+\.\d+\.\d[\w.+-]*", kernel)


def test_each_mapping_gets_a_node_even_if_an_earlier_one_covers_part_of_it():
    mappings = [{"regexp": "generic"}, {"literal": "5.10.0"}, {"regexp": "."}]
    kernels = [plan.kernel for plan in plan_nodes([module(mappings=mappings)])]
    assert ["generic" in kernels[0], kernels[1], "generic" in kernels[2]] == [True, "5.10.0", False]


def test_a_selector_that_waits_for_another_module_gets_that_module_not_its_label():
    waiting = module(selector={labels.version_ready("ns", "base"): "7", "own": "yes"})
    [base] = missing_modules([waiting])
    assert (base.metadata.name, base.spec.version) == ("base", "7")
    plan = plan_nodes([waiting, base])[0]
    assert plan.labels == {"own": "yes", labels.version_module("ns", "base"): "7"}


@pytest.mark.parametrize(
    ("impossible", "cause"),
    [
        (module(mappings=[{"regexp": "a^b"}]), "cannot think of a kernel"),
        (module(selector={labels.ready("ns", "gpu"): ""}), "leads back to itself"),
    ],
)
def test_a_module_that_no_node_fits_is_refused_with_the_cause(impossible, cause):
    with pytest.raises(SandboxError, match=cause):
        plan_nodes([impossible])
