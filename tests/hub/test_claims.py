"""What a spoke writes into its claims, and what its hub reads from them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controllers.cluster_claims import plan_claims
from kmm import labels
from kmm.api.core import NODES
from kmm.api.ocm import CLUSTER_CLAIMS, MANAGED_CLUSTERS
from kmm.rules.hub.claims import read_claims
from kmm.sandbox.ocm.agent import cluster_status
from tests.hub.server import decode


def claims_after(platforms, before=None):
    """Return the claims of a cluster with these pairs of kernel and architecture."""
    nodes = [
        decode(
            NODES,
            {
                "metadata": {"labels": {"kubernetes.io/arch": arch}},
                "status": {"nodeInfo": {"kernelVersion": kernel}},
            },
        )
        for kernel, arch in platforms
    ]
    existing = {
        name: decode(CLUSTER_CLAIMS, {"metadata": {"name": name}, "spec": {"value": value}})
        for name, value in (before or {}).items()
    }
    requests = (write.request for write in plan_claims(nodes, existing))
    return (before or {}) | {each.key.name: each.body["spec"]["value"] for each in requests}


def heard(claims):
    return read_claims(decode(MANAGED_CLUSTERS, {"metadata": {}, "status": cluster_status(claims)}))


def test_the_kernels_are_distinct_sorted_and_spelled_as_the_nodes_spell_them():
    claims = claims_after([("6.1+", "amd64"), ("5.4", "amd64"), ("5.4", "arm64"), ("", "amd64")])
    assert claims[labels.KERNELS_CLAIM] == "5.4\n6.1+"
    assert heard(claims).kernels == {"5.4": ("amd64", "arm64"), "6.1": ("amd64",)}


def test_a_go_spokes_architecture_is_read_from_its_kernels_names_where_they_state_one():
    claims = {labels.KERNELS_CLAIM: "5.14.0-427.el9.aarch64\r\n6.8.0-40-generic\n"}
    assert heard(claims).kernels == {"5.14.0-427.el9.aarch64": ("arm64",), "6.8.0-40-generic": ()}


def test_a_cluster_without_nodes_keeps_its_claims():
    before = claims_after([("6.1", "amd64")])
    assert claims_after([], before) == before


@pytest.mark.parametrize(("others", "kernels"), [(19, {"6.1": ()}), (18, {"6.1": ("amd64",)})])
def test_the_architectures_never_take_the_kernels_place_among_twenty_claims(others, kernels):
    claims = claims_after([("6.1", "amd64")]) | {f"a{number}": "x" for number in range(others)}
    assert heard(claims).kernels == kernels


_KERNELS = st.builds(
    lambda n, width: f"{n}".ljust(width, "x"), st.integers(0, 60), st.sampled_from([9, 64])
)
_PLATFORMS = st.sets(
    st.tuples(_KERNELS, st.sampled_from(["amd64", "arm64", "ppc64le"])), min_size=1, max_size=60
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(_PLATFORMS, _PLATFORMS)
def test_a_claim_fits_never_lies_and_never_drops_a_running_kernel(first, added):
    before = claims_after(first)
    after = claims_after(first | added, before)
    assert all(len(value) <= 1024 for value in after.values())
    claimed = heard(after)
    assert heard(before).kernels.keys() <= claimed.kernels.keys()
    assert claimed.full or claimed.kernels.keys() == {kernel for kernel, _ in first | added}
    for kernel, architectures in claimed.kernels.items():
        assert set(architectures) in (set(), {a for k, a in first | added if k == kernel})
