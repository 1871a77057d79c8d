"""What the chart puts in a cluster, seen from there."""

import json

import yaml

from kmm import labels
from kmm.api.images import MICS
from kmm.api.nmc import NMCS
from kmm.sandbox.manager import NAMESPACE, chart
from kmm.sandbox.nodes.fleet import KERNEL
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import wait_counts


def test_kubectl_get_shows_how_far_each_module_and_node_has_got(cluster):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    cluster.create(build.module("nic", moduleLoader=build.loader(modprobe={"moduleName": "nic"})))
    cluster.wait_ready()
    cluster.wait_ready("nic")
    wait_counts(cluster, "dra", 1, 1, 1)

    def row(*what):
        """Without the age."""
        table = cluster.plane.kubectl("get", *what, "-n", cluster.namespace, "--no-headers")
        return table.split()[:-1]

    reason = cluster.condition("Ready")["reason"]
    assert row("module", "gpu") == ["gpu", "True", "1", "1", "1", reason]
    name, kernel, *modules = row("nmc", str(node))
    assert (name, kernel, sorted(modules)) == (str(node), KERNEL, ["gpu", "gpu", "nic", "nic"])


def test_the_admission_policies_pass_the_type_check_against_the_crd(idle_cluster):
    def checked():
        policies = idle_cluster.list("ValidatingAdmissionPolicy")
        return [policy["status"]["typeChecking"] for policy in policies]

    assert eventually(checked) == [{}] * 4


def test_what_the_go_operator_wrote_is_kept_whole_and_decodes(idle_cluster):
    config = {
        "kernelVersion": KERNEL,
        "containerImage": build.IMAGE,
        "imagePullPolicy": "",
        "insecurePull": False,
        "modprobe": {"moduleName": "gpu", "dirName": "/opt", "args": {}},
    }
    entry = {"name": "gpu", "namespace": "a", "serviceAccountName": "", "config": config}
    image = {"image": build.IMAGE, "kernelVersion": KERNEL, "dirName": "/opt", "registryTLS": {}}
    images = {"images": [image], "imagePullPolicy": "", "imageRepoSecret": {"name": ""}}
    for resource, spec, status in [
        (NMCS, {"modules": [entry]}, {"modules": [entry | {"bootId": "1"}]}),
        (MICS, images, {"imagesStates": [{"image": build.IMAGE, "status": "NeedsBuilding"}]}),
    ]:
        idle_cluster.create({"kind": resource.kind, "metadata": {"name": "old"}, "spec": spec})
        stored = idle_cluster.patch(resource.kind, "old", {"status": status}, status=True)
        assert (stored["spec"], stored["status"]) == (spec, status)
        assert resource.decode(json.dumps(stored).encode()).status != resource.type(None).status


def test_the_manager_starts_on_a_node_with_all_our_taints_but_not_on_a_cordoned_one(idle_cluster):
    cluster, node = idle_cluster, idle_cluster.add_node()
    cluster.create(build.module(dra=build.dra(), startupTaint="example.com/present"))
    values = ["controller.startupTaints={example.com/coming}", "networkPolicy.enabled=true"]
    rendered = cluster.plane.helm(
        *("template", "kmm", chart(), "-n", NAMESPACE, "--dry-run=server", "--is-upgrade"),
        *(f"--set={each}" for each in [*values, "openshift.scc=true", "crds.enabled=false"]),
    )
    cluster.plane.kubectl("apply", "--dry-run=server", "-f-", stdin=rendered)
    objects = filter(None, yaml.load_all(rendered, yaml.CSafeLoader))
    (deployment,) = (each for each in objects if each["kind"] == "Deployment")
    ours = (labels.UPGRADING_TAINT, labels.QUARANTINE_TAINT)
    for key in (*ours, "example.com/present", "example.com/coming"):
        cluster.taint(node, key)
    cluster.cordon(node)
    cluster.create(
        build.pod("a", tolerations=deployment["spec"]["template"]["spec"]["tolerations"])
    )
    eventually(
        lambda: cluster.get("Pod", "a")["status"]["conditions"][0]["reason"] == "Unschedulable"
    )
    cluster.uncordon(node)
    eventually(lambda: cluster.get("Pod", "a")["spec"]["nodeName"] == node.name)
