import os
import pty
import re
from contextlib import suppress

from kmm import labels
from tests.harness import build
from tests.harness.waiting import eventually

NEXT = "registry.example.com/gpu-kmod:v2"


def install(cluster, **policy):
    policy = {"strategy": "Rolling", "minReadySeconds": 0, **policy}
    cluster.create(build.module(moduleLoader=build.loader(), upgradePolicy=policy))
    cluster.wait_ready()


def revision(cluster):
    return cluster.get("Module", "gpu")["status"]["rollout"]["revision"]


def test_a_paused_rollout_times_out_and_a_resumed_one_is_followed_to_its_end(cluster, admin):
    nodes = cluster.add_nodes(2)
    install(cluster)
    assert "nothing to retry" in admin("rollout", "retry", "gpu", code=1).stderr
    assert admin("rollout", "pause", "gpu").stdout == f"{cluster.key()} paused\n"
    assert "already paused" in admin("rollout", "pause", "gpu").stdout
    installed = eventually(lambda: revision(cluster))
    cluster.edit(moduleLoader=build.loader(NEXT))
    eventually(lambda: revision(cluster) != installed)
    eventually(lambda: cluster.condition("Progressing")["reason"] == "Paused")

    late = admin("rollout", "status", "gpu", "--timeout", "1ms", code=1)
    assert "0 of 2 nodes updated\n  Paused" in late.stdout
    assert f"{nodes[0].name}, {nodes[1].name}: WaitingForTurn" in late.stdout
    assert late.stderr == f"Error: timed out waiting for {cluster.key()}\n"

    screen, terminal = pty.openpty()
    following = admin.start("rollout", "status", "gpu", "--timeout", "2m", stdout=terminal)
    os.close(terminal)
    drawn = b""
    while b"Paused" not in drawn:
        drawn += os.read(screen, 4096)
    admin("rollout", "resume", "gpu")
    with suppress(OSError), open(screen, "rb", buffering=0) as rest:  # Linux ends it with EIO.
        while chunk := rest.read(4096):
            drawn += chunk
    assert following.wait(60) == 0
    assert [node.loaded[cluster.key()] for node in nodes] == [NEXT, NEXT]
    assert "━" in drawn.decode()
    assert b"is rolled out: 2 of 2 nodes updated" in drawn
    assert "paused" not in cluster.get("Module", "gpu")["spec"]["upgradePolicy"]


def test_a_failed_rollout_exits_with_its_cause_and_can_be_retried(cluster, admin):
    node = cluster.add_node()
    install(cluster, progressDeadlineSeconds=8)
    with cluster.faults.fail_load("Unknown symbol in module", image=NEXT):
        cluster.edit(moduleLoader=build.loader(NEXT))
        failed = admin.start("rollout", "status", "gpu", "--timeout", "2m")
        assert failed.wait(150) == 1
    last_line = failed.said().splitlines()[-1]
    assert f"{node.name} missed its deadline" in last_line
    eventually(lambda: node.loaded[cluster.key()] == build.IMAGE)
    eventually(lambda: admin.rows("rollout", "history", "gpu")[0]["NODES"] == "1")
    rows = admin.rows("rollout", "history", "gpu")
    assert [(r["REVISION"], r["NODES"], r["NOTE"], r["IMAGES"]) for r in rows] == [
        ("1", "1", "last-good", build.IMAGE),
        ("2", "0", "current,failed", NEXT),
    ]

    cluster.manager.stop()
    admin("rollout", "retry", "gpu")
    progress = admin.json("rollout", "status", "gpu", "--no-watch")
    assert (progress["done"], progress["failure"]) == (False, ""), "the old failure is void"
    cluster.edit(upgradePolicy={"progressDeadlineSeconds": 600})
    cluster.manager.start()
    assert admin.start("rollout", "status", "gpu", "--timeout", "2m").wait(150) == 0
    assert node.loaded[cluster.key()] == NEXT


