import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kmm.cli import documents, options, terminal
from kmm.rules.states import State
from kmm.sandbox.binaries import program
from tests.harness import build

ROOT = Path(__file__).parents[2]
KERNEL = "6.8.0-45-generic"


def rendered(kmm, example, *more):
    return kmm("render", "-f", ROOT / "examples" / example, "--kernel", KERNEL, *more).stdout


def test_help_loads_no_kubernetes_client():
    script = "import sys, kmm.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"kubernetes", "rich", "msgspec"}.isdisjoint(loaded)


def test_render_names_the_image_and_prints_the_same_objects_in_both_forms(kmm):
    text = rendered(kmm, "dra.yaml")
    assert f"# default/gpu: the image is registry.example.com/gpu-kmod:{KERNEL}-v1\n" in text
    objects = documents.parse(text.encode())
    kinds = ["NodeModulesConfig", "Pod", "DaemonSet", "DeviceClass"]
    assert [each["kind"] for each in objects] == kinds
    assert json.loads(rendered(kmm, "dra.yaml", "-o", "json"))["items"] == objects


def test_render_has_the_build_and_sign_pods(kmm):
    objects = documents.parse(rendered(kmm, "build-and-sign.yaml").encode())
    pods = [each["metadata"]["labels"] for each in objects if each["kind"] == "Pod"]
    components = [labels["app.kubernetes.io/component"] for labels in pods]
    assert components == ["BuildImage", "SignImage", "worker"]


def test_render_fails_for_a_kernel_without_a_mapping(kmm):
    failed = kmm("render", "-f", ROOT / "examples/dra.yaml", "--kernel", "5.15.0+", code=1)
    assert failed.stdout == ""
    assert "5.15.0 matches none of the kernel mappings -generic$" in failed.stderr


def test_render_needs_a_kernel_only_for_a_kernel_module(kmm):
    plugin = json.dumps(build.module(devicePlugin=build.device_plugin()))
    (only,) = kmm.json("-n", "drivers", "render", "-f", "-", stdin=plugin)["items"]
    assert (only["kind"], only["metadata"]["namespace"]) == ("DaemonSet", "drivers")
    loader = json.dumps(build.module(moduleLoader=build.loader()))
    assert "--kernel is needed" in kmm("render", "-f", "-", stdin=loader, code=2).stderr


def test_strings_in_yaml_stay_strings_for_kubectl_and_steer_no_terminal(capsys):
    texts = ["y", "N", "on", "1e3", "0o17", "1_0", "1.10", "", "~", "a\nb\n", "\x1b[2J\n\x9b"]
    terminal.dump(texts, "yaml")
    printed = capsys.readouterr().out
    assert documents.parse(printed.encode()) == [texts]
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("text", "seconds"), [("0", 0), ("90", 90), ("1.5s", 1.5), ("1h30m", 5400), ("250ms", 0.25)]
)
def test_durations_are_read_as_kubectl_reads_them(text, seconds):
    assert options.duration(text) == seconds


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("status", "drivers/gpu"), "give a namespace with -n"),
        (("status", "-n", ".."), "no valid name"),
        (("explain", "gpu", "a,b=c"), "no valid name"),
        (("rollout", "status", "gpu", "--timeout", "5 minutes"), "no duration"),
        (("render", "-f", "-", "--kernel", "6.8 generic"), "no kernel release"),
    ],
)
def test_bad_arguments_are_usage_errors(kmm, arguments, complaint):
    assert complaint in kmm(*arguments, code=2).stderr


def test_kubectl_finds_the_plugin():
    env = os.environ | {"PATH": str(Path(sys.executable).parent)}
    said = subprocess.check_output([program("kubectl"), "kmm", "--help"], env=env, text=True)
    assert "Usage: kubectl" in said
    assert "explain" in said


def test_every_state_and_reason_has_a_remedy_in_the_manual():
    sources = [*(ROOT / "controllers").rglob("*.py"), *(ROOT / "kmm/rules").rglob("*.py")]
    found = (re.findall(r'Problem\(\s*"(\w+)"', path.read_text()) for path in sources)
    reasons = {*State, *(reason for each in found for reason in each)}
    manual = (ROOT / "docs/troubleshooting.md").read_text()
    assert reasons - set(re.findall(r"(?m)^\| `(\w+)` \|", manual)) == set()
