"""The rules for architectures, variables and the builder's image. No cluster."""

import pytest

from informers.resource import Meta
from kmm.api.images import ImageState
from kmm.api.preflight import ModuleReference, PreflightSpec
from kmm.manifests.builder import builder_image
from kmm.manifests.image_pods import ImageRequest, job_pods
from kmm.rules.images import image_configs, tags
from kmm.rules.images.dockerfiles import missing_arguments
from kmm.rules.images.jobs import Stage
from kmm.rules.images.kernels import ARCHITECTURE_LABEL, unknown_variables
from kmm.rules.module import preflight
from kmm.rules.module.resolved import ResolvedModule
from tests.harness import build
from tests.images.support import BUILD, SIGN
from tests.images.test_rules import SETTINGS, resolved

FORK, ARCHIVED = "ghcr.io/osscontainertools/kaniko", "gcr.io/kaniko-project/executor"


def selectors(node_selector, **how):
    typed, image = resolved(architecture="arm64", sign=SIGN, **how)
    config = image_configs.config(typed.spec, [image])
    request = ImageRequest("", typed.metadata.key, node_selector, config, image, SETTINGS)
    return [request.pod(stage)["spec"]["nodeSelector"] for stage in Stage]


def test_pods_run_on_the_kernels_architecture_unless_the_builds_selector_names_another():
    arm, builders = build.SELECTOR | {ARCHITECTURE_LABEL: "arm64"}, {"builder": "yes"}
    native, cross = ({ARCHITECTURE_LABEL: each} | builders for each in ("arm64", "amd64"))
    assert selectors(build.SELECTOR, build=BUILD) == [arm] * 4
    placed = BUILD | {"selector": builders}
    assert selectors(build.SELECTOR, build=placed) == [arm, native, native, arm]
    assert selectors(None, build=placed) == [native] * 4
    assert selectors(build.SELECTOR, build=BUILD | {"selector": cross}) == [arm, cross, cross, arm]
    assert selectors(None, build=BUILD | {"selector": cross}) == [cross] * 4


def test_the_architecture_is_a_variable_and_a_build_argument_and_resources_are_passed():
    limits = {"limits": {"memory": "8Gi"}}
    how = {
        "build": BUILD | {"resources": limits},
        "kernelMappings": [{"regexp": ".", "build": BUILD}],
    }
    typed, image = resolved(architecture="arm64", image="r/gpu:$KMM_ARCH", **how)
    (container,) = job_pods(typed, image, SETTINGS)[0]["spec"]["containers"]
    assert {"r/gpu:arm64", "KMM_ARCH=arm64"} <= set(container["args"])
    assert container["resources"] == limits


def sign_only(unsigned):
    return {"sign": SIGN | {"unsignedImage": unsigned, "filesToSign": ["/opt/**/*.ko"]}}


@pytest.mark.parametrize(
    ("how", "second", "remedy"),
    [
        ({"build": BUILD}, ("6.1", "amd64"), ""),
        ({"build": BUILD}, ("6.1", ""), ""),
        ({"build": BUILD}, ("6.1", "arm64"), "put ${KMM_ARCH} in containerImage"),
        ({"build": BUILD}, ("6.2", "amd64"), "put ${KERNEL_FULL_VERSION} in containerImage"),
        ({}, ("6.2", "arm64"), ""),
        (sign_only("r/all:1"), ("6.2", "amd64"), ""),
        (sign_only("r/all:1"), ("6.1", "arm64"), "put ${KMM_ARCH} in containerImage"),
        (
            sign_only("r/a:$KERNEL_XYZ"),
            ("6.2", "amd64"),
            "put ${KERNEL_FULL_VERSION} in containerImage",
        ),
    ],
)
def test_a_tag_serves_only_what_it_was_made_for(how, second, remedy):
    first, other = (
        resolved(*at, image="r/gpu:latest", **how)[1] for at in (("6.1", "amd64"), second)
    )
    made = ImageState(first.image, "Exists", built_for=tags.built_for(first))
    assert tags.conflict(other, made).rpartition("; ")[2] == remedy
    assert tags.conflict(other, ImageState(first.image, "Exists")) == ""


def test_a_new_node_does_not_take_a_tag_from_a_build_that_has_begun():
    typed, amd = resolved(architecture="amd64", build=BUILD)
    _, arm = resolved(architecture="arm64", build=BUILD)
    building = ImageState(arm.image, "NeedsBuilding", built_for=tags.built_for(arm))
    config = image_configs.config(typed.spec, [amd, arm])
    assert image_configs.by_name(config, [building]) == {arm.image: arm}


