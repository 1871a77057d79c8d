"""A wrong Module says what is wrong with it, keeps what it has, and stops no other."""

from contextlib import contextmanager

from informers.transport import ApiError
from kmm.api.module import MODULES
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import steps, wait_deleted, wait_for

BINDING = "ValidatingAdmissionPolicyBinding", "kmm-operator-modules"
UNTAGGED = build.loader("registry.example.com/untagged")


def admits_anything(cluster):
    try:
        path = cluster.client.path(MODULES, cluster.namespace)
        probe = build.module(moduleLoader=UNTAGGED, name="probe")
        cluster.client.transport.request("POST", path, query={"dryRun": "All"}, body=probe)
    except ApiError as error:
        if error.code != 422:
            raise
        return False
    return True


@contextmanager
def without_admission(cluster):
    """Store Modules as they could be before a rule existed."""
    binding = cluster.get(*BINDING)
    cluster.delete(*BINDING)
    try:
        eventually(lambda: admits_anything(cluster))
        yield
    finally:
        del binding["metadata"]["resourceVersion"]
        cluster.create(binding)
        eventually(lambda: not admits_anything(cluster))


def test_an_invalid_module_names_the_field_keeps_its_driver_and_can_be_deleted(cluster):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    cluster.wait_ready()
    with without_admission(cluster):
        cluster.edit(moduleLoader=build.loader(kernelMappings=[{"regexp": "(?<!"}]))
        cluster.create(build.module("both", dra=build.dra(), devicePlugin=build.device_plugin()))
        cluster.create(build.module("n" * 63, moduleLoader=build.loader()))
    cluster.create(build.module("nic", moduleLoader=build.loader()))

    cluster.wait_ready("nic")
    wait_for(cluster, "Degraded", "InvalidSpec", "kernelMappings[0].regexp")
    wait_for(cluster, "Degraded", "InvalidSpec", "devicePlugin", name="both")
    wait_for(cluster, "Degraded", "InvalidSpec", "metadata.name", name="n" * 63)
    assert steps(node, cluster.key()) == ["load", "plugin-start"]
    assert cluster.is_ready(node)
    assert len(cluster.list("DaemonSet")) == 1

    for name in ("gpu", "both", "n" * 63):
        cluster.delete("Module", name)
    wait_deleted(cluster)
    eventually(lambda: len(cluster.list("Module")) == 1)


def test_a_write_that_the_server_refuses_is_quoted_and_stops_no_other_module(cluster):
    cluster.expects_admission_refusals = True
    node = cluster.add_node()
    loader = build.loader() | {"serviceAccountName": "absent"}
    cluster.create(build.module("account", moduleLoader=loader))
    container = {"image": build.PLUGIN_IMAGE, "volumeMounts": [{"name": "x", "mountPath": "/x"}]}
    cluster.create(build.module("mount", devicePlugin={"container": container}))
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))

    cluster.wait_ready()
    wait_for(cluster, "Degraded", "WriteFailed", node, '"absent" not found', name="account")
    wait_for(cluster, "Degraded", "WriteFailed", "volumeMounts", name="mount")

    cluster.edit("account", moduleLoader={"serviceAccountName": None})
    cluster.edit("mount", devicePlugin={"volumes": [{"name": "x", "emptyDir": {}}]})
    cluster.wait_ready("account")
    cluster.wait_ready("mount")


def test_a_plugin_whose_pods_are_refused_says_why(cluster):
    cluster.expects_admission_refusals = True
    cluster.add_node()
    cluster.create(build.module(dra=build.dra(serviceAccountName="absent")))
    wait_for(cluster, "Degraded", "PluginFailed", '"absent" not found')
    cluster.edit(dra={"serviceAccountName": None})
    cluster.wait_ready()
