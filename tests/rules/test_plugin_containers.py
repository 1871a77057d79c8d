"""What a plugin's own probes, volumes and security context do to its DaemonSet."""

import msgspec
import pytest

from kmm.api.module import MODULES
from kmm.manifests.daemonset import daemon_set
from tests.harness.build import device_plugin, dra, module

PROBE = {"httpGet": {"port": "health"}}
UNPRIVILEGED = {"capabilities": {"drop": ["ALL"]}}


def pod_of(**spec):
    found = MODULES.decode(msgspec.json.encode(module(**spec)))
    plugin = found.spec.dra or found.spec.device_plugin
    return daemon_set(found.metadata.key, found.spec, plugin, "", has_loader=False)["spec"][
        "template"
    ]["spec"]


def test_a_liveness_probe_replaces_the_default_of_a_dra_driver():
    (container,) = pod_of(dra=dra(container={"image": "a", "livenessProbe": PROBE}))["containers"]
    assert container["livenessProbe"] == PROBE


def test_a_startup_probe_leaves_the_default_liveness_probe():
    (container,) = pod_of(dra=dra(container={"image": "a", "startupProbe": PROBE}))["containers"]
    assert container["startupProbe"] == PROBE
    assert container["livenessProbe"]["grpc"]["service"] == "liveness"


@pytest.mark.parametrize("context", [UNPRIVILEGED, {}], ids=["given", "empty"])
def test_a_security_context_replaces_the_default_of_its_own_container_only(context):
    own, plain = {"image": "a", "securityContext": context}, {"image": "a"}
    pod = pod_of(devicePlugin=device_plugin(container=own, initContainer=plain))
    assert pod["containers"][0]["securityContext"] == context
    assert pod["initContainers"][0]["securityContext"] == {"privileged": True}
    pod = pod_of(devicePlugin=device_plugin(container=plain, initContainer=own))
    assert pod["containers"][0]["securityContext"] == {"privileged": True}
    assert pod["initContainers"][0]["securityContext"] == context


def test_an_own_volume_or_mount_replaces_its_preset():
    volume = {"name": "cdi", "hostPath": {"path": "/run/cdi"}}
    mount = {"name": "cdi", "mountPath": "/var/run/cdi", "mountPropagation": "HostToContainer"}
    plain = pod_of(dra=dra())
    pod = pod_of(dra=dra(container={"image": "a", "volumeMounts": [mount]}, volumes=[volume]))
    assert pod["volumes"] == [*plain["volumes"][:2], volume]
    mounts = plain["containers"][0]["volumeMounts"]
    assert pod["containers"][0]["volumeMounts"] == [*mounts[:2], mount]
