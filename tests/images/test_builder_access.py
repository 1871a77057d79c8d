"""What a builder gets: a node's headers, a private CA, a registry login and its rights."""

import base64
import json

import msgspec
import pytest

from kmm import labels
from kmm.api.core import Node
from kmm.manifests.builder import PROXY_SECRET
from kmm.manifests.image_pods import ImageRequest, job_pods
from kmm.rules.images import image_configs
from kmm.rules.images.jobs import Stage
from kmm.rules.images.kernels import ARCHITECTURE_LABEL
from kmm.rules.images.logins import for_builder
from kmm.rules.images.node_headers import build_nodes
from kmm.sandbox.nodes.podrun import Exit
from tests.harness.waiting import eventually
from tests.images.support import (
    BUILD,
    REPOSITORY,
    SIGN,
    Jobs,
    add_recipe,
    degraded_by,
    module,
    states,
)
from tests.images.test_rules import SETTINGS, resolved
from tests.rules.values import table

FROM_NODE = BUILD | {"nodeHeaders": True}
OLD, NEW = "6.8.12-4-pve", "6.8.12-5-pve"
HUB = "https://index.docker.io/v1/"


def node(name, kernel=OLD, arch="amd64", role="gpu", ready="True", taint=None, coming=""):
    record = json.dumps({"kernels": [{"kernel": coming, "state": "WaitingForImage"}]})
    notes = {labels.coming_kernels("drivers", "gpu"): record} if coming else {}
    placement = {ARCHITECTURE_LABEL: arch, "role": role}
    fields = {
        "metadata": {"name": name, "labels": placement, "annotations": notes},
        "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}] if taint else []},
        "status": {
            "nodeInfo": {"kernelVersion": kernel},
            "conditions": [{"type": "Ready", "status": ready}],
        },
    }
    return msgspec.convert(fields, Node)


def choose(nodes, kernel=NEW, **build):
    _, image = resolved(kernel, "amd64", build=FROM_NODE | build)
    return build_nodes(image, {"role": "gpu"}, (), nodes)


BUILDERS = {"selector": {"role": "builder"}}
CHOICES = {
    "it runs the kernel": ([node("a"), node("b", NEW)], {}, ["b"]),
    "it has the kernel installed": ([node("a"), node("b", coming=NEW)], {}, ["b"]),
    "of the image's architecture": ([node("a", NEW, "arm64"), node("b", NEW)], {}, ["b"]),
    "of the Module": ([node("a", NEW, role="web"), node("b", NEW)], {}, ["b"]),
    "that can take a Pod": (
        [node("a", NEW, ready="Unknown"), node("b", NEW, taint="x"), node("c", NEW)],
        {},
        ["c"],
    ),
    "a builder may have just the headers": (
        [node("a", NEW), node("b", role="builder")],
        BUILDERS,
        ["b"],
    ),
    "a builder with the kernel is preferred": (
        [node("a", role="builder"), node("b", NEW, role="builder")],
        BUILDERS,
        ["b"],
    ),
}


@pytest.mark.parametrize(("nodes", "build", "names"), table(CHOICES))
def test_the_nodes_that_lend_their_headers(nodes, build, names):
    assert choose(nodes, **build) == (names, "")


@pytest.mark.parametrize(
    ("kernel", "only_node", "obstacle"),
    [
        (NEW, node("a"), f"no node is known to have {NEW}"),
        (NEW, node("a", NEW, ready="False"), "is down or tainted"),
        ("6.1.61-talos", node("a", "6.1.61-talos"), "Talos"),
        ("6.6.74-flatcar", node("a", "6.6.74-flatcar"), "Flatcar"),
    ],
)
def test_why_no_node_can(kernel, only_node, obstacle):
    found = choose([only_node], kernel)
    assert (found.names, obstacle in found.obstacle) == ((), True)


def host_paths(pod):
    [container], volumes = pod["spec"]["containers"], pod["spec"]["volumes"]
    assert all(mount["readOnly"] for mount in container["volumeMounts"])
    return {each["hostPath"]["path"] for each in volumes if "hostPath" in each}


@pytest.mark.parametrize(
    ("kernel", "architecture", "more"),
    [
        (NEW, "amd64", {"/lib64"}),
        ("6.1.0-25-arm64", "arm64", set()),
        ("6.4.0-150600.23.25-default", "arm64", {"/lib64"}),
    ],
)
def test_a_build_reads_the_nodes_programs_and_not_its_settings(kernel, architecture, more):
    build, sign = job_pods(*resolved(kernel, architecture, build=FROM_NODE, sign=SIGN), SETTINGS)
    assert host_paths(build) == {"/usr", "/bin", "/sbin", "/lib", "/etc/alternatives", *more}
    assert host_paths(sign) == set()


def test_a_hubs_builders_pass_the_baseline_level_and_can_unpack_capabilities(idle_cluster):
    cluster, (typed, image) = idle_cluster, resolved(build=BUILD, sign=SIGN)
    baseline = {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}
    cluster.patch("Namespace", cluster.namespace, {"metadata": baseline})
    config = image_configs.config(typed.spec, [image])
    request = ImageRequest(cluster.namespace, typed.metadata.key, None, config, image, SETTINGS)
    for stage in Stage:
        pod = json.loads(msgspec.json.encode(request.pod(stage)))
        [container] = cluster.create({"kind": "Pod", **pod})["spec"]["containers"]
        added = container.get("securityContext", {}).get("capabilities", {}).get("add")
        assert added == (["SETFCAP"] if stage.makes_image else None)


