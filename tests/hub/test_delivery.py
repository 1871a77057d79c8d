"""The Module that a cluster gets, and how it follows the cluster's kernels."""

import json

import pytest

from kmm import labels
from kmm.api.module import MODULES
from kmm.api.ocm import MANAGED_CLUSTERS
from kmm.rules.hub import image_configs
from kmm.rules.images.kernels import resolve
from tests.harness import build
from tests.hub.manifests import BUILD, K1, K2, K3, REPOSITORY, image, loader, progressive
from tests.hub.server import decode, plain
from tests.hub.world import World

MISSING = {"status": "DoesNotExist"}
BUILDING = {"status": "NeedsBuilding"}
BY_ARCHITECTURE = build.loader(REPOSITORY + ":${KMM_ARCH}", build=BUILD)
either_strategy = pytest.mark.parametrize(
    "strategy", [None, progressive()], ids=["All", "Progressive"]
)


def spoke_resolves(world, name, kernel, architecture="amd64"):
    module = decode(MODULES, world.manifest(name))
    found = resolve(module.metadata.key, module.spec.module_loader.container, kernel, architecture)
    return found and found.image.image


def test_a_manifest_work_is_what_the_go_hub_writes():
    sign = {"keySecret": {"name": "k"}, "certSecret": {"name": "c"}, "filesToSign": ["/opt/a.ko"]}
    mappings = [{"regexp": "generic$", "inTreeModulesToRemove": ["nouveau"], "sign": sign}]
    template = REPOSITORY + ":$MOD_NAMESPACE-$MOD_NAME-$KERNEL_XYZ"
    world = World("", moduleLoader=build.loader(template, build=BUILD, kernelMappings=mappings))
    world.join("a", K1 + "+", K3)
    world.run()

    expanded = f"{REPOSITORY}:drivers-gpu-6.8.0"
    work, module = world.works["a"], world.manifest("a")
    assert world.container("a")["kernelMappings"] == [
        {"literal": K1, "containerImage": expanded, "inTreeModulesToRemove": ["nouveau"]}
    ]
    assert [each["image"] for each in world.wanted_images()] == [expanded]
    assert '"build"' not in json.dumps(module)
    assert '"sign"' not in json.dumps(module)
    assert (module["metadata"]["namespace"], module["metadata"]["name"]) == ("drivers", "gpu")
    assert work["metadata"]["labels"] == {"kmm.node.kubernetes.io/managedclustermodule.name": "gpu"}
    assert work["metadata"]["ownerReferences"][0]["kind"] == "ManagedClusterModule"
    [config] = work["spec"]["manifestConfigs"]
    assert {(p["name"], p["path"]) for p in config["feedbackRules"][0]["jsonPaths"]} == {
        (f"{part}.{count}Number", f".status.{part}.{count}Number")
        for part in ("moduleLoader", "devicePlugin", "dra")
        for count in ("nodesMatchingSelector", "desired", "available")
    }


def test_a_module_with_no_loader_is_delivered_as_it_is():
    world = World("a", moduleLoader=None, dra=build.dra()).install()
    assert world.manifest("a")["spec"] == world.fleet["spec"]["moduleSpec"]
    assert world.configs == {}


@pytest.mark.parametrize("policy", [{}, {"strategy": "Manual"}, {"strategy": "OnReboot"}])
def test_a_spoke_reads_the_upgrade_policy_that_the_user_wrote(policy):
    world = World("a", upgradePolicy=policy).install()
    sent = decode(MODULES, world.manifest("a")).spec.upgrade_policy
    assert sent == world.view().fleet.spec.module_spec.upgrade_policy
    assert world.manifest("a")["spec"]["upgradePolicy"] == policy


def test_a_cluster_with_no_claim_or_no_mapped_kernel_gets_nothing_and_is_named():
    world = World("ab", moduleLoader=loader(kernelMappings=[{"literal": K2}]))
    world.claim("a")
    world.run()
    assert world.works == {}
    assert (world.state("a"), world.state("b")) == ("NoKernelClaim", "NoKernelMapping")
    assert f"b (no kernel mapping matches {K1})" in world.condition("Degraded").message


def test_clusters_with_one_kernel_share_its_image():
    world = World("abc", moduleLoader=loader(build=BUILD))
    world.join("d", K1, K2, architectures="")
    world.run()
    wanted = [(each["image"], each.get("architecture")) for each in world.wanted_images()]
    assert wanted == [(image("v1"), "amd64"), (image("v1", K2), None)]


@either_strategy
def test_a_missing_image_holds_back_no_other_kernel(strategy):
    world = World("", strategy)
    world.join("a", K1, K2)
    world.image_states = {image("v1", K2): MISSING, image("v2", K2): MISSING}
    world.install()
    assert world.images("a") == {K1: image("v1")}
    assert spoke_resolves(world, "a", K2) is None
    assert f"{image('v1', K2)} does not exist" in world.condition("Degraded").message

    del world.image_states[image("v1", K2)]
    world.install().upgrade_to("v2")
    assert world.images("a") == {K1: image("v2"), K2: image("v1", K2)}
    world.succeed("a")
    world.image_states = {}
    world.run()
    assert world.images("a") == {K1: image("v2"), K2: image("v2", K2)}


def test_a_kernel_whose_image_is_being_built_is_a_wait_and_no_failure():
    world = World("", moduleLoader=loader(build=BUILD))
    world.join("a", K1, K2)
    world.image_states = {image("v1", K2): BUILDING}
    world.run()
    world.report("a", degraded="NoKernelMapping")
    assert (world.state("a"), world.condition("Degraded").status) == ("WaitingForImage", "False")


