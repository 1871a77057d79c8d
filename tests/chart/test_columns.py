from kmm.sandbox.nodes.fleet import KERNEL
from tests.harness import build


def test_kubectl_get_shows_how_far_each_module_and_node_has_got(cluster):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    cluster.create(build.module("nic", moduleLoader=build.loader(modprobe={"moduleName": "nic"})))
    cluster.wait_ready()
    cluster.wait_ready("nic")
    cluster.wait_quiet(seconds=1)

    def row(*what):
        """Without the age."""
        table = cluster.plane.kubectl("get", *what, "-n", cluster.namespace, "--no-headers")
        return table.split()[:-1]

    reason = cluster.condition("Ready")["reason"]
    assert row("module", "gpu") == ["gpu", "True", "1", "1", "1", reason]
    name, kernel, *modules = row("nmc", str(node))
    assert (name, kernel, sorted(modules)) == (str(node), KERNEL, ["gpu", "gpu", "nic", "nic"])
