"""`kmm sandbox` and `kmm demo` as users get them: installed, and run outside the checkout."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml

from kmm import labels
from kmm.sandbox.binaries import OWN_BINARIES, program
from tests.harness import build
from tests.harness.waiting import eventually

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(source, folder):
    """Install into a new environment that borrows our libraries but cannot see the checkout."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", *offline, source)
    return folder / "bin/kmm"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    skipped = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", ".hypothesis")
    shutil.copytree(CHECKOUT, copy, ignore=skipped, dirs_exist_ok=True)
    env = {"PATH": os.environ["PATH"]}
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *arguments, env=env)
    return copy


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=repository)
    [wheel] = folder.glob("*.whl")
    return install(wheel, folder / "venv")


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return install(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("git"))


@pytest.fixture
def elsewhere(tmp_path):
    """Options that run a command in an empty folder, which is also its temporary one."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return {"cwd": tmp_path, "env": env | {"TMPDIR": str(tmp_path)}}


def processes_in(folder):
    names = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "cwd").startswith(str(folder)):
                names.append((process / "comm").read_text().strip())
    return names


def assert_in_order(output, *phrases):
    rest = output
    for phrase in phrases:
        _, found, rest = rest.partition(phrase)
        assert found, f"{phrase!r} is missing or too early in:\n{output}"


@pytest.mark.control_plane
def test_the_demo_loads_serves_upgrades_rolls_back_and_leaves_nothing(from_wheel, elsewhere):
    assert_in_order(
        run(from_wheel, "demo", **elsewhere),
        "loaded the kernel module",
        labels.plugin_ready("default", "gpu", "dra"),
        "of gpu.example.com on node-",
        "Every node runs the new driver",
        "checked the image, and refused it",
        "That cost no node",
        "failed to load",
        "No such device",
        "Only the canary node-",
        "Rolled back",
        "Nothing is left",
    )
    assert not processes_in(elsewhere["cwd"])
    assert not list(elsewhere["cwd"].iterdir())


@pytest.mark.control_plane
def test_the_demo_makes_what_a_users_file_needs(from_git, elsewhere, tmp_path):
    sign = {
        "keySecret": {"name": "key"},
        "certSecret": {"name": "cert"},
        "filesToSign": ["/opt/lib/modules/$KERNEL_FULL_VERSION/a.ko"],
    }
    built = {"dockerfileConfigMap": {"name": "dockerfile"}, "selector": {"builder": "yes"}}
    mappings = [{"regexp": r"^5\.15\.\d+-aws$", "build": built, "sign": sign}, {"literal": "6.1.0"}]
    loader = build.loader(
        "example.com/a:$KERNEL_FULL_VERSION", kernelMappings=mappings, version="2"
    )
    picky = {"name": "big", "selectors": [{"cel": {"expression": "device.attributes['a.b'].big"}}]}
    documents = [
        {"apiVersion": "image.openshift.io/v1", "kind": "ImageStream", "metadata": {"name": "a"}},
        build.module(
            "a.b",
            "vendor",
            moduleLoader=loader | {"serviceAccountName": "loader"},
            devicePlugin=build.device_plugin(serviceAccountName="plugin"),
            imageRepoSecret={"name": "registry"},
        ),
        build.module(
            selector={labels.ready("vendor", "a.b"): "", labels.ready("other", "absent"): ""},
            moduleLoader=build.loader(),
            dra=build.dra(deviceClasses=[picky]),
            upgradePolicy={"strategy": "OnReboot"},
        ),
    ]
    (tmp_path / "my file.yaml").write_text(yaml.safe_dump_all(documents))
    assert_in_order(
        run(from_git, "demo", "my file.yaml", **elsewhere),
        "left out the file's ImageStream",
        "pushed example.com/a:5.15.0-aws\n",
        "loaded the kernel module from example.com/a:5.15.0-aws",
        "of gpu.example.com on node-",
        "rebooted",
        "Nothing is left",
    )


@pytest.mark.parametrize(
    ("installation", "ending", "code"),
    [("from_wheel", signal.SIGINT, 0), ("from_git", signal.SIGKILL, -signal.SIGKILL)],
)
@pytest.mark.control_plane
def test_the_sandbox_serves_kubectl_and_leaves_nothing_behind(
    request, elsewhere, tmp_path, installation, ending, code
):
    command = [request.getfixturevalue(installation), "sandbox", "--nodes=2", "--manager"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **elsewhere) as sandbox:
        try:
            kubeconfig = sandbox.stdout.readline().strip().removeprefix("export KUBECONFIG=")
            assert Path(kubeconfig).is_file()
            kubectl = program("kubectl"), "--kubeconfig", kubeconfig, "--cache-dir="
            example = CHECKOUT / "examples/device-plugin.yaml"
            run(*kubectl, "apply", "-f", example)
            run(*kubectl, "wait", "--for=condition=Ready", "-f", example, "--timeout=2m")
            label = labels.plugin_ready("default", "accel", "device-plugin")
            assert len(run(*kubectl, "get", "nodes", "-l", label, "-o", "name").split()) == 2
            assert {"etcd", "kube-apiserver", "kube-scheduler"} <= set(processes_in(tmp_path))
        finally:
            sandbox.send_signal(ending)
    assert sandbox.returncode == code
    eventually(lambda: not processes_in(tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_folder_of_own_binaries_that_lacks_one_is_one_clear_line(from_wheel, elsewhere, tmp_path):
    elsewhere["env"][OWN_BINARIES] = str(tmp_path)
    result = subprocess.run([from_wheel, "sandbox"], capture_output=True, text=True, **elsewhere)
    assert result.returncode == 1
    assert f"etcd is not in ${OWN_BINARIES}" in result.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())
