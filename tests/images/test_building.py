"""Building and signing, on the real control plane. Nodes, registry and builder are simulated."""

import json

import pytest

from kmm import labels
from kmm.sandbox.nodes.fleet import KERNEL
from kmm.sandbox.nodes.podrun import RUNNING, Exit
from tests.harness import build
from tests.harness.waiting import eventually
from tests.images.support import (
    BUILD,
    IMAGE,
    KEY,
    REPOSITORY,
    SIGN,
    Jobs,
    add_keys,
    add_recipe,
    degraded_by,
    image_pods,
    module,
    states,
)


@pytest.fixture
def jobs(idle_cluster):
    return Jobs(idle_cluster)


def image_writes(cluster):
    def about_images(target):
        return target.resource == "moduleimagesconfigs" or "gpu-pull-" in (target.name or "")

    return [write for write in cluster.wait_quiet() if about_images(write.target)]


def test_an_image_is_made_once_for_all_nodes_and_modules_and_other_kernels_do_not_wait(
    cluster, jobs
):
    add_recipe(cluster)
    add_keys(cluster)
    nodes, lucky = cluster.add_nodes(2), cluster.add_node(kernel="6.9.0")
    cluster.faults.push(f"{REPOSITORY}:6.9.0")
    jobs.outcome = lambda kind, pod: RUNNING
    for name in ("gpu", "twin"):
        cluster.create(module(name, build=BUILD, sign=SIGN))
    eventually(lambda: jobs.kinds and cluster.is_ready(lucky) and cluster.is_ready(lucky, "twin"))
    assert not any(node.loaded for node in nodes)

    jobs.outcome = lambda kind, pod: RUNNING if kind == "sign" else None
    eventually(lambda: "sign" in jobs.kinds)
    assert IMAGE not in cluster.faults.pushed
    visible = [cluster.list(kind) for kind in ("Pod", "mic", "Module", "Event")]
    assert KEY not in json.dumps(visible) + cluster.manager.log.read_text()

    jobs.outcome = lambda kind, pod: None
    cluster.wait_ready()
    cluster.wait_ready("twin")
    assert jobs.kinds == ["build", "sign"]
    assert jobs.destinations[1] == IMAGE
    eventually(lambda: not image_pods(cluster))

    settled = image_writes(cluster)
    cluster.manager.restart()
    joining = cluster.add_node()
    eventually(lambda: cluster.is_ready(joining))
    assert image_writes(cluster) == settled


def test_each_missing_input_is_named_and_work_goes_on_when_it_appears(cluster, jobs):
    cluster.add_node()
    cluster.create(module(build={**BUILD, "secrets": [{"name": "a.token"}, {}]}, sign=SIGN))
    eventually(lambda: 'ConfigMap "recipe" does not exist' in degraded_by(cluster))
    for name in ("a.token", "signing", ""):
        assert f'Secret "{name}" does not exist' in degraded_by(cluster)

    cluster.edit(moduleLoader={"container": {"build": {"secrets": [{"name": "a.token"}]}}})
    cluster.create({"kind": "ConfigMap", "metadata": {"name": "recipe"}, "data": {"other": "x"}})
    for name in ("a.token", "signing"):
        cluster.create({"kind": "Secret", "metadata": {"name": name}, "stringData": {"key": KEY}})
    lacking = 'ConfigMap "recipe" has no key "dockerfile"; Secret "signing" has no key "cert")'
    eventually(lambda: degraded_by(cluster).endswith(lacking))
    assert jobs.kinds == []

    cluster.patch("ConfigMap", "recipe", {"data": {"dockerfile": "FROM scratch"}})
    cluster.patch("Secret", "signing", {"stringData": {"cert": "x"}})
    cluster.wait_ready()


