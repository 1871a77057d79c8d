"""A taint withdraws ready from the Modules that do not tolerate it, and never unloads one."""

from kmm import labels
from kmm.api.core import NODES
from kmm.sandbox.nodes.objects import PODS
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import (
    forget,
    plugins,
    steps,
    wait_counts,
    wait_deleted,
    wait_for,
    wait_steps,
    watching,
    withdrawn,
    workers_made,
)


def toleration(key):
    return {"key": key, "operator": "Exists"}


def test_a_cordon_starts_no_worker_and_touches_only_modules_that_do_not_tolerate_it(cluster):
    node = cluster.add_node()
    spec = {"moduleLoader": build.loader(), "devicePlugin": build.device_plugin()}
    cluster.create(build.module(**spec))
    cluster.create(build.module("nic", **spec, tolerations=[build.CORDON]))
    cluster.wait_ready()
    cluster.wait_ready("nic")
    made = workers_made(cluster)
    forget(node)

    with watching(cluster, NODES) as changes:
        cluster.cordon(node)
        wait_steps(node, "plugin-stop")
        assert not cluster.is_ready(node)
        wait_counts(cluster, "devicePlugin", 0, 0, 0)
        cluster.uncordon(node)
        wait_steps(node, "plugin-stop", "plugin-start")
        assert cluster.is_ready(node)
    assert workers_made(cluster) == made
    assert not [label for label in withdrawn(changes) if ".nic." in label]


def test_a_node_is_eligible_only_if_every_taint_that_counts_is_tolerated(cluster):
    def tainted(*taints):
        return cluster.add_node(taints=[{"key": k, "effect": e} for k, e in taints], wait=False)

    tolerated = tainted(("a", "NoSchedule"), ("b", "NoExecute"), ("soft", "PreferNoSchedule"))
    partly = tainted(("a", "NoSchedule"), ("c", "NoSchedule"))
    partly.wait_for_taints()
    tolerations = [toleration("a"), toleration("b")]
    spec = {"moduleLoader": build.loader(), "dra": build.dra(), "tolerations": tolerations}
    with watching(cluster, PODS) as changes:
        cluster.create(build.module(**spec))
        wait_counts(cluster, "dra", 1, 1, 1)
    made = [new for old, new in changes if not old]
    assert {pod.action or pod.role for pod in made} >= {"Load", "dra"}
    for pod in made:
        assert {each.key for each in pod.spec.tolerations} >= {"a", "b", labels.UPGRADING_TAINT}
    wait_counts(cluster, "moduleLoader", 1, 1, 1)
    wait_for(cluster, "Ready", "Tainted", partly, "c:NoSchedule")
    assert (steps(tolerated), steps(partly)) == (["load", "plugin-start"], [])

    cluster.edit(tolerations=[*tolerations, toleration("c")])
    wait_counts(cluster, "dra", 2, 2, 2)

    cluster.taint(partly, "d", "NoExecute")
    eventually(lambda: not cluster.is_ready(partly) and not plugins(cluster, partly))
    assert cluster.key() in partly.loaded
    cluster.delete("Module", "gpu")
    wait_deleted(cluster)


def test_a_module_that_selects_anothers_ready_label_loads_after_it_and_outlasts_a_cordon(cluster):
    node, base, top = cluster.add_node(), cluster.key("base"), cluster.key("top")

    def order():
        return [(each.what, each.subject) for each in node.history if each.what != "pull"]

    selector = {labels.ready(*base): ""}
    cluster.create(build.module("top", moduleLoader=build.loader(), selector=selector))
    cluster.create(build.module("base", moduleLoader=build.loader()))
    eventually(lambda: cluster.is_ready(node, "top"))

    cluster.cordon(node)
    eventually(lambda: not cluster.is_ready(node, "base") and not cluster.is_ready(node, "top"))
    wait_counts(cluster, "moduleLoader", 0, 1, 1, name="top")
    cluster.uncordon(node)
    eventually(lambda: cluster.is_ready(node, "top"))
    assert order() == [("load", base), ("load", top)]
    assert len(workers_made(cluster)) == 2

    forget(node)
    node.reboot()
    eventually(lambda: len(order()) == 3 and cluster.is_ready(node, "top"))
    assert order() == [("boot", None), ("load", base), ("load", top)]

    forget(node)
    cluster.delete("Module", "base")
    wait_deleted(cluster, "base")
    assert order() == [("unload", top), ("unload", base)]
