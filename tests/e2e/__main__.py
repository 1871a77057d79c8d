"""`make e2e`: runs the scenario, and leaves the logs in build/e2e."""

import shutil
import time
from contextlib import contextmanager, suppress

from kmm.sandbox import SandboxError
from kmm.sandbox.controlplane import ControlPlane
from tests.e2e import images, vm
from tests.e2e.scenario import Scenario

LOGS = images.PROJECT / "build/e2e"


@contextmanager
def timed(name):
    print(f"{name.replace('_', ' ')} ...", end=" ", flush=True)
    start = time.monotonic()
    yield
    print(f"{time.monotonic() - start:.0f} s", flush=True)


def save_state(plane, guest):
    with suppress(SandboxError, OSError):
        events = plane.kubectl("get", "events", "-A", "--sort-by=.metadata.creationTimestamp")
        (LOGS / "events.txt").write_text(events)
        (LOGS / "journal.txt").write_text(guest.sh("journalctl --no-pager | grep -v qemu-ga"))
        (LOGS / "pods.txt").write_text(guest.sh("tail -n 500 /var/log/pods/*/*/*.log"))
        kinds = "nodes,pods,daemonsets,resourceclaims,resourceslices,modules,nodemodulesconfigs"
        (LOGS / "objects.yaml").write_text(plane.kubectl("get", kinds, "-A", "-o", "yaml"))


def main():
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)
    print(f"Logs go to {LOGS}")
    with timed("the guest and the images build"):
        built = images.build_all(*vm.guest_kernels())
    with ControlPlane() as plane:
        try:
            with timed("the control plane, the registry and the guest start"):
                plane.start_controllers()
                registry = images.Registry(plane.workspace, built)
                guest = vm.Guest(plane, registry.port, images.LARGE)
            try:
                for step in Scenario(plane, guest, registry).steps():
                    with timed(step.__name__):
                        step()
            finally:
                save_state(plane, guest)
        finally:
            for log in plane.workspace.path.glob("*.log"):
                shutil.copy(log, LOGS)
    print("passed")


if __name__ == "__main__":
    main()
