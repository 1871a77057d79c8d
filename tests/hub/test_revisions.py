"""When a spec counts as proven, and how the hub stores that."""

import json
from pathlib import Path

import pytest

from tests.harness import build
from tests.hub import server
from tests.hub.manifests import K1, K2, K3, REPOSITORY, image, loader, progressive
from tests.hub.world import World

ANY_KERNEL = {"regexp": "^.+$"}


def modprobe(**fields):
    return {"moduleLoader": loader(modprobe={"moduleName": "gpu", **fields})}


def is_proven(world):
    return world.status.rollout.proven_revision == world.status.rollout.revision


def after_healthy_reports(edit):
    """Every cluster takes the edit and stays healthy, but none has upgraded a node."""
    mappings = [{"literal": K3, "containerImage": image("v0", K3)}, ANY_KERNEL]
    first = {"moduleLoader": loader(kernelMappings=mappings), "dra": build.dra()}
    world = World("ab", progressive(), **first).install()
    world.edit(**edit)
    return world.install()


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param({"tolerations": [{"key": "gpu", "operator": "Exists"}]}, id="a toleration"),
        pytest.param({"dra": {"deviceClasses": [{"name": "other"}]}}, id="a DeviceClass"),
        pytest.param(modprobe(args={"unload": ["-r"]}), id="unload arguments"),
        pytest.param(modprobe(dirName="/opt/"), id="another spelling of the folder"),
        pytest.param({"moduleLoader": loader(imagePullPolicy="Always")}, id="the pull policy"),
        pytest.param({"moduleLoader": loader(registryTLS={"insecure": True})}, id="TLS"),
        pytest.param(
            {"moduleLoader": loader(kernelMappings=[{"regexp": "generic$", "registryTLS": {}}])},
            id="another pattern for the same kernels",
        ),
        pytest.param({"moduleLoader": loader()}, id="dropping a kernel that nobody runs"),
        pytest.param(
            {"moduleLoader": build.loader(REPOSITORY + ":${KERNEL_VERSION}-v1")},
            id="another spelling of the image",
        ),
    ],
)
def test_an_edit_that_reloads_no_node_is_proven_by_a_healthy_cluster(edit):
    assert is_proven(after_healthy_reports(edit))


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param({"moduleLoader": loader("v2")}, id="the image"),
        pytest.param(modprobe(parameters=["a=1"]), id="a parameter"),
        pytest.param({"moduleLoader": loader(inTreeModulesToRemove=["a"])}, id="in-tree modules"),
        pytest.param({"moduleLoader": {"container": {"version": "2"}}}, id="the version"),
        pytest.param({"dra": build.dra(image="plugin:2")}, id="the plugin"),
        pytest.param({"moduleLoader": None}, id="dropping the loader"),
    ],
)
def test_an_edit_that_reloads_nodes_is_proven_only_by_an_upgraded_one(edit):
    assert not is_proven(after_healthy_reports(edit))


def test_the_others_follow_at_once_when_an_edit_that_reloads_no_node_has_passed():
    world = World("abc", progressive(maxConcurrency=2)).install()
    assert world.edit(**modprobe(args={"unload": ["-r"]})) == {"a"}
    assert world.report("a") == set("abc")


def test_the_kernel_of_a_cluster_that_has_lost_its_claim_still_needs_a_canary():
    world = World("a", progressive())
    world.join("b", K2)
    world.install().claim("b")
    mappings = [{"literal": K2, "containerImage": image("v2", K2)}, ANY_KERNEL]
    world.upgrade_to("v1", kernelMappings=mappings)
    assert not world.install().status.rollout.canary_passed


@pytest.mark.parametrize("text", ["a && b", "a < b > c", "a\u2028b", "ü"])
def test_a_spec_with_any_text_is_proven_and_its_revision_takes_a_patch(text):
    world = World("a", progressive(), dra=build.dra(container={"image": "a", "args": [text]}))
    assert is_proven(world.install())
    [name] = world.revisions
    server.patch(world.revisions, name, {"metadata": {"ownerReferences": None}})


def test_only_the_revisions_that_clusters_need_are_kept():
    world = World("ab", progressive()).install()
    for version in ("v2", "v3", "v1", "v4"):
        world.upgrade_to(version)
        world.report("a", ready=False)
    loaders = (each["data"]["moduleSpec"]["moduleLoader"] for each in world.revisions.values())
    assert sorted(each["container"]["containerImage"][-2:] for each in loaders) == ["v1", "v4"]


def stored_by_98b96e2(story):
    """Return a world with the objects that the hub of that release left behind."""
    world = World("", progressive())
    stored = json.loads((Path(__file__).parent / "stored_by_98b96e2.json").read_text())
    world.restore(stored[story])
    return world


@pytest.mark.parametrize("story", ["never marked", "in mid-rollout", "halted"])
def test_upgrading_the_hub_rewrites_no_spokes_module(story):
    world = stored_by_98b96e2(story)
    before = {name: server.plain(world.manifest(name)) for name in world.works}
    world.run()
    assert {name: world.manifest(name) for name in world.works} == before
    assert world.status.rollout.halted == (story == "halted")
    assert is_proven(world) == (story == "never marked")


def test_a_rollout_goes_on_after_an_upgrade_of_the_hub():
    world = stored_by_98b96e2("in mid-rollout")
    world.join("c")
    world.run()
    assert world.images("c") == {K1: image("v1")}
    for name in "abc":
        world.succeed(name)
    assert (world.having("v2"), is_proven(world), len(world.revisions)) == ("abc", True, 1)
