"""The package, the charts, the images and the changelog name one version."""

import re
import subprocess

import pytest
import yaml
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager

from kmm import __version__
from kmm.manager.config import DEFAULT_IMAGES
from kmm.sandbox.hub import hub_chart
from kmm.sandbox.manager import chart
from tests.chart.rendering import render

PROJECT = chart().parents[1]


def tags(text):
    return set(re.findall(r"kmm-(?:manager|worker|signer):([-\w.]+)", str(text)))


def make(*arguments):
    return subprocess.run(["make", "-C", PROJECT, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("path", [chart(), hub_chart()], ids=lambda path: path.name)
def test_each_chart_and_its_images_have_the_version(path):
    described = yaml.safe_load((path / "Chart.yaml").read_text())
    versions = {described["version"], described["appVersion"]}
    assert versions == tags(render(path=path)) == {__version__}, "run `make version`"


def test_the_package_and_the_images_that_are_built_have_the_version():
    assert ProjectMetadata(str(PROJECT), PluginManager()).version == __version__
    commands = make("--dry-run", "image", "CONTAINER_TOOL=buildah").stdout
    assert tags(commands) == tags(DEFAULT_IMAGES) == {__version__}


def test_the_changelog_begins_with_the_version():
    releases = re.findall(r"^## (.*)", (PROJECT / "CHANGELOG.md").read_text(), re.M)
    assert releases[0] == __version__


@pytest.mark.parametrize(
    ("settings", "named"),
    [(["REGISTRY="], "REGISTRY="), (["REGISTRY=localhost", "CHART=hub"], "kmm or kmm-hub")],
)
def test_make_install_names_a_wrong_setting_before_it_does_anything(settings, named):
    result = make("--dry-run", "install", *settings)
    assert result.returncode
    assert named in result.stderr
    assert "helm" not in result.stdout
