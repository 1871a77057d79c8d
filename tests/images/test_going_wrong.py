"""Mirrors, shared tags and failing writes, on the real control plane with simulated nodes."""

import json

from kmm import labels
from kmm.sandbox.nodes.podrun import RUNNING, Exit
from tests.harness import build
from tests.harness.waiting import eventually
from tests.images.support import (
    BUILD,
    IMAGE,
    REPOSITORY,
    SIGN,
    Jobs,
    add_keys,
    add_recipe,
    degraded_by,
    module,
    states,
)


def events(cluster):
    about_modules = (e for e in cluster.list("Event") if e["involvedObject"]["kind"] == "Module")
    return {event["reason"]: event["count"] for event in about_modules}


def test_a_mirror_that_lacks_an_image_gets_it_neither_built_nor_rebuilt(cluster):
    jobs, _ = Jobs(cluster), cluster.add_node()
    add_recipe(cluster)
    cluster.faults.push(IMAGE)
    with cluster.faults.fail_pull(f"{IMAGE}: not found", image=IMAGE):
        cluster.create(module(build=BUILD))
        # Once for the first pull, and once for the worker's.
        eventually(lambda: events(cluster).get("ImageNotPullable") == 2)
        assert (jobs.kinds, states(cluster)) == ([], {IMAGE: "Exists"})
    cluster.wait_ready()


def test_a_second_architecture_waits_for_a_tag_of_its_own(cluster):
    jobs, ran_on = Jobs(cluster), []
    jobs.outcome = lambda kind, pod: ran_on.append(pod.spec.node_name)
    add_recipe(cluster)
    amd, arm = cluster.add_node(), cluster.add_node(arch="arm64")
    cluster.faults.push(f"{REPOSITORY}:multi")
    cluster.create(module("multi", f"{REPOSITORY}:multi$TYPO", build=BUILD))
    cluster.create(module(build=BUILD))
    cluster.wait_ready("multi")
    assert "${TYPO} is not a known variable" in cluster.condition("Ready", "multi")["message"]
    eventually(lambda: cluster.is_ready(amd) and "put ${KMM_ARCH} in" in degraded_by(cluster))
    cluster.wait_quiet(1)
    assert (ran_on, cluster.key() in arm.loaded) == ([amd.name], False)

    cluster.edit(moduleLoader={"container": {"containerImage": f"{IMAGE}-$KMM_ARCH"}})
    eventually(lambda: arm.loaded.get(cluster.key()) == f"{IMAGE}-arm64")
    cluster.wait_ready()
    assert dict(zip(jobs.destinations, ran_on, strict=True)) == {
        IMAGE: amd.name,
        f"{IMAGE}-amd64": amd.name,
        f"{IMAGE}-arm64": arm.name,
    }


def test_each_step_is_one_event_and_one_log_line_without_the_proxys_password(idle_cluster):
    cluster, jobs = idle_cluster, Jobs(idle_cluster)
    cluster.manager.env["HTTP_PROXY"] = proxy = "http://me:hunter2@127.0.0.1:9"
    cluster.manager.start()
    add_recipe(cluster)
    add_keys(cluster)
    cluster.add_node()

    def edit_recipe(dockerfile):
        cluster.patch("ConfigMap", "recipe", {"data": {"dockerfile": dockerfile}})

    edit_recipe("ARG DTK_AUTO\nFROM ${DTK_AUTO}\n")
    cluster.create(module(build=BUILD, sign=SIGN))
    eventually(lambda: "DTK_AUTO; set it in build.buildArgs" in degraded_by(cluster))
    jobs.outcome = lambda kind, pod: Exit(1, f"cannot reach {proxy}")
    edit_recipe("FROM debian\n")
    eventually(lambda: proxy.replace("hunter2", "***") in degraded_by(cluster))
    jobs.outcome = lambda kind, pod: None
    edit_recipe("FROM scratch\n")
    cluster.wait_ready()

    expected = {"BuildCreated": 2, "BuildFailed": 1, "BuildSucceeded": 1}
    expected |= {"SignCreated": 1, "SignSucceeded": 1}
    eventually(lambda: expected.items() <= events(cluster).items())
    log = cluster.manager.log.read_text()
    lines = [json.loads(line) for line in log.splitlines()]
    made = [line for line in lines if line["event"] in ("build", "sign")]
    assert [line["event"] for line in made] == ["build", "build", "sign"]
    assert all((line["module"], line["image"]) == (str(cluster.key()), IMAGE) for line in made)
    assert "hunter2" not in log + json.dumps(cluster.list("Event"))


def test_a_build_pod_that_cannot_be_created_or_does_not_last_backs_off_and_shows(cluster):
    jobs, _ = Jobs(cluster), cluster.add_node()
    jobs.outcome = lambda kind, pod: RUNNING
    add_recipe(cluster)
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["pods"],
        "operations": ["CREATE"],
    }
    webhook = {
        "name": "down.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{cluster.plane.workspace.reserve_port()}"},
        "rules": [rule],
        "objectSelector": {"matchLabels": {labels.POD_TYPE: "build"}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kind = "ValidatingWebhookConfiguration"
    cluster.create({"kind": kind, "metadata": {"name": "down"}, "webhooks": [webhook]})
    try:
        cluster.create(module(build=BUILD))
        eventually(lambda: 'failed calling webhook "down.example.com"' in degraded_by(cluster))
    finally:
        cluster.delete(kind, "down")

    def delete_builds():
        for pod in cluster.pods(labels=labels.POD_TYPE):
            deleted.add(pod["metadata"]["uid"])
            cluster.delete("Pod", pod["metadata"]["name"], gracePeriodSeconds=0)
        return "does not last" in degraded_by(cluster)

    deleted = set()
    eventually(delete_builds)
    assert len(deleted) <= 6


def test_what_a_tag_holds_is_remembered_while_no_node_needs_it(cluster):
    jobs, node = Jobs(cluster), cluster.add_node()
    add_recipe(cluster)
    add_keys(cluster)
    cluster.create(module(build=BUILD))
    cluster.wait_ready()

    def deselect(node):
        cluster.label(node, dict.fromkeys(build.SELECTOR))
        eventually(lambda: not states(cluster))

    deselect(node)
    cluster.edit(moduleLoader={"container": {"sign": SIGN}})
    cluster.label(node, build.SELECTOR)
    eventually(lambda: cluster.is_ready(node))
    assert jobs.kinds == ["build", "build", "sign"]

    deselect(node)
    arm = cluster.add_node(arch="arm64")
    eventually(lambda: "put ${KMM_ARCH} in" in degraded_by(cluster))
    assert (jobs.kinds, arm.loaded) == (["build", "build", "sign"], {})
