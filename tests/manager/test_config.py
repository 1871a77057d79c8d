import re
from pathlib import Path

import pytest
import yaml

from kmm.manager.config import KEYS, Config, address, parse
from kmm.manifests.settings import Settings

ROOT = Path(__file__).parents[2]
EVERYTHING = """\
healthProbeBindAddress: "[::1]:1"  # a comment
webhookPort: 9443
metrics: {bindAddress: 0, secureServing: false, enableAuthnAuthz: false}
leaderElection: {enabled: false, resourceID: my.lease}
job: {gcDelay: 1h0.5m}
worker:
  runAsUser: 7
  seLinuxType: my_t
  firmwareHostPath: /var/lib/firmware
client: {qps: 20, burst: 30}
"""


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(EVERYTHING, id="clean"),
        pytest.param("\ufeff" + EVERYTHING.replace("\n", "\r\n"), id="saved on Windows"),
        pytest.param(f"---\n# empty\n---\n{EVERYTHING}---\n", id="among empty documents"),
    ],
)
def test_every_setting_is_read(text):
    config, problems = parse(text)
    assert problems == []
    assert (address(config.probe_address), address(config.metrics_address)) == (("::1", 1), None)
    assert not any((config.metrics_tls, config.metrics_auth, config.election))
    assert (config.lease, config.qps, config.burst) == ("my.lease", 20, 30)
    env = {f"RELATED_IMAGE_{name.upper()}": name for name in ("worker", "build", "sign")}
    assert config.settings(env) == Settings(
        worker_image="worker",
        build_image="build",
        sign_image="sign",
        run_as_user=7,
        se_linux_type="my_t",
        firmware_host_path="/var/lib/firmware",
        gc_delay=3630,
    )


@pytest.mark.parametrize(
    "text", ["", "# nothing", "job:", "worker: {seLinuxType: '', runAsUser: }"]
)
def test_what_is_empty_keeps_its_default(text):
    assert parse(text) == (Config(), [])


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("healthProbeBindAddress: 8081", "healthProbeBindAddress: expected host:port"),
        ("metrics: {bindAddress: ':99999'}", "metrics.bindAddress: expected host:port"),
        ("metrics: {secureServing: 'false'}", "metrics.secureServing: Expected `bool`"),
        ("metrics: {secureserving: false}", "metrics.secureserving: no such setting"),
        ("metrics: false", "metrics: expected a mapping"),
        ("leaderElection: {resourceID: a/b}", "leaderElection.resourceID: Expected `str` matching"),
        ("kubeletRootDir: var/lib/k0s", "kubeletRootDir: Expected `str` matching"),
        ("kubeletRootDir: /var/../etc", "kubeletRootDir: Expected `str` matching"),
        ("job: {gcDelay: 5}", "job.gcDelay: expected a duration"),
        ("job: {gcDelay: -5s}", "job.gcDelay: expected a duration"),
        ("job: {gcDelay: 1h and 5s}", "job.gcDelay: expected a duration"),
        ("client: {qps: 0}", "client.qps: Expected `float` >= 1"),
        ("client: {qps: .nan}", "client.qps: Expected `float`"),
        ("client: &loop {burst: *loop}", "client.burst: Expected `int`"),
    ],
)
def test_a_wrong_setting_is_named_and_the_others_still_count(setting, problem):
    config, [found] = parse(f"{setting}\nworker: {{runAsUser: 7}}")
    assert found.startswith(problem)
    assert config == Config(run_as_user=7)


@pytest.mark.parametrize("text", ["a: [", "- a", "a: 1\n---\nb: 2", "[" * 5000], ids=range(4))
def test_a_file_that_is_no_single_mapping_gives_the_defaults_and_says_so(text):
    config, [problem] = parse(text)
    assert (config, problem.partition(":")[0]) == (Config(), "controller_config.yaml")


def test_the_default_images_are_the_charts():
    values = yaml.safe_load((ROOT / "charts/kmm/values.yaml").read_text())["controller"]
    settings = Config().settings({"RELATED_IMAGE_WORKER": ""})
    assert settings.worker_image == values["workerImage"]
    assert settings.build_image == values["buildImage"]
    assert settings.sign_image == values["signerImage"]


def test_the_manual_gives_every_setting_with_its_default():
    manual = (ROOT / "docs/configuration.md").read_text()
    rows = dict(re.findall(r"^\| `([a-z][\w.]+)` \| `(.*?)` \|", manual, re.MULTILINE))
    documented = {key: yaml.safe_load(rows[key]) for key in KEYS if key != "webhookPort"}
    assert parse(yaml.safe_dump(documented)) == (Config(), [])
