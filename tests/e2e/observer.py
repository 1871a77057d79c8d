"""What the scenarios read from the cluster and the guest."""

import json
import subprocess
import sys
import time
from pathlib import Path

from kmm.sandbox.processes import wait_for


def eventually(what, check, timeout=600):
    # Asked rarely, since each question takes time from the guest.
    return wait_for(what, lambda: check() or time.sleep(2), timeout)


class Observer:
    module = ""
    """The Module whose status it reads."""

    def __init__(self, plane, guest):
        self.plane = plane
        self.guest = guest

    def loaded(self):
        """The guest's /proc/modules: each module's size, use count and users."""
        rows = map(str.split, self.guest.sh("cat /proc/modules").splitlines())
        return {name: fields for name, *fields in rows}

    def condition(self, kind, reason=None, module=None):
        """The Module's condition if it is of the current spec, and true or has that reason."""
        read = self.read(module)
        current = (kind, read["metadata"]["generation"])
        for found in read.get("status", {}).get("conditions", []):
            if (found["type"], found.get("observedGeneration")) == current:
                is_wanted = found["reason"] == reason if reason else found["status"] == "True"
                return found if is_wanted else {}
        return {}

    def status(self):
        return self.read().get("status", {})

    def read(self, module=None):
        name = f"--field-selector=metadata.name={module or self.module}"
        (found,) = self.get("modules", "-n", "hello", name)
        return found

    def edit(self, module=None, **spec):
        target = ("module", module or self.module, "-n", "hello")
        self.plane.kubectl("patch", *target, "--type=merge", "-p", json.dumps({"spec": spec}))

    def events(self, reason):
        found = self.get("events", "-A", f"--field-selector=reason={reason}")
        return [event["message"] for event in found]

    def kmm(self, *arguments, code=0):
        """Run the command line, which must exit with `code`, and return its output."""
        command = [Path(sys.executable).with_name("kmm"), *arguments, "--namespace=hello"]
        # None of the user's variables may point it at another cluster, or at a proxy.
        env = {"KUBECONFIG": str(self.plane.kubeconfig)}
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert result.returncode == code, result
        return result.stdout

    def node(self):
        (node,) = self.get("nodes")
        return node

    def pods(self, *selection):
        return [pod["metadata"]["name"] for pod in self.get("pods", *selection)]

    def get(self, *arguments):
        return json.loads(self.plane.kubectl("get", *arguments, "-o", "json"))["items"]
