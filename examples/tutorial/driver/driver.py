"""A DRA driver for /dev/hello. KMM provides the mounts and the environment that it reads."""

import json
import os
import signal
import ssl
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dra_pb2
import dra_pb2_grpc
import grpc
import health_pb2
import health_pb2_grpc
import registration_pb2
import registration_pb2_grpc

DRIVER = "hello.example.com"
CDI_KIND = f"{DRIVER}/device"
NODE = os.environ["NODE_NAME"]
MODULE = Path("/sys/module/hello")
PLUGIN_SOCKET = Path(os.environ["KUBELET_PLUGINS_DIRECTORY_PATH"], DRIVER, "dra.sock")
REGISTRATION_SOCKET = Path(os.environ["KUBELET_REGISTRAR_DIRECTORY_PATH"], f"{DRIVER}.sock")
CREDENTIALS = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def api(path, apply=None):
    """Read an object of resource.k8s.io, or apply one."""
    server = "https://{KUBERNETES_SERVICE_HOST}:{KUBERNETES_SERVICE_PORT}".format_map(os.environ)
    request = urllib.request.Request(
        f"{server}/apis/resource.k8s.io/v1/{path}",
        method="PATCH" if apply else "GET",
        data=json.dumps(apply).encode() if apply else None,
        headers={
            "Authorization": f"Bearer {(CREDENTIALS / 'token').read_text()}",
            "Content-Type": "application/apply-patch+yaml",
        },
    )
    tls = ssl.create_default_context(cafile=CREDENTIALS / "ca.crt")
    with urllib.request.urlopen(request, context=tls, timeout=30) as response:
        return json.load(response)


def publish():
    """Offer the node's one device. The kubelet withdraws it when the driver has gone."""
    name = f"{NODE}-{DRIVER}"
    version = (MODULE / "version").read_text().strip()
    resource_slice = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": name},
        "spec": {
            "driver": DRIVER,
            "nodeName": NODE,
            "pool": {"name": NODE, "generation": 1, "resourceSliceCount": 1},
            "devices": [{"name": "hello", "attributes": {"driverVersion": {"string": version}}}],
        },
    }
    api(f"resourceslices/{name}?fieldManager={DRIVER}&force=true", apply=resource_slice)


def cdi_file(claim):
    return Path(os.environ["CDI_ROOT"], f"{DRIVER}-{claim.uid}.json")


def prepare(claim):
    """Tell the container runtime, through CDI, to give /dev/hello to the claim's containers."""
    edits = {"deviceNodes": [{"path": "/dev/hello"}]}
    spec = {
        "cdiVersion": "0.5.0",
        "kind": CDI_KIND,
        "devices": [{"name": claim.uid, "containerEdits": edits}],
    }
    cdi_file(claim).write_text(json.dumps(spec))
    status = api(f"namespaces/{claim.namespace}/resourceclaims/{claim.name}")["status"]
    print("prepared", claim.name)
    return dra_pb2.Prepared(
        devices=[
            dra_pb2.Device(
                request_names=[result["request"]],
                pool_name=result["pool"],
                device_name=result["device"],
                cdi_device_ids=[f"{CDI_KIND}={claim.uid}"],
            )
            for result in status["allocation"]["devices"]["results"]
            if result["driver"] == DRIVER
        ]
    )


def unprepare(claim):
    cdi_file(claim).unlink(missing_ok=True)
    print("unprepared", claim.name)
    return dra_pb2.Unprepared()


class Plugin(dra_pb2_grpc.DRAPluginServicer):
    def NodePrepareResources(self, request, context):
        return dra_pb2.PrepareReply(claims={c.uid: prepare(c) for c in request.claims})

    def NodeUnprepareResources(self, request, context):
        return dra_pb2.UnprepareReply(claims={c.uid: unprepare(c) for c in request.claims})


class Registration(registration_pb2_grpc.RegistrationServicer):
    def GetInfo(self, request, context):
        return registration_pb2.PluginInfo(
            type="DRAPlugin",
            name=DRIVER,
            endpoint=str(PLUGIN_SOCKET),
            supported_versions=["v1.DRAPlugin"],
        )

    def NotifyRegistrationStatus(self, request, context):
        if request.plugin_registered:
            # Not sooner: a kubelet that starts deletes the slices of unregistered drivers.
            publish()
        print("registered" if request.plugin_registered else f"refused: {request.error}")
        return registration_pb2.Empty()


class Health(health_pb2_grpc.HealthServicer):
    def Check(self, request, context):
        return health_pb2.Answer(status="SERVING" if MODULE.exists() else "NOT_SERVING")


def serve(address, add, servicer):
    server = grpc.server(ThreadPoolExecutor(2))
    add(servicer, server)
    server.add_insecure_port(address)
    server.start()
    return server


def main():
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    PLUGIN_SOCKET.parent.mkdir(exist_ok=True)
    probe_address = f"[::]:{os.environ['HEALTHCHECK_PORT']}"
    servers = [
        serve(probe_address, health_pb2_grpc.add_HealthServicer_to_server, Health()),
        serve(f"unix:{PLUGIN_SOCKET}", dra_pb2_grpc.add_DRAPluginServicer_to_server, Plugin()),
        serve(
            f"unix:{REGISTRATION_SOCKET}",
            registration_pb2_grpc.add_RegistrationServicer_to_server,
            Registration(),
        ),
    ]
    stop.wait()
    for server in reversed(servers):
        server.stop(grace=5).wait()


if __name__ == "__main__":
    main()
