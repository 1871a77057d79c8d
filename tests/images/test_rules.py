"""The decisions about an image, and the Pods that make it. No cluster."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from kmm import labels
from kmm.api.core import Pod
from kmm.api.images import BuiltFor, ImageState
from kmm.api.module import Module
from kmm.manifests.image_pods import ImageRequest, job_pods, kernel_label
from kmm.manifests.settings import Settings
from kmm.rules import taints
from kmm.rules.images import image_configs
from kmm.rules.images.jobs import Job, Stage
from kmm.rules.images.kernels import resolve
from kmm.rules.images.pipeline import ImageSnapshot, next_step, retry_seconds
from kmm.rules.images.pulls import Outcome, first_pull
from kmm.rules.text import truncate
from kmm.sandbox.nodes.fleet import KERNEL
from tests.harness import build
from tests.images.support import BUILD, IMAGE, SIGN, module

NOW = datetime(2030, 1, 1, tzinfo=UTC)
SETTINGS = Settings("worker:1", "localhost:5000/kaniko:v1@sha256:0", "signer:1", 0, "", "", 0)
NOT_FOUND = f'rpc error: code = NotFound desc = failed to resolve "{IMAGE}": {IMAGE}: not found'


def resolved(kernel=KERNEL, architecture="", **fields):
    typed = msgspec.convert(module(**fields) | {"metadata": {"name": "gpu"}}, Module)
    return typed, resolve(
        typed.metadata.key, typed.spec.module_loader.container, kernel, architecture
    ).image


def run(phase="Pending", age=0, node="a", down=False, **state):
    pod = {
        "metadata": {"creationTimestamp": (NOW - timedelta(seconds=age)).isoformat()},
        "spec": {"nodeName": node},
        "status": {"phase": phase, "containerStatuses": [{"name": "c", "state": state}]},
    }
    return Job(Stage.PULL, msgspec.convert(pod, Pod), down)


def waiting(message, reason="ErrImagePull", age=0):
    return run(age=age, waiting={"reason": reason, "message": message})


def failed(log="boom", age=0):
    return run("Failed", age, terminated={"exitCode": 1, "message": log})


def plan(runs, state=None, how=None, **facts):
    _, image = resolved(**({"build": BUILD, "sign": SIGN} if how is None else how))
    state = ImageState(IMAGE, **({"retries": 0} | (state or {})))
    jobs = {Stage(stage): replace(job, stage=Stage(stage)) for stage, job in runs.items()}
    return next_step(ImageSnapshot(image, state, jobs, NOW, **facts))


BACKING_OFF = waiting(f'Back-off pulling image "{IMAGE}"', "ImagePullBackOff")
DONE = run("Succeeded")
IN_REGISTRY = run("Succeeded", terminated={"message": "sha256:" + "0" * 64})
UNKNOWN = (
    "error building image: GET https://r/v2/gpu/manifests/1: MANIFEST_UNKNOWN: manifest unknown"
)


@pytest.mark.parametrize(
    ("message", "outcome"),
    [
        (NOT_FOUND, Outcome.ABSENT),
        (f'Back-off pulling image "{IMAGE}": ErrImagePull: {NOT_FOUND}', Outcome.ABSENT),
        ("reading manifest v1 in quay.example.com/a/b: manifest unknown", Outcome.ABSENT),
        ("name unknown: repository name not known to registry", Outcome.ABSENT),
        (f"Error response from daemon: manifest for {IMAGE} not found", Outcome.ABSENT),
        ("reading manifest v1 in h/a/b: unknown: artifact a/b:v1 not found", Outcome.ABSENT),
        ("reading manifest v1 in h/a/b: unknown: repository a/b not found", Outcome.ABSENT),
        ("unknown: Tag v1 was deleted or has expired. To pull, revive it", Outcome.ABSENT),
        ("(Mirrors also failed: [m/a:1: i/o timeout]): r/a:1: manifest unknown", Outcome.ABSENT),
        (
            "(Mirrors also failed: [m/a:1: EOF]\n[n/a:1: manifest unknown]): r/a:1: i/o timeout",
            Outcome.UNANSWERED,
        ),
        ("no match for platform in manifest: not found", Outcome.UNANSWERED),
        ("dial tcp: lookup registry.example.com: no such host", Outcome.UNANSWERED),
        ("unexpected status from HEAD request: 401 Unauthorized", Outcome.UNANSWERED),
        ("pull access denied, repository does not exist or may require login", Outcome.UNANSWERED),
        ("429 Too Many Requests", Outcome.UNANSWERED),
        ("x509: certificate signed by unknown authority", Outcome.UNANSWERED),
        (f'Back-off pulling image "{IMAGE}"', Outcome.BACKING_OFF),
    ],
)
def test_only_the_registrys_own_word_means_that_an_image_is_absent(message, outcome):
    assert first_pull(waiting(message).pod).outcome is outcome


def test_an_image_whose_container_cannot_start_exists():
    assert plan({"pull": waiting("root", "CreateContainerConfigError")}).state.status == "Exists"


def test_a_back_off_without_its_cause_starts_no_build_and_hides_no_message():
    result = plan({"pull": BACKING_OFF}, {"message": "could not ask the registry: 429"})
    assert (result.start, result.state.message) == (None, "could not ask the registry: 429")
    assert plan({"pull": BACKING_OFF}, {"status": "NeedsBuilding"}).start == "check"


@pytest.mark.parametrize(
    ("retries", "seconds"), [(0, 10), (1, 20), (5, 320), (6, 600), (9999, 600)]
)
def test_a_failure_waits_longer_each_time(retries, seconds):
    assert retry_seconds(retries) == seconds
    state = {"status": "NeedsBuilding", "retries": retries}
    assert plan({"build": failed(age=seconds - 1)}, state).keep == ("build",)
    due = plan({"build": failed(age=seconds)}, state)
    assert (due.keep, due.state.retries) == ((), retries + 1)


@pytest.mark.parametrize(
    ("error", "keep"),
    [
        ("boom", ("build",)),
        ("GET https://r/v2/signer/manifests/1: MANIFEST_UNKNOWN", ("build",)),
        ("sign.sh: 4: realpath: not found", ("build",)),
        ("GET https://r/v2/gpu/manifests/1-unsigned-0a: MANIFEST_UNKNOWN", ()),
    ],
)
def test_a_failed_signing_repeats_the_build_only_if_that_is_lost(error, keep):
    log = f"Retrieving image manifest r/gpu:1-unsigned-0a\n{error}"
    assert plan({"build": DONE, "sign": failed(log, age=99)}).keep == keep


def test_a_build_that_is_repeated_for_its_signing_keeps_the_back_off():
    result = plan({"build": DONE}, {"status": "NeedsBuilding", "message": "lost", "retries": 3})
    expected = ImageState(IMAGE, "NeedsSigning", retries=3, built_for=BuiltFor(KERNEL))
    assert (result.start, result.state) == ("sign", expected)


def test_two_modules_that_fail_at_one_image_do_not_reset_each_others_back_off():
    state = {"status": "NeedsBuilding", "message": "boom", "retries": 3}
    assert plan({"build": failed()}, state, being_made_elsewhere=True).keep == ("build",)
    waits = plan({"pull": waiting(NOT_FOUND)}, state, being_made_elsewhere=True)
    assert (waits.start, waits.state) == (None, ImageState(IMAGE, **state))


def test_a_pod_that_no_node_takes_is_a_failure_only_after_a_while():
    assert plan({"build": run(node="", age=30)}).state.message == ""
    assert "no node takes its Pod" in plan({"build": run(node="", age=61)}).state.message


def test_one_workers_miss_neither_unmakes_an_image_nor_causes_a_stream_of_checks():
    exists = {"status": "Exists"}
    assert plan({}, exists, worker_cannot_pull=True).start == "check"
    for check in (IN_REGISTRY, DONE, failed("i/o timeout")):
        result = plan({"check": check}, exists, worker_cannot_pull=True)
        assert (result.state.status, result.keep) == ("Exists", ("check",))


@pytest.mark.parametrize(
    ("check", "status", "start"),
    [
        pytest.param(None, None, "check", id="a failed pull only leads to a check"),
        pytest.param(IN_REGISTRY, "Exists", None, id="the registry has it"),
        pytest.param(failed(UNKNOWN), "NeedsBuilding", "build", id="the registry lacks it"),
        pytest.param(failed("GET https://r/v2/: UNAUTHORIZED"), None, None, id="it refuses"),
        pytest.param(DONE, None, None, id="the builder succeeds but gives no digest"),
        pytest.param(waiting(NOT_FOUND), None, None, id="the builder's own image is missing"),
    ],
)
def test_a_failed_pull_alone_starts_no_build(check, status, start):
    result = plan({"pull": waiting(NOT_FOUND)} | ({"check": check} if check else {}))
    assert (result.state.status, result.start) == (status, start)


@pytest.mark.parametrize(("seconds", "start"), [(299, "build"), (300, "pull")])
def test_a_deleted_build_is_replaced_at_once_only_while_the_check_is_recent(seconds, start):
    checked = (NOW - timedelta(seconds=seconds)).isoformat()
    state = {"status": "NeedsBuilding", "missing_at": checked}
    assert plan({}, state).start == start
    assert plan({"build": failed()}, state).state.missing_at is None


def test_an_image_that_keeps_getting_lost_is_not_built_without_a_pause():
    lost = plan({"check": failed(UNKNOWN)}, {"status": "Exists"}).state
    assert (lost.status, lost.losses) == ("NeedsBuilding", 1)
    again = {"status": "Exists", "losses": 3}
    assert plan({"sign": DONE}, {**again, "status": "NeedsSigning"}).state.losses == 3
    assert plan({"check": failed(UNKNOWN, age=39)}, again).state.status == "Exists"
    assert plan({"check": failed(UNKNOWN, age=40)}, again).state.status == "NeedsBuilding"


def test_a_missing_prebuilt_image_is_awaited_with_one_pod():
    result = plan({"pull": waiting(NOT_FOUND, age=9999)}, how={})
    assert (result.state.status, result.keep, result.start) == ("DoesNotExist", ("pull",), None)


def test_every_pod_carries_the_modules_tolerations_and_pull_secret():
    spec = {"tolerations": [build.CORDON], "imageRepoSecret": {"name": "signing"}}
    typed, image = resolved(spec=spec, build={**BUILD, "selector": {"big": "yes"}}, sign=SIGN)
    config = image_configs.config(typed.spec, [image])
    request = ImageRequest("", typed.metadata.key, typed.spec.selector, config, image, SETTINGS)
    pull, builder, signer = (
        request.pod(Stage(stage))["spec"] for stage in ("pull", "build", "sign")
    )
    for pod in (pull, builder, signer):
        assert {*typed.spec.tolerations, taints.UPGRADING} <= set(pod["tolerations"])
        assert pod["imagePullSecrets"] == [typed.spec.image_repo_secret]
    assert pull["nodeSelector"] == signer["nodeSelector"] == build.SELECTOR
    assert builder["nodeSelector"] == {"big": "yes"}
    for pod in (builder, signer):
        assert "/kaniko/.docker" in [m["mountPath"] for m in pod["containers"][0]["volumeMounts"]]


@pytest.mark.parametrize(
    ("how", "for_preflight", "policy"),
    [
        pytest.param({}, False, "IfNotPresent", id="a node's copy will do for a prebuilt image"),
        pytest.param({}, True, "Always", id="but not for a preflight"),
        pytest.param({"build": BUILD}, False, "Always", id="nor for a build"),
        pytest.param({"build": BUILD, "imagePullPolicy": "Never"}, True, "Never", id="no registry"),
    ],
)
def test_a_look_asks_the_registry_where_something_hangs_on_it(how, for_preflight, policy):
    typed, image = resolved(**how)
    config = image_configs.config(typed.spec, [image])
    request = ImageRequest("", typed.metadata.key, {}, config, image, SETTINGS, for_preflight)
    assert request.pod(Stage.PULL)["spec"]["containers"][0]["imagePullPolicy"] == policy


def test_the_builders_command_line():
    how = {
        **BUILD,
        "buildArgs": [{"name": "NOTE", "value": "a b $(HOME)"}, {"name": "MOD_NAME", "value": "x"}],
        "baseImageRegistryTLS": {"insecureSkipTLSVerify": True},
        "kanikoParams": {"tag": "debug"},
    }
    typed, image = resolved("6.1+deb", build=how, registryTLS={"insecure": True})
    [pod] = job_pods(typed, image, SETTINGS)
    [container] = pod["spec"]["containers"]
    assert container["image"] == "localhost:5000/kaniko:debug"
    assert container["args"] == [
        *("--destination", "registry.example.com/gpu-kmod:6.1_deb"),
        *("--insecure", "--skip-tls-verify-pull"),
        *("--build-arg", "NOTE=a b $$(HOME)", "--build-arg", "MOD_NAME=gpu"),
        *("--build-arg", "KERNEL_FULL_VERSION=6.1+deb", "--build-arg", "KERNEL_VERSION=6.1+deb"),
        *("--build-arg", "MOD_NAMESPACE="),
    ]
    assert pod["metadata"]["labels"][labels.TARGET_KERNEL] == "6.1_deb"


def test_an_image_to_sign_is_pulled_as_its_own_settings_say():
    sign = {**SIGN, "unsignedImage": "other/a:1", "unsignedImageRegistryTLS": {"insecure": True}}
    [pod] = job_pods(*resolved(sign=sign), SETTINGS)
    expected = [
        "--destination",
        IMAGE,
        "--insecure-pull",
        "--build-arg",
        "UNSIGNED_IMAGE=other/a:1",
    ]
    assert pod["spec"]["containers"][0]["args"][:5] == expected


def test_any_kernel_gives_a_valid_label():
    assert kernel_label("6." + "1" * 60 + "-rt") == "6." + "1" * 60


def test_a_checks_answer_counts_before_the_kubelet_has_marked_its_pod_failed():
    result = plan({"check": run("Running", terminated={"exitCode": 1, "message": UNKNOWN})})
    assert (result.start, result.state.message) == ("build", "")


@pytest.mark.parametrize(
    "error",
    [
        "gpu.c:6:9: error: implicit declaration of function 'del_timer'",
        "gpu.h:2:10: fatal error: asm/unaligned.h: No such file or directory",
        'ERROR: modpost: "del_timer" [/src/gpu.ko] undefined!',
    ],
)
def test_the_compilers_error_outlasts_what_make_prints_after_it(error):
    log = f"  CC [M] /src/gpu.o\n{error}\n" + "make[1]: *** [Makefile:2008: /src] Error 2\n" * 12
    assert error in truncate(plan({"build": failed(log)}).state.message)
