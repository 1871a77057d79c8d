"""What the commands say of a node whose devices are gone."""

import tarfile

import yaml

from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import wait_for

RESOURCE = "example.com/gpu"
LOSS = "it offers 0 of the 2 devices that it had"


def test_a_dead_card_shows_in_every_command_and_fails_no_release(cluster, admin, tmp_path):
    broken, healthy = cluster.add_nodes(2)
    policy = {"minReadySeconds": 0, "resourceNames": [RESOURCE]}
    spec = {"moduleLoader": build.loader(), "devicePlugin": build.device_plugin()}
    cluster.create(build.module(upgradePolicy=policy, **spec))
    eventually(lambda: [row["DEVICES"] for row in admin.rows("status")] == ["2", "2"])
    cluster.wait_ready()
    cluster.wait_quiet(1)
    cluster.faults.device_count(0, node=broken.name)
    cluster.edit(upgradePolicy={"progressDeadlineSeconds": 1})
    wait_for(cluster, "Degraded", "Unhealthy")
    cluster.edit(upgradePolicy={"progressDeadlineSeconds": None})

    rows = admin.rows("status", "-o", "wide")
    assert [(r["STATE"], r["DEVICES"]) for r in rows] == [("Unhealthy", "0"), ("Ready", "2")]
    node = admin.json("status")["modules"][0]["nodes"][1]
    wide = [rows[1][column] for column in ("IMAGE", "DIGEST", "SINCE")]
    assert wide == [build.IMAGE, node["digest"], node["loadedAt"]]
    assert node["digest"].startswith("sha256:")

    steps = admin.json("explain", "gpu", broken.name)["steps"]
    results = {each["step"]: each["result"] for each in steps if each["result"] != "ok"}
    assert results == {"Devices": "fail", "Health": "fail", "Repair": "no"}

    repairing = build.module(upgradePolicy=policy, repair={"steps": ["Reboot"]}, **spec)
    planned = admin("plan", "-f", "-", stdin=yaml.safe_dump(repairing))
    assert f"{broken.name} is Unhealthy, and its next repair is Reboot" in planned.output

    admin("support-bundle", tmp_path / "bundle.tar.gz")
    with tarfile.open(tmp_path / "bundle.tar.gz") as bundle:
        for name in ("status", "modules", "nodes"):
            assert LOSS in bundle.extractfile(f"kmm-support/{name}.json").read().decode()

    newer = build.IMAGE.replace(":v1", ":v2")
    cluster.edit(moduleLoader=build.loader(newer))
    said = admin("rollout", "status", "gpu", "--timeout", "2m").stdout
    assert f"is rolled out: 2 of 2 nodes updated; unhealthy: {broken.name}" in said
    assert [node.loaded[cluster.key()] for node in (broken, healthy)] == [newer] * 2