def test_a_failed_build_shows_its_log_and_only_an_edit_cuts_its_back_off_short(cluster, jobs):
    add_recipe(cluster)
    cluster.add_node()
    log = "noise\n" * 300 + "\x1b[31mgpu.c:7: error: unknown type\x1b[0m\n"
    jobs.outcome = lambda kind, pod: Exit(2, log)
    cluster.create(module(build=BUILD))
    eventually(lambda: degraded_by(cluster).endswith("noise gpu.c:7: error: unknown type)"))
    eventually(lambda: cluster.get("mic", "gpu")["status"]["imagesStates"][0]["retries"])
    assert "unknown type" in degraded_by(cluster)

    # From here on, the back-off is longer than the test waits.
    def wait_long():
        change = {"op": "add", "path": "/status/imagesStates/0/retries", "value": 9}
        cluster.patch("mic", "gpu", [change], status=True)
        cluster.wait_quiet(1)

    eventually(lambda: len(jobs.kinds) >= 2)
    wait_long()
    jobs.outcome = lambda kind, pod: Exit(2, "undefined symbol")
    cluster.patch("ConfigMap", "recipe", {"data": {"dockerfile": "FROM scratch\n# mended\n"}})
    eventually(lambda: "undefined symbol" in degraded_by(cluster))

    wait_long()
    jobs.outcome = lambda kind, pod: None
    cluster.edit(moduleLoader={"container": {"build": {"buildArgs": [{"name": "MENDED"}]}}})
    cluster.wait_ready()


def test_a_registry_that_cannot_be_asked_causes_no_build_nor_does_a_reboot_end_one(cluster, jobs):
    add_recipe(cluster)
    node = cluster.add_node()
    jobs.outcome = lambda kind, pod: RUNNING
    with cluster.faults.fail_pull("dial tcp: i/o timeout", image=IMAGE):
        cluster.create(module(build=BUILD))
        eventually(lambda: "could not ask the registry" in degraded_by(cluster))
        assert "i/o timeout" in degraded_by(cluster)
        assert (jobs.kinds, states(cluster)) == ([], {IMAGE: None})
    eventually(lambda: jobs.kinds and not degraded_by(cluster))

    node.reboot()
    jobs.outcome = lambda kind, pod: None
    cluster.wait_ready()
    assert jobs.kinds == ["build", "build"]


