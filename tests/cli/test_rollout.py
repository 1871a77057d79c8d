import os
import pty
from contextlib import suppress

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
    assert "is Manual, not Rolling" in admin("rollout", "pause", "gpu", code=1).stderr