LOGINS = {
    "Docker Hub by its short name": (["docker.io"], "docker.io/me/gpu:1", {HUB: "docker.io"}),
    "by its long one": (["index.docker.io"], "me/gpu:1", {HUB: "index.docker.io"}),
    "for base images": (["https://docker.io", "r.io"], "r.io/gpu:1", {HUB: "https://docker.io"}),
    "one account's": (["docker.io/me"], "docker.io/me/gpu:1", {HUB: "docker.io/me"}),
    "not another's": (["docker.io/you"], "docker.io/me/gpu:1", None),
    "as docker login writes it": ([HUB], "me/gpu:1", None),
    "a wildcard": (["*.r.io"], "eu.r.io/gpu:1", {"eu.r.io": "*.r.io"}),
    "which covers one label": (["*.r.io"], "a.eu.r.io/gpu:1", None),
    "and no other port": (["*.r.io"], "eu.r.io:5000/gpu:1", None),
    "the repository's path": (["r.io/a", "r.io/b"], "r.io/b/gpu:1", {"r.io": "r.io/b"}),
    "a host's only entry": (["https://r.io/v2/"], "r.io/gpu:1", None),
}


@pytest.mark.parametrize(("entries", "image", "aliases"), table(LOGINS))
def test_the_builder_finds_the_login_that_the_kubelet_does(entries, image, aliases):
    auths = {name: {"auth": name} for name in entries}
    login = for_builder("pull", json.dumps({"auths": auths, "x": 1}).encode(), [image])
    expected = aliases and {"auths": auths | {k: auths[v] for k, v in aliases.items()}, "x": 1}
    assert (login and json.loads(login.config)) == expected


@pytest.mark.parametrize("config", [b"", b"[]", b'{"auths": 1}', b'{"auths": {"\xff": 1}}'])
def test_a_malformed_login_is_left_to_the_builder(config):
    assert for_builder("pull", config, ["me/gpu:1"]) is None


def test_a_build_goes_from_node_to_node_with_its_ca_and_its_login(cluster):
    jobs, built_on = Jobs(cluster), {}
    cluster.add_node(kernel=NEW, selected=False)
    bare, equipped = cluster.add_node(kernel=NEW), cluster.add_node(kernel=NEW)
    add_recipe(cluster)
    login = {".dockerconfigjson": json.dumps({"auths": {"docker.io": {"auth": "bWU6WnE3"}}})}
    cluster.create({"kind": "Secret", "metadata": {"name": "pull"}, "stringData": login})

    def outcome(kind, pod):
        built_on[pod.metadata.uid] = pod.spec.node_name
        return Exit(1, "it lacks: gcc") if pod.spec.node_name == bare.name else None

    jobs.outcome = outcome
    tls, secret = {"caConfigMap": {"name": "ca"}}, {"imageRepoSecret": {"name": "pull"}}
    cluster.create(module(build=FROM_NODE, registryTLS=tls, spec=secret))
    eventually(lambda: 'ConfigMap "ca" does not exist' in degraded_by(cluster))
    cluster.create({"kind": "ConfigMap", "metadata": {"name": "ca"}, "data": {"ca.crt": "PEM"}})
    eventually(lambda: f"it lacks: gcc (on node {bare.name})" in degraded_by(cluster))

    [pod] = cluster.pods(labels=labels.POD_TYPE)
    [container], volumes = pod["spec"]["containers"], {v["name"]: v for v in pod["spec"]["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
    [trusted] = (each["value"] for each in container["env"] if each["name"] == "SSL_CERT_DIR")
    public, private = trusted.split(":")
    assert (public, mounted[private]["configMap"]["name"]) == ("/kaniko/ssl/certs", "ca")
    copy = mounted["/kaniko/.docker"]["secret"]
    stored = cluster.get("Secret", PROXY_SECRET)["data"][copy["items"][0]["key"]]
    assert copy["secretName"] == PROXY_SECRET
    assert json.loads(base64.b64decode(stored))["auths"][HUB] == {"auth": "bWU6WnE3"}

    cluster.wait_ready()
    assert list(built_on.values()) == [bare.name, equipped.name]


def test_a_coming_kernel_is_built_on_the_node_that_has_it_installed(cluster):
    jobs, built_on = Jobs(cluster), {}
    jobs.outcome = lambda kind, pod: built_on.update({pod.metadata.uid: pod.spec.node_name})
    first, patched = cluster.add_node(kernel=OLD), cluster.add_node(kernel=OLD)
    add_recipe(cluster)
    cluster.create(module(build=FROM_NODE, spec={"kernelUpdates": {"prepare": True}}))
    cluster.wait_ready()
    patched.install_kernel(NEW)
    eventually(lambda: states(cluster).get(f"{REPOSITORY}:{NEW}") == "Exists")
    assert list(built_on.values()) == [first.name, patched.name]