def test_an_old_image_is_never_combined_with_new_parameters():
    world = World("")
    world.join("a", K1, K2)
    world.install().image_states = {image("v2", K2): MISSING}
    assert world.upgrade_to("v2", modprobe={"moduleName": "gpu", "parameters": ["new=1"]}) == set()
    assert world.state("a") == "ImageFailed"


@pytest.mark.parametrize(
    ("container", "state", "architectures", "delivered"),
    [
        pytest.param({}, {}, "* amd64", False, id="the hub is still looking"),
        pytest.param({}, {"message": "refused"}, "* amd64", True, id="the hub cannot ask"),
        pytest.param({}, MISSING, "* arm64", True, id="the hub has no node of its architecture"),
        pytest.param({"imagePullPolicy": "Never"}, MISSING, "", True, id="it is on the nodes only"),
        pytest.param({"build": BUILD}, BUILDING, "* arm64", False, id="it is being built"),
        pytest.param({"build": BUILD}, {"message": "failed"}, "", False, id="its build fails"),
    ],
)
def test_which_images_are_handed_out(container, state, architectures, delivered):
    world = World("", moduleLoader=loader(**container))
    world.join("a", architectures=architectures)
    world.image_states = {image("v1"): state}
    world.run()
    assert ("a" in world.works) == delivered


@either_strategy
def test_a_new_kernel_is_served_before_the_hub_hears_of_it_and_by_the_same_image_after(strategy):
    world = World("ab", strategy).install()
    assert spoke_resolves(world, "a", K2) == image("v1", K2)

    world.claim("a", K1, K2)
    world.image_states = {image("v1", K2): {}}
    assert world.run() == set()
    world.image_states = {}
    assert world.run() == {"a"}
    assert world.images("a") == {K1: image("v1"), K2: image("v1", K2)}
    world.claim("a", K2)
    world.run()
    assert world.images("a") == {K2: image("v1", K2)}


@either_strategy
@pytest.mark.parametrize(
    "kernels",
    [(), ("unmapped",), [f"{number:040}-generic" for number in range(20)]],
    ids=["lost", "with no mapped kernel", "full"],
)
def test_a_claim_takes_no_mapping_away_when_it_is(strategy, kernels):
    mappings = [{"regexp": "generic$"}]
    world = World("a", strategy, moduleLoader=loader(kernelMappings=mappings)).install()
    world.claim("a", *kernels)
    world.run()
    assert world.images("a")[K1] == image("v1")
    world.upgrade_to("v2", kernelMappings=mappings)
    assert K1 in world.images("a")


@either_strategy
def test_an_image_follows_the_architectures_of_its_kernel(strategy):
    world = World("a", strategy, moduleLoader=BY_ARCHITECTURE).install()
    assert world.images("a") == {K1: f"{REPOSITORY}:amd64"}

    world.claim("a", K1, architectures=f"{K1} amd64 arm64")
    world.run()
    assert [each["architecture"] for each in world.wanted_images()] == ["amd64", "arm64"]
    assert spoke_resolves(world, "a", K1, "arm64") == f"{REPOSITORY}:arm64"
    assert spoke_resolves(world, "a", K1, "amd64") == f"{REPOSITORY}:amd64"
    assert labels.FLEET_TURN not in world.works["a"]["metadata"]["annotations"]

    world.claim("a", K1, architectures="")
    assert world.run() == set()


def test_an_image_whose_architecture_the_hub_cannot_tell_is_named():
    world = World("", moduleLoader=BY_ARCHITECTURE)
    world.join("go", architectures="")
    world.run()
    assert (world.works, world.wanted_images()) == ({}, [])
    assert REPOSITORY + ":${KMM_ARCH}" in world.condition("Degraded").message

    world.upgrade_to("v2")
    world.install()
    assert world.condition("Ready").status == "True"
    assert f"ArchitectureAssumed: 1 cluster: go ({image('v2')}" in world.condition("Ready").message


@either_strategy
def test_the_go_hubs_manifest_work_is_taken_over_without_a_change_of_driver(strategy):
    world = World("a", strategy).install()
    world.revisions, world.configs = {}, {}
    work = world.works["a"]
    del work["metadata"]["annotations"], work["metadata"]["ownerReferences"]
    del world.manifest("a")["metadata"]["annotations"]
    del world.container("a")["fallbackKernelMappings"]
    world.image_states = {image("v1"): {}}
    world.run()
    assert world.images("a") == {K1: image("v1")}
    assert work["metadata"]["ownerReferences"][0]["uid"] == world.fleet["metadata"]["uid"]


def test_each_cluster_has_a_config_that_shows_its_share_of_the_images():
    world = World("a", moduleLoader=loader(build=BUILD))
    world.join("b", K2)
    world.image_states = {image("v1", K2): BUILDING}
    world.run()
    view = world.view()

    def plan(clusters, existing):
        selected = [decode(MANAGED_CLUSTERS, world.clusters[name]) for name in clusters]
        writes = image_configs.plan_per_cluster(view.fleet, "hub", selected, view.images, existing)
        return {write.request.key.name: write.request for write in writes}

    created = plan("ab", [])
    assert [each.image for each in created["gpu-b"].body["spec"].images] == [image("v1", K2)]
    existing = [decode(each.resource, plain(each.body)) for each in created.values()]
    later = plan("b", existing)
    assert type(later["gpu-a"]).__name__ == "Delete"
    [state] = later["gpu-b"].body["status"]["imagesStates"]
    assert (state.image, state.status) == (image("v1", K2), "NeedsBuilding")