def test_a_lasting_failure_ends_the_wait_under_any_strategy(cluster, admin):
    cluster.add_node()
    cluster.faults.fail_load("Key was rejected by service")
    policy = {"progressDeadlineSeconds": 1, "minReadySeconds": 0}
    cluster.create(build.module(moduleLoader=build.loader(), upgradePolicy=policy))
    failed = admin.start("rollout", "status", "gpu", "--timeout", "2m")
    assert failed.wait(150) == 1
    assert "Key was rejected by service" in failed.said().splitlines()[-1]
    assert "paused" in admin("rollout", "pause", "gpu").stdout
    cluster.edit(upgradePolicy={"strategy": "Manual", "paused": None})
    assert "is Manual, not Rolling" in admin("rollout", "pause", "gpu", code=1).stderr


def test_a_rollout_of_a_plugin_alone_is_counted_aborted_and_undone(cluster, admin):
    first, second = cluster.add_nodes(2)
    policy = {"strategy": "Rolling", "minReadySeconds": 0}
    cluster.create(build.module(dra=build.dra(), upgradePolicy=policy))
    cluster.wait_ready()
    assert "no other proven revision" in admin("rollout", "abort", "gpu", code=1).stderr
    cluster.hold_device(second)

    def history():
        revisions = admin.json("rollout", "history", "gpu")["revisions"]
        return [(each["number"], each["outcome"], each["nodes"]) for each in revisions]

    eventually(lambda: history() == [(1, "Proven", 2)])
    windows = [{"schedule": "0 0 29 2 *", "duration": "1m"}]
    # Under another name the driver cannot serve the holder, who must therefore leave first.
    renamed = build.dra("next.example.com", image="plugin:2")
    cluster.edit(dra=renamed, upgradePolicy={"windows": windows})
    eventually(lambda: cluster.condition("Progressing")["reason"] == "WaitingForWindow")
    waiting = admin("rollout", "status", "gpu", "--no-watch").stdout
    assert re.search(r"0 of 2 nodes updated\n.*next window opens at \d+-02-29T00:00:00Z", waiting)

    cluster.edit(upgradePolicy={"windows": None})
    eventually(lambda: "holder (not evicted" in cluster.condition("Ready")["message"])
    progress = admin.json("rollout", "status", "gpu", "--no-watch")
    assert (progress["updated"], progress["total"]) == (1, 2)
    said = admin("status", "gpu").stdout
    assert f"Draining on {second.name}: {cluster.namespace}/holder (not evicted" in said
    assert said.count(second.name) == 2, "it has a row and a cause, and no second state"
    assert history() == [(1, "Proven", 1), (2, "Proven", 1)]

    assert "go back to revision 1" in admin("rollout", "abort", "gpu").stdout
    assert "it was aborted" in admin("rollout", "status", "gpu", "--timeout=2m", code=1).stderr
    assert history() == [(1, "Proven", 2), (2, "Aborted", 0)]
    assert cluster.get("Module", "gpu")["spec"]["dra"]["container"]["image"] == "plugin:2"

    flux = {"labels": {"kustomize.toolkit.fluxcd.io/name": "drivers"}}
    cluster.patch("Module", "gpu", {"metadata": flux})
    assert "Flux manages" in admin("rollout", "undo", "gpu").stderr
    assert cluster.get("Module", "gpu")["spec"]["dra"] == build.dra()
    assert "2 of 2 nodes updated" in admin("rollout", "status", "gpu", "--timeout=2m").stdout
    assert history() == [(2, "Aborted", 0), (3, "Proven", 2)]
    assert labels.ROLLOUT_ABORT not in cluster.get("Module", "gpu")["metadata"].get(
        "annotations", {}
    )
    assert [h.what for h in first.history].count("plugin-start") == 3


def test_a_held_removal_goes_on_once_it_is_approved(cluster, admin):
    nodes = cluster.add_nodes(2)
    install(cluster, maxRemovals=1)
    assert "nothing to approve" in admin("rollout", "approve", "gpu", code=1).stderr
    cluster.edit(selector={"example.com/gpu": "ture"})
    eventually(lambda: cluster.condition("Stalled")["reason"] == "RemovalHeld")
    assert all(node.loaded for node in nodes)
    assert "approved: 2 nodes would lose the driver" in admin("rollout", "approve", "gpu").stdout
    eventually(lambda: not any(node.loaded for node in nodes))
