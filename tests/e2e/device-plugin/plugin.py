"""A device plugin that tells its Pods the version of the kernel module. Usage: plugin.py HEALTH"""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import kubelet_pb2
import kubelet_pb2_grpc

FOLDER = Path("/var/lib/kubelet/device-plugins")
MODULE = Path("/sys/module/ifb")
VERSION = (MODULE / "version").read_text().strip()


class Plugin(kubelet_pb2_grpc.DevicePluginServicer):
    def GetDevicePluginOptions(self, request, context):
        return kubelet_pb2.Empty()

    def ListAndWatch(self, request, context):
        yield kubelet_pb2.Devices(devices=[kubelet_pb2.Device(id="0", health=sys.argv[1])])
        while MODULE.exists():
            time.sleep(2)
        yield kubelet_pb2.Devices(devices=[kubelet_pb2.Device(id="0", health="Unhealthy")])
        threading.Event().wait()

    def Allocate(self, request, context):
        grant = kubelet_pb2.Grant(envs={"DRIVER_VERSION": VERSION})
        return kubelet_pb2.Grants(containers=[grant] * len(request.containers))


def main():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    server = grpc.server(ThreadPoolExecutor(4))
    kubelet_pb2_grpc.add_DevicePluginServicer_to_server(Plugin(), server)
    server.add_insecure_port(f"unix:{FOLDER}/ifb.sock")
    server.start()
    # Some releases of gRPC send the socket's path as the authority, which the kubelet refuses.
    options = [("grpc.default_authority", "localhost")]
    with grpc.insecure_channel(f"unix:{FOLDER}/kubelet.sock", options) as channel:
        plugin = kubelet_pb2.Plugin(
            version="v1beta1", endpoint="ifb.sock", resource_name="example.com/ifb"
        )
        kubelet_pb2_grpc.RegistrationStub(channel).Register(plugin, wait_for_ready=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
