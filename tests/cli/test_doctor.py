from kmm import __version__
from kmm.sandbox.manager import ACCOUNT, NAMESPACE
from tests.chart.rendering import render
from tests.harness import build
from tests.harness.waiting import eventually

ENFORCE = "pod-security.kubernetes.io/enforce"


def findings(admin, *arguments, code):
    found = admin.json("doctor", *arguments, code=code)["findings"]
    assert all(each.get("remedy") for each in found if each["result"] != "ok")
    return [(each["result"], each["subject"], each["detail"]) for each in found]


def assert_finds(found, *expected):
    """These are all that is not ok, each given by a part of its detail."""
    wrong = [(result, detail) for result, _, detail in found if result != "ok"]
    assert len(wrong) == len(expected), found
    for (result, detail), (wanted, part) in zip(wrong, expected, strict=True):
        assert (result, part in detail) == (wanted, True), found


def test_each_obstacle_is_named_until_it_is_mended(idle_cluster, admin):
    cluster, namespace = idle_cluster, idle_cluster.namespace
    cluster.add_node()
    assert_finds(findings(admin, code=3), ("fail", "no Deployment"))

    deployment = render()["Deployment", ACCOUNT]
    deployment["metadata"]["namespace"] = namespace
    cluster.create(deployment)  # Its ServiceAccount is in another namespace.
    eventually(lambda: "ReplicaFailure" in str(cluster.get("Deployment", ACCOUNT)["status"]))
    cluster.patch("Namespace", namespace, {"metadata": {"labels": {ENFORCE: "baseline"}}})
    system = {"osImage": "Talos (v1.11.0)", "kubeletVersion": "v1.34.3+k0s"}
    foreign = {"metadata": {"name": "foreign", "labels": build.SELECTOR}}
    cluster.create({"kind": "Node", **foreign, "status": {"nodeInfo": system}})
    spec = {"moduleLoader": build.loader(), "dra": build.dra(serviceAccountName="driver")}
    spec |= {"imageRepoSecret": {"name": "pull"}, "startupTaint": "example.com/new"}
    cluster.create(build.module(**spec))
    cluster.create({"kind": "Secret", "metadata": {"name": "pull"}})
    eventually(lambda: "PodSecurity" in admin("doctor", code=3).stdout)
    assert_finds(
        findings(admin, code=3),
        ("fail", "0 of 1 replicas are up; pods"),
        ("warn", "startupTaint example.com/new"),
        ("fail", "Talos"),
        ("warn", "k0s"),
        ("fail", 'ServiceAccount "driver", which does not exist'),
        ("warn", 'Secret "pull", whose type is Opaque'),
        ("fail", 'its worker is refused: violates PodSecurity "baseline:latest"'),
    )

    cluster.delete("Deployment", ACCOUNT)
    cluster.delete("Node", "foreign")
    cluster.patch("Namespace", namespace, {"metadata": {"labels": {ENFORCE: "privileged"}}})
    cluster.create({"kind": "ServiceAccount", "metadata": {"name": "driver"}})
    cluster.edit(imageRepoSecret=None)
    cluster.manager.config = {"leaderElection": {"enabled": True}}
    cluster.manager.start()
    cluster.wait_ready()
    found = findings(admin, code=0)
    assert [subject for _, subject, _ in found] == [
        *("Kubernetes", "Manager", "Admission"),
        f"{namespace}/gpu",
    ]
    assert_finds(found)
    assert not [pod for pod in cluster.pods() if "doctor" in pod["metadata"]["name"]]
    assert admin("status").stderr == ""

    unmapped = build.loader(kernelMappings=[{"literal": "1"}], modprobe={"moduleName": "nic"})
    cluster.create(build.module("nic", moduleLoader=unmapped))
    assert_finds(findings(admin, code=0), ("unknown", "its worker was not tried"))

    cluster.plane.kubectl("create", "quota", "full", "--hard=pods=0", "-n", namespace)
    cluster.plane.kubectl("wait", "--for=jsonpath={.status.used}", "quota/full", "-n", namespace)
    eventually(lambda: admin("doctor", code=3).stdout.count("exceeded quota: full") == 2)

    stranger = cluster.plane.user_kubeconfig("stranger", [])
    results = {result for result, _, _ in findings(admin, "--kubeconfig", stranger, code=0)[2:]}
    assert results == {"unknown"}

    cluster.manager.kill()
    for identity, named in (("pod_1_9.0.0", "9.0.0"), ("pod_1", "an earlier release")):
        holder = {"spec": {"holderIdentity": identity}}
        cluster.patch("Lease", "kmm.sigs.x-k8s.io", holder, NAMESPACE)
        assert f"kmm {__version__}, but the manager is {named}" in admin("status").stderr
