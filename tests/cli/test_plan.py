"""`kmm plan` against what the manager then does."""

import json

import yaml

from kmm import labels
from kmm.sandbox.nodes.fleet import KERNEL
from kmm.sandbox.nodes.podrun import Exit
from tests.harness import build
from tests.harness.waiting import eventually
from tests.images import support

NEXT = "registry.example.com/gpu-kmod:v2"
POLICY = {"strategy": "Rolling", "minReadySeconds": 0}


def gpu(image=build.IMAGE, spec=None, **policy):
    fields = {"moduleLoader": build.loader(image), "dra": build.dra()} | (spec or {})
    return build.module(upgradePolicy=POLICY | policy, **fields)


def plan(admin, *modules, code=0):
    stdin = yaml.safe_dump_all(modules)
    return admin.json("plan", "-f", "-", stdin=stdin, code=code)["modules"]


def column(module, *fields):
    return [tuple(node[field] for field in fields) for node in module["nodes"]]


def test_a_plan_changes_nothing_and_foretells_the_rollout(cluster, admin):
    guarded, busy, idle = cluster.add_nodes(3)
    above = build.module("net", moduleLoader=build.loader("registry.example.com/net:$KERNL"))
    above["spec"]["selector"] = {labels.ready(*cluster.key()): ""}
    above["spec"]["moduleLoader"]["container"]["containerImage"] += "1"
    first, second = plan(admin, gpu(), above)
    assert first["new"]
    assert column(first, "action", "turn", "heldBy") == [("Load", None, "")] * 3
    assert column(second, "action", "heldBy") == [("Load", "WaitingForDependency")] * 3
    assert "KERNL1" in second["warnings"][0]
    assert {image["presence"] for image in first["images"]} == {"Unchecked"}
    assert cluster.list("Module") == []

    cluster.create(gpu())
    cluster.wait_ready()
    cluster.create(build.claim_template())
    for name, node in (("guarded", guarded), ("busy", busy)):
        cluster.create(build.replica_set(name, node=node, claim="device"))
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    cluster.create({"kind": "PodDisruptionBudget", "metadata": {"name": "pdb"}, "spec": budget})
    eventually(
        lambda: [p["status"]["phase"] for p in cluster.pods(labels="app")] == ["Running"] * 2
    )
    same = admin("plan", "-f", "-", "--fail-on-change", stdin=json.dumps(gpu())).stdout
    assert "has the same spec" in same
    assert "Nodes: 3 unchanged." in same

    (upgrade,) = plan(admin, gpu(NEXT), code=3)
    order = [idle.name, guarded.name, busy.name]
    assert column(upgrade, "node", "action", "turn") == [
        (name, "Reload", turn) for turn, name in enumerate(order, 1)
    ]
    assert [[p["fate"] for p in pods] for (pods,) in column(upgrade, "pods")] == [
        [],
        ["Block"],
        ["Evict"],
    ]
    presence = {image["image"]: image["presence"] for image in upgrade["images"]}
    assert presence == {NEXT: "Unchecked", build.PLUGIN_IMAGE: "Exists"}
    text = admin("plan", "-f", "-", stdin=json.dumps(gpu(NEXT)), code=3).stdout
    assert f"Obstacle: the drain of {guarded.name} is blocked by" in text
    cluster.delete("PodDisruptionBudget", "pdb")
    admin("plan", "-f", "-", "--fail-on-change", stdin=json.dumps(gpu(NEXT)), code=4)

    (plugin,) = plan(admin, gpu(spec={"dra": build.dra(image="plugin:2")}))
    assert column(plugin, "action", "turn") == [("RestartPlugin", n) for n in (1, 2, 3)]
    (manual,) = plan(admin, gpu(NEXT, strategy="Manual"))
    assert column(manual, "action", "turn") == [("Reload", None)] * 3
    assert [pod["fate"] for (pods,) in column(manual, "pods") for pod in pods] == ["Wait"] * 2
    secret = {"imageRepoSecret": {"name": "pull"}}
    (obstacle,) = plan(admin, gpu(spec=secret), code=3)[0]["obstacles"]
    assert obstacle.startswith('imageRepoSecret names the Secret "pull", which does not exist')
    login = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "pull"}}
    login |= {"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": "{}"}}
    assert plan(admin, gpu(spec=secret), login)[0]["obstacles"] == []
    cluster.create(login)
    for strategy, action in (("Manual", "RestartPlugin"), ("Rolling", "None")):
        assert (
            column(plan(admin, gpu(spec=secret, strategy=strategy))[0], "action") == [(action,)] * 3
        )
    unmapped = {"moduleLoader": build.loader(kernelMappings=[{"literal": "1"}])}
    assert list(plan(admin, gpu(spec=unmapped), code=3)[0]["unmappedKernels"]) == [KERNEL]
    typo = {"selector": {"example.com/gpu": "ture"}}
    (held,) = plan(admin, gpu(spec=typo, maxRemovals=2), code=3)
    assert column(held, "action", "heldBy") == [("Unload", "RemovalHeld")] * 3
    (allowed,) = plan(admin, gpu(spec=typo, maxRemovals=3))
    assert column(allowed, "action", "heldBy") == [("Unload", "")] * 3
    versioned = json.dumps(gpu(spec={"moduleLoader": build.loader(version="2")}))
    assert "would be refused" in admin("plan", "-f", "-", stdin=versioned, code=1).stderr

    assert cluster.get("Module", "gpu")["metadata"]["generation"] == 1
    assert not [pod for pod in cluster.pods() if "deletionTimestamp" in pod["metadata"]]
    admin("rollout", "pause", "gpu")
    for spec in (typo, {"moduleLoader": build.loader(NEXT)}):
        assert column(plan(admin, gpu(spec=spec))[0], "heldBy") == [("Paused",)] * 3

    cluster.edit(moduleLoader=build.loader(NEXT), upgradePolicy={"paused": None})
    cluster.wait_ready(timeout=150)
    loads = (h for h in cluster.fleet.history() if (h.what, h.detail) == ("load", NEXT))
    assert [each.node for each in loads] == order


def test_a_failing_build_is_an_obstacle_until_the_file_changes_its_dockerfile(cluster, admin):
    def recipe(dockerfile, **metadata):
        header = {"apiVersion": "v1", "kind": "ConfigMap"}
        return header | {
            "metadata": {"name": "recipe"} | metadata,
            "data": {"dockerfile": dockerfile},
        }

    support.Jobs(cluster).outcome = lambda kind, pod: Exit(2, "gcc: not found")
    cluster.add_node()
    module = support.module(build=support.BUILD)
    broken, mended = recipe("FROM scratch\n"), recipe("FROM gcc\n")
    cluster.create(broken)
    cluster.create(module)
    eventually(lambda: "gcc: not found" in support.degraded_by(cluster))

    elsewhere = recipe("FROM gcc\n", namespace="default")
    for others in ([], [broken], [elsewhere], [mended, broken]):
        (obstacle,) = plan(admin, module, *others, code=3)[0]["obstacles"]
        assert "gcc: not found" in obstacle
    assert plan(admin, module, mended)[0]["obstacles"] == []
