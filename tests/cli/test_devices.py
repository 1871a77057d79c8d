"""Device taints and health reports need feature gates, so an API server of their own."""

from kmm.sandbox.controlplane import ControlPlane
from kmm.sandbox.manager import install_chart
from tests.harness import build
from tests.harness.objects import Objects

GATES = {"feature-gates": "DRADeviceTaints=true,ResourceHealthStatus=true"}
OTHER = "nic.example.com"


def publish(api, driver, generation, devices):
    pool = {"name": "node-1", "generation": generation, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": "node-1", "pool": pool, "devices": devices}
    api.create({"kind": "ResourceSlice", "metadata": {"generateName": "s-"}, "spec": spec})


def hold(api, name, driver, resource_id, health, ready="True"):
    """Write what the scheduler, the driver and the kubelet would, for a device of that name."""
    spec = build.claim_template()["spec"]["spec"]
    api.create({"kind": "ResourceClaim", "metadata": {"name": name}, "spec": spec})
    pod = build.pod(name, claim="unused", nodeName="node-1")
    pod["spec"]["resourceClaims"] = [{"name": "device", "resourceClaimName": name}]
    uid = api.create(pod)["metadata"]["uid"]
    device = {"driver": driver, "pool": "node-1", "device": name}
    on_node = {"key": "metadata.name", "operator": "In", "values": ["node-1"]}
    condition = {"type": "Ready", "status": ready, "reason": "Checked", "message": ""}
    condition["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    status = {
        "allocation": {
            "devices": {"results": [device | {"request": "device"}]},
            "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
        },
        "reservedFor": [{"resource": "pods", "name": name, "uid": uid}],
        "devices": [device | {"conditions": [condition]}],
    }
    api.patch("ResourceClaim", name, {"status": status}, status=True)
    report = {"name": "claim:device", "resources": [{"resourceID": resource_id, "health": health}]}
    container = {"name": "app", "allocatedResourcesStatus": [report]}
    api.patch("Pod", name, {"status": {"containerStatuses": [container]}}, status=True)


def test_devices_are_counted_by_driver_newest_generation_and_identity(kmm):
    with ControlPlane(api_server_flags=GATES) as plane:
        install_chart(plane)
        api = Objects(plane.kubeconfig)
        api.create({"kind": "ServiceAccount", "metadata": {"name": "default"}})
        api.create({"kind": "Node", "metadata": {"name": "node-1", "labels": build.SELECTOR}})
        api.create(build.module(dra=build.dra()))
        tainted = {"name": "e", "taints": [{"key": "example.com/hot", "effect": "NoSchedule"}]}
        publish(api, build.DRIVER, 1, [{"name": "stale"}])
        publish(api, build.DRIVER, 2, [*({"name": name} for name in "abcd"), tainted])
        publish(api, OTHER, 1, [tainted])
        hold(api, "a", build.DRIVER, "example.com/gpu=a", "Healthy")
        hold(api, "b", build.DRIVER, f"{build.DRIVER}/node-1/b", "Unhealthy")
        hold(api, "c", build.DRIVER, "example.com/gpu=c", "Unhealthy", ready="False")
        hold(api, "d", build.DRIVER, "example.com/gpu=d", "Unknown", ready="False")
        hold(api, "x", OTHER, "example.com/nic=x", "Unhealthy", ready="False")

        (module,) = kmm.json("status", "--kubeconfig", plane.kubeconfig)["modules"]

    unhealthy = ["example.com/gpu=c", f"{build.DRIVER}/node-1/b", f"{build.DRIVER}/node-1/d"]
    assert module["nodes"][0]["devices"] == {"published": 5, "tainted": 1, "unhealthy": unhealthy}
