"""A spoke tells its hub of its nodes' coming kernels, and the hub makes their images."""

from controllers.cluster_claims import plan_claims
from informers.writes import Delete
from kmm import labels
from kmm.api.core import NODES
from kmm.api.ocm import CLUSTER_CLAIMS
from kmm.rules.coming_kernels import KernelRecord, KernelState, Preparation
from kmm.rules.node.assignment import encode
from kmm.sandbox.ocm.agent import cluster_status
from tests.hub.manifests import K1, K2, progressive
from tests.hub.server import decode
from tests.hub.world import World

PREPARE = {"prepare": True}


def node(architecture, *coming):
    record = KernelRecord(tuple(Preparation(k, KernelState.WAITING_FOR_IMAGE) for k in coming))
    metadata = {
        "labels": {"kubernetes.io/arch": architecture},
        "annotations": {labels.coming_kernels("ns", "gpu"): encode(record)},
    }
    return decode(NODES, {"metadata": metadata, "status": {"nodeInfo": {"kernelVersion": K1}}})


def claims_of(*nodes):
    requests = (write.request for write in plan_claims(nodes, {}))
    return {each.key.name: each.body["spec"]["value"] for each in requests}


def test_the_claim_is_of_its_own_comes_last_and_goes_with_the_last_coming_kernel():
    claims = claims_of(node("amd64", K2), node("arm64", "7.0", K2))
    assert claims[labels.KERNELS_CLAIM] == K1
    assert claims[max(claims)] == f"{K2} amd64 arm64\n7.0 arm64"
    existing = {
        name: decode(CLUSTER_CLAIMS, {"metadata": {"name": name}, "spec": {"value": value}})
        for name, value in claims.items()
    }
    [write] = plan_claims([node("amd64"), node("arm64")], existing)
    assert write.request == Delete(CLUSTER_CLAIMS, existing[labels.COMING_KERNELS_CLAIM])


def test_the_field_reaches_every_cluster_at_once_and_is_no_revision():
    world = World("abc", progressive()).install()
    before = world.status.rollout
    assert world.edit(kernelUpdates=PREPARE) == set("abc")
    assert all(world.manifest(name)["spec"]["kernelUpdates"] == PREPARE for name in "abc")
    assert world.status.rollout == before


def test_the_hub_makes_a_coming_kernels_image_once_and_its_failure_fails_no_cluster():
    world = World("ab", progressive(), kernelUpdates=PREPARE).install()
    for name in "ab":
        world.clusters[name]["status"] = cluster_status(claims_of(node("amd64", K2)))
    assert world.run() == set()
    [image] = [each["image"] for each in world.wanted_images() if each["kernelVersion"] == K2]
    assert world.condition("ComingImagesReady").status == "True"

    world.image_states[image] = {"status": "DoesNotExist"}
    assert world.run() == set()
    lacking = world.condition("ComingImagesReady")
    assert (lacking.status, lacking.message) == (
        "False",
        f"2 clusters: a, b ({image} does not exist)",
    )
    assert world.condition("Ready").status == "True"

    world.upgrade_to("v2")
    assert world.having("v2") == "a"
    assert len([each for each in world.wanted_images() if each["kernelVersion"] == K2]) == 2
    world.edit(kernelUpdates=None)
    assert K2 not in {each["kernelVersion"] for each in world.wanted_images()}
    assert "ComingImagesReady" not in {each.type for each in world.status.conditions}
