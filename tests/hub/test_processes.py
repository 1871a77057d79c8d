"""The real hub and a real managed spoke, with a stand-in for OCM's agents between them."""

import json
import re
from functools import partial

import pytest
import urllib3
from click.testing import CliRunner

from informers.resource import Key
from kmm import labels
from kmm.api.hub import MANAGED_CLUSTER_MODULES
from kmm.cli.main import main
from kmm.rules.validation import hub_rules
from kmm.sandbox.hub import HUB_NAMESPACE
from kmm.sandbox.ocm import agent
from tests.admission.test_api_server import refusal
from tests.harness import build
from tests.harness.waiting import consistently, eventually
from tests.hub import cases
from tests.hub.manifests import BUILD, K1, K2, K3, SELECTOR, fleet, image, loader, progressive
from tests.hub.server import decode

QUICK = {"strategy": "Rolling", "minReadySeconds": 0, "progressDeadlineSeconds": 6}


@pytest.fixture(scope="module")
def nodes(both):
    return [both.nodes.add_node(name, K1, build.SELECTOR) for name in ("node-1", "node-2")]


def kmm(both, *arguments, code=0):
    env = {"KUBECONFIG": str(both.plane.kubeconfig)}
    result = CliRunner().invoke(main, ["hub", *arguments], env=env, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def happenings(both, what):
    return [each for each in both.nodes.history() if each.what == what]


def test_the_api_server_and_the_hub_give_the_same_verdicts(both):
    path = both.client.path(MANAGED_CLUSTER_MODULES)
    query = {"dryRun": "All", "fieldValidation": "Strict"}
    for name, (manifest, field) in cases.CASES.items():
        ask = partial(both.client.transport.request, "POST", path, query=query, body=manifest)
        if field is None:
            assert hub_rules.problems(MANAGED_CLUSTER_MODULES.decode(ask().data)) == [], name
        elif f'unknown field "{field}"' not in (said := refusal(ask)):
            # CEL cannot tell which item of a list made an expression fail.
            assert f"{field}: " in said or re.sub(r"\[\d+]", "[]", field) + ": " in said, name
            by_schema = "ValidatingAdmissionPolicy" not in said
            assert by_schema or hub_rules.problems(decode(MANAGED_CLUSTER_MODULES, manifest)), name


def test_the_namespace_cannot_move_under_progressive(both):
    both.create(fleet("moved", progressive(), selector={"example.com/selects": "nothing"}))
    move = {"spokeNamespace": "other"}
    assert "spec.spokeNamespace: cannot" in refusal(both.patch, "mcm", "moved", {"spec": move})
    both.patch("mcm", "moved", {"spec": {**move, "rolloutStrategy": None}})
    both.delete("mcm", "moved")


def test_without_ocm_both_programs_say_so_and_go_on_once_it_is_there(both, nodes):
    assert both.without_ocm["reason"] == "OCMNotInstalled"
    assert "install the hub of Open Cluster Management" in both.without_ocm["message"]
    assert "install the hub of Open Cluster Management" in both.hub.log.read_text()
    eventually(lambda: both.condition("Ready", "early")["reason"] == "NoClustersSelected")
    assert eventually(lambda: both.get("ClusterClaim", labels.KERNELS_CLAIM))["spec"] == {
        "value": K1
    }
    assert both.hub.running
    assert both.spoke.running
    assert both.get("Lease", "kmm-hub.sigs.x-k8s.io", HUB_NAMESPACE)


def test_a_managed_spoke_builds_nothing_itself(both, nodes):
    both.nodes.faults.missing_image("*:own")
    manifest = build.module(
        "own", moduleLoader=build.loader("registry.example.com/a:own", build=BUILD)
    )
    both.create(
        {"kind": "ConfigMap", "metadata": {"name": "dockerfile"}, "data": {"dockerfile": "FROM a"}}
    )
    both.create(manifest)
    eventually(
        lambda: both.get("mic", "own")["status"]["imagesStates"][0]["status"] == "DoesNotExist"
    )
    assert both.list("Pod", labels=labels.RESOURCE_TYPE) == []
    both.delete("Module", "own")


def test_the_life_of_a_managed_cluster_module(both, nodes):
    gpu, faults = Key("default", "gpu"), both.nodes.faults

    def edit(version, **container):
        change = {"moduleSpec": {"moduleLoader": loader(version, **container)}}
        both.patch("mcm", "gpu", {"spec": change})

    def states():
        [report] = json.loads(kmm(both, "status", "gpu", "-o", "json"))["managedClusterModules"]
        return {row["cluster"]: row["state"] for row in report["clusters"]}

    def mapped_on(cluster):
        [module] = both.get("ManifestWork", "gpu", cluster)["spec"]["workload"]["manifests"]
        mappings = module["spec"]["moduleLoader"]["container"]["kernelMappings"]
        return [each["containerImage"] for each in mappings]

    # The hub builds the image once for two clusters. The second has no agent, and never reports.
    agent.register(both.client, "mute", SELECTOR, {labels.KERNELS_CLAIM: K1})
    faults.missing_image("*-v1")
    metadata = {"name": "dockerfile", "namespace": HUB_NAMESPACE}
    both.create({"kind": "ConfigMap", "metadata": metadata, "data": {"dockerfile": "FROM a"}})
    how = BUILD | {"buildArgs": [{"name": "STEPS", "value": "make && make install < /dev/null"}]}
    spec = {"moduleLoader": loader(build=how), "upgradePolicy": QUICK}
    both.create(fleet(strategy=progressive(), namespace="default", **spec))
    eventually(lambda: states() == {"local": "Ready", "mute": "Applying"})
    assert [node.loaded[gpu] for node in nodes] == [image("v1")] * 2
    assert [each.detail for each in happenings(both, "push")] == [image("v1")]
    eventually(lambda: both.get("mcm", "gpu")["status"]["numberApplied"] == 1)
    assert both.get("mcm", "gpu")["status"]["numberDesired"] == 2
    eventually(lambda: both.get("mcm", "gpu")["status"]["rollout"]["provenRevision"])
    exists = [{"image": image("v1"), "status": "Exists"}]
    for name in ("gpu-local", "gpu-mute"):
        eventually(lambda: both.get("mic", name, HUB_NAMESPACE)["status"]["imagesStates"] == exists)  # noqa: B023
    metrics = partial(urllib3.request, "GET", f"http://{both.hub.metrics_address}/metrics")
    eventually(lambda: b'kmm_hub_clusters{name="gpu",state="Ready"} 1.0' in metrics().data)

    # A bad driver costs one node, and halts the fleet until a retry.
    broken = faults.fail_load("Exec format error", image="*-v2")
    assert "nothing to retry" in kmm(both, "retry", "gpu", code=1)
    edit("v2")
    eventually(lambda: both.condition("Degraded", "gpu")["reason"] == "RolloutFailed")
    assert "Exec format error" in both.condition("Degraded", "gpu")["message"]
    eventually(lambda: [node.loaded.get(gpu) for node in nodes] == [image("v1")] * 2)
    assert len({each.node for each in happenings(both, "unload")}) == 1
    assert "Halted: " in kmm(both, "status")

    # A new kernel in the failed cluster gets a driver, and the bad one is not tried again.
    failures, unloads = (len(happenings(both, what)) for what in ("load-failed", "unload"))
    nodes[1].reboot(K2)
    eventually(lambda: image("v1", K2) in faults.pushed)
    eventually(lambda: nodes[1].loaded[gpu] == image("v1", K2))
    consistently(lambda: both.get("mcm", "gpu")["status"]["rollout"]["halted"])
    assert [len(happenings(both, what)) for what in ("load-failed", "unload")] == [
        failures,
        unloads,
    ]
    assert mapped_on("mute") == [image("v1")]

    broken.lift()
    assert kmm(both, "pause", "gpu") == "gpu paused\n"
    assert kmm(both, "retry", "gpu") == "gpu tries local again once resumed\n"
    eventually(lambda: both.get("Module", "gpu")["spec"]["upgradePolicy"]["paused"])
    kmm(both, "resume", "mcm/gpu")
    eventually(lambda: mapped_on("mute") == [image("v2")])
    assert [node.loaded[gpu] for node in nodes] == [image("v2"), image("v2", K2)]

    # With the hub stopped, a new kernel still gets its driver, and the hub's edit reloads nothing.
    both.delete("ManagedCluster", "mute")
    eventually(lambda: not both.get("ManifestWork", "gpu", "mute"))
    assert both.hub.stop() == 0
    assert "nobody holds the Lease" in kmm(both, "status")
    unloads = len(happenings(both, "unload"))
    nodes[1].reboot(K3)
    eventually(lambda: nodes[1].loaded[gpu] == image("v2", K3))
    both.hub.start()
    eventually(lambda: mapped_on("local") == [image("v2", K3), image("v2")])
    eventually(
        lambda: (
            states() == {"local": "Ready"} and both.condition("Ready", "gpu")["status"] == "True"
        )
    )
    assert len(happenings(both, "unload")) == unloads

    both.delete("mcm", "gpu")
    eventually(lambda: not any(gpu in node.loaded for node in nodes))
    eventually(lambda: not both.list("mic", HUB_NAMESPACE) and not both.list("ManifestWork", ""))


def test_the_hub_builds_for_a_kernel_that_a_spokes_node_has_installed(both, nodes):
    coming, node, faults = "7.1.0-1-generic", nodes[0], both.nodes.faults
    built = image("v4", coming)
    metadata = {"name": "recipe", "namespace": HUB_NAMESPACE}
    both.create({"kind": "ConfigMap", "metadata": metadata, "data": {"dockerfile": "FROM a"}})
    faults.missing_image(built)
    how = loader("v4", build={"dockerfileConfigMap": {"name": "recipe"}})
    both.create(
        fleet("fpga", namespace="default", moduleLoader=how, kernelUpdates={"prepare": True})
    )
    eventually(lambda: both.condition("Ready", "fpga")["reason"] == "AllClustersReady")

    node.install_kernel(coming)
    eventually(lambda: built in node.pulled)
    assert [each.detail for each in happenings(both, "push")].count(built) == 1
    assert (
        both.get("ClusterClaim", labels.COMING_KERNELS_CLAIM)["spec"]["value"] == f"{coming} amd64"
    )
    node.install_kernel("")
    both.delete("mcm", "fpga")
    eventually(lambda: not both.get("ClusterClaim", labels.COMING_KERNELS_CLAIM))
    eventually(lambda: not both.get("Module", "fpga"))


def test_only_a_deliberate_removal_takes_the_module(both, nodes):
    manifest = fleet("nic", namespace="default", moduleLoader=loader("v3"))

    def serving_module():
        eventually(lambda: both.condition("Ready", "nic")["reason"] == "AllClustersReady")
        return both.get("Module", "nic")["metadata"]["uid"]

    def select(selector):
        both.patch("mcm", "nic", {"spec": {"selector": selector}})

    both.create(manifest)
    first = serving_module()

    # The hub loses its ManifestWork, and then the ManagedClusterModule is deleted on its own.
    lost = both.get("ManifestWork", "nic", "local")["metadata"]["uid"]
    both.delete("ManifestWork", "nic", "local")
    eventually(lambda: both.get("ManifestWork", "nic", "local")["metadata"]["uid"] != lost)
    both.plane.kubectl("delete", "mcm", "nic", "--cascade=orphan")
    both.create(manifest)
    assert serving_module() == first

    assert "nothing to approve" in kmm(both, "approve", "nic", code=1)
    select(dict.fromkeys(SELECTOR, "gpsu"))
    eventually(lambda: both.condition("Degraded", "nic")["reason"] == "RemovalHeld")
    consistently(lambda: "deletionTimestamp" not in both.get("Module", "nic")["metadata"])
    assert kmm(both, "approve", "nic") == "nic is removed from local\n"
    eventually(lambda: not both.get("Module", "nic"))

    select(SELECTOR)
    assert serving_module() != first
    both.plane.kubectl("delete", "mcm", "nic", "--cascade=foreground")
    eventually(lambda: not both.get("Module", "nic") and not both.list("ManifestWork", ""))