def test_a_built_image_is_made_again_once_for_sign_for_a_loss_and_for_the_trigger(
    idle_cluster, jobs
):
    cluster = idle_cluster
    cluster.manager.config = {"job": {"gcDelay": "1h"}}
    cluster.manager.start()
    add_recipe(cluster)
    add_keys(cluster)
    cluster.add_node()
    cluster.create(module(build=BUILD))
    cluster.wait_ready()

    def settles_after(count):
        eventually(lambda: len(jobs.kinds) >= count and states(cluster) == {IMAGE: "Exists"})
        cluster.wait_ready()
        cluster.wait_quiet(1)
        assert jobs.kinds == ["build", *["build", "sign"] * (count // 2)]

    cluster.edit(moduleLoader={"container": {"sign": SIGN}})
    settles_after(3)

    # The first node's copy must fool nobody, nor must the Pods that are kept for their logs.
    cluster.faults.missing_image(IMAGE)
    joining = cluster.add_node()
    settles_after(5)
    eventually(lambda: cluster.is_ready(joining))

    cluster.faults.missing_image(IMAGE)
    cluster.edit(imageRebuildTriggerGeneration=1)
    settles_after(7)
    eventually(lambda: cluster.get("Module", "gpu")["status"]["imageRebuildTriggerGeneration"] == 1)
    assert len(image_pods(cluster)) == 7

    cluster.delete("Module", "gpu")
    eventually(lambda: cluster.get("Module", "gpu") is None)
    assert cluster.pods() == []


def test_an_unsigned_image_that_no_node_has_needed_yet_does_not_pass_for_signed(cluster, jobs):
    add_recipe(cluster)
    add_keys(cluster)
    cluster.add_node()
    cluster.create(module(build=BUILD))
    cluster.wait_ready()
    from_a_preflight = f"{REPOSITORY}:6.9.0_rt"
    cluster.faults.push(from_a_preflight)
    cluster.edit(moduleLoader={"container": {"sign": SIGN}})
    eventually(lambda: "sign" in jobs.kinds and states(cluster) == {IMAGE: "Exists"})

    def join_and_leave():
        joining = cluster.add_node(kernel="6.9.0+rt")
        eventually(lambda: cluster.is_ready(joining))
        assert jobs.kinds == ["build", *["build", "sign"] * 2]
        assert jobs.destinations[-1] == from_a_preflight
        joining.delete()
        eventually(lambda: states(cluster) == {IMAGE: "Exists"})

    join_and_leave()
    join_and_leave()


def test_a_build_on_a_node_that_is_down_holds_up_no_deletion(cluster, jobs):
    add_recipe(cluster)
    cluster.add_node()
    builder = cluster.add_node(selected=False, labels={"builder": "yes"})
    jobs.outcome = lambda kind, pod: RUNNING
    cluster.create(module(build={**BUILD, "selector": {"builder": "yes"}}))
    eventually(lambda: jobs.kinds)
    builder.down()
    eventually(lambda: f"its node {builder} is down" in degraded_by(cluster))
    cluster.delete("Module", "gpu")
    eventually(lambda: not (cluster.get("Module", "gpu") or cluster.get("mic", "gpu")))
    assert cluster.pods() == []


def test_the_go_operators_configs_and_pods_are_taken_over(idle_cluster, jobs):
    cluster = idle_cluster
    add_recipe(cluster)
    add_keys(cluster)
    cluster.add_node()

    def owned_by(obj):
        names = {"name": obj["metadata"]["name"], "uid": obj["metadata"]["uid"]}
        types = {"apiVersion": obj["apiVersion"], "kind": obj["kind"]}
        return {"ownerReferences": [{**names, **types, "controller": True}]}

    def left_behind(name, status, **how):
        image = f"{REPOSITORY}:{name}"
        owner = cluster.create(module(name, image, **how))
        entry = {"image": image, "kernelVersion": KERNEL, "dirName": "/opt", **how}
        spec = {"images": [entry, entry], "pushBuiltImage": True, "imagePullPolicy": "IfNotPresent"}
        metadata = {"name": name, **owned_by(owner)}
        mic = cluster.create({"kind": "ModuleImagesConfig", "metadata": metadata, "spec": spec})
        found = {"imagesStates": [{"image": image, "status": status}]}
        cluster.patch("mic", name, {"status": found}, status=True)
        return mic

    def job(name):
        pod = build.pod(f"{name}-build-go", restartPolicy="Never")
        pod["spec"]["containers"][0]["args"] = ["--destination", f"{REPOSITORY}:{name}"]
        pod["metadata"]["finalizers"] = [labels.GC_DELAY_FINALIZER, labels.JOB_EVENT_FINALIZER]
        pod["metadata"]["labels"] = {
            labels.MODULE_NAME: name,
            labels.RESOURCE_TYPE: "BuildImage",
            labels.TARGET_KERNEL: KERNEL,
        }
        cluster.create(pod)

    sign = {**SIGN, "filesToSign": ["/opt/gpu.ko"]}
    settled = left_behind("settled", "Exists", build=BUILD)
    left_behind("building", "NeedsBuilding", build=BUILD)
    left_behind("unsigned", "NeedsSigning", build=BUILD, sign=sign)
    cluster.faults.push(f"{REPOSITORY}:settled")
    cluster.faults.push(f"{REPOSITORY}:unsigned")
    jobs.outcome = lambda kind, pod: RUNNING if pod.metadata.name.endswith("-go") else None
    job("building")
    job("deleted")
    puller = build.pod("settled-pull-pod-go", restartPolicy="Never")
    puller["metadata"] |= {"labels": {labels.IMAGE_OWNER: "settled"}, **owned_by(settled)}
    cluster.create(puller)
    eventually(lambda: len(jobs.kinds) == 2)

    cluster.manager.start()
    cluster.wait_ready("unsigned")
    assert jobs.kinds[2:] == ["build", "sign"]
    eventually(
        lambda: [p["metadata"]["name"] for p in image_pods(cluster)] == ["building-build-go"]
    )
    jobs.outcome = lambda kind, pod: None
    cluster.wait_ready("building")
    eventually(lambda: not image_pods(cluster))
    assert len(jobs.kinds) == 4
    assert "settled" not in {write.target.name for write in image_writes(cluster)}