def test_an_unknown_variable_stays_empty_and_is_named_once():
    files = ["/opt/$KERNEL_FULLVERSION/${TYPO:+x}${DEFAULTED:-$INNER}$$NONE.ko"]
    typed, image = resolved(
        image="r/gpu:v${KERNEL_FULLVERSION}", sign=SIGN | {"filesToSign": files}
    )
    assert image.image == "r/gpu:v"
    assert unknown_variables(typed.spec.module_loader.container) == [
        "containerImage: ${KERNEL_FULLVERSION} is not a known variable, so it is empty;"
        " did you mean ${KERNEL_FULL_VERSION}?",
        "sign.filesToSign: ${TYPO} is not a known variable, so it is empty",
        "sign.filesToSign: ${INNER} is not a known variable, so it is empty",
    ]


@pytest.mark.parametrize(
    ("dockerfile", "missing"),
    [
        ("ARG DTK_AUTO\nFROM ${DTK_AUTO} as builder", ["DTK_AUTO"]),
        ("\ufeffarg A\r\nfrom --platform=linux/amd64 \\\r\n # why\r\n $A\r\n", ["A"]),
        ('ARG A=""\nFROM debian:${A}-slim\nARG B=1\nFROM $B/ubi:9', ["A", "B"]),
        ("ARG A=debian B=13\nFROM $A:$B", []),
        ("ARG GIVEN\nFROM $GIVEN", []),
        ("ARG MIRROR\nFROM ${MIRROR}debian:${TAG:-13}", []),
        ("FROM base:$TARGETARCH\nFROM ${A%.*}\n# FROM $B", []),
    ],
)
def test_an_argument_is_missing_only_if_a_from_is_left_without_an_image(dockerfile, missing):
    found = missing_arguments(dockerfile, {"GIVEN": "debian"})
    assert [each.split(";")[0].split()[-1] for each in found] == missing


@pytest.mark.parametrize(
    ("configured", "tag", "image"),
    [
        (f"{FORK}:v1.28.3", "", f"{FORK}:v1.28.3"),
        (f"{FORK}:v1.28.3", "debug", f"{FORK}:debug"),
        (f"{FORK}:v1.28.3", "v1.26.0-debug", f"{FORK}:v1.26.0-debug"),
        (f"{FORK}:v1.28.3", "v1.24.0", f"{ARCHIVED}:v1.24.0"),
        (f"{FORK}:v1.28.3", "v1.9.1-debug", f"{ARCHIVED}:v1.9.1-debug"),
        (f"{FORK}:v1.28.3", "debug-v0.19.0", f"{ARCHIVED}:debug-v0.19.0"),
        (f"{FORK}:v1.28.3", "a" * 40, f"{ARCHIVED}:{'a' * 40}"),
        ("mirror.example.com/kaniko:1", "v1.9.1", "mirror.example.com/kaniko:v1.9.1"),
    ],
)
def test_a_builders_tag_names_the_repository_that_has_it(configured, tag, image):
    assert builder_image(configured, tag) == image


@pytest.mark.parametrize(
    ("kernel", "architectures"),
    [("6.8.0-45-generic", ["amd64", "arm64"]), ("5.14.0-1.el9.aarch64+64k", ["arm64"])],
)
def test_a_preflight_tries_the_kernels_architecture_or_else_the_nodes(kernel, architectures):
    typed, _ = resolved()
    module = ResolvedModule(typed.metadata.key, typed)
    configs = preflight.trial_configs(PreflightSpec(kernel), module, {"arm64": (), "amd64": ()})
    assert [config.images[0].architecture for config in configs] == architectures


@pytest.mark.parametrize(
    ("limits", "covered"),
    [
        ({}, True),
        ({"modules": (ModuleReference("other"), ModuleReference("drivers"))}, True),
        ({"modules": (ModuleReference("drivers", "nic"),)}, False),
        ({"module_selector": {"os": "rhel"}}, True),
        ({"module_selector": {"os": "ubuntu"}, "modules": (ModuleReference("drivers"),)}, False),
    ],
)
def test_a_preflight_covers_the_modules_that_pass_both_limits(limits, covered):
    module = Meta("gpu", "drivers", labels={"os": "rhel"})
    assert preflight.covers(PreflightSpec("6.1", **limits), module) is covered
