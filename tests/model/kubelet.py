"""What the nodes do with their Pods. The referee is told of each step as it is taken."""

import json
from datetime import timedelta

from kmm import labels
from tests.model.objects import (
    DRIVER,
    NAMESPACE,
    group_of,
    has_disk_pressure,
    image_of,
    is_deleting,
    is_up,
    kernel_module_of,
    labels_of,
    release_of,
    require,
)
from tests.model.world import Defect

EVICTED = {"phase": "Failed", "reason": "Evicted", "message": "The node had DiskPressure."}


def exited(code, message="", name="worker", phase=None):
    ended = {"exitCode": code, "message": message or ("modprobe: FATAL" if code else "")}
    container = {"name": name, "imageID": "pulled", "state": {"terminated": ended}}
    phase = phase or ("Running" if code else "Succeeded")
    return {"phase": phase, "containerStatuses": [container], "initContainerStatuses": None}


class Kubelet:
    def __init__(self, world, referee):
        self.world, self.storage, self.referee = world, world.storage, referee

    def run_pod(self, pod):
        """Take one Pod one step on."""
        name, pod_name = pod["spec"]["nodeName"], pod["metadata"]["name"]
        node = self.world["nodes"][name]
        finished = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
        if not is_up(node) or pod["metadata"]["uid"] in self.world.machines[name].stuck:
            return
        if pod_name.startswith("job-"):
            # Only its DRA driver can take a device back.
            is_stuck = self.world.machines[name].user == "dra" and not self.world.plugins(name)
            if is_deleting(pod) and not is_stuck:
                self.world.end_user(name)
        elif is_deleting(pod):
            self._stop_plugin(name, pod_name)
            self._report(pod, {} if finished else {"phase": "Failed", "conditions": []})
            self.storage.delete("pods", pod_name, force=True)
        elif labels.ROLE in labels_of(pod):
            self._run_plugin(pod, name)
        elif labels.MODULE_NAME not in labels_of(pod):
            running = [{"name": "main", "state": {"running": {}}}]
            self._report(pod, {"phase": "Running", "containerStatuses": running})
        elif not finished and has_disk_pressure(node):
            # It refuses new Pods and evicts running ones. Only a plugin is critical.
            self._report(pod, EVICTED)
        elif not finished:
            self._report(pod, self._run_to_completion(pod, name))
        self.referee.after_step(name)

    def finish_while_stopping(self, pod):
        """A worker ignores SIGTERM, so one that has started ends its work before its Pod goes."""
        self._report(pod, self._run_to_completion(pod, pod["spec"]["nodeName"]))
        self.storage.delete("pods", pod["metadata"]["name"], force=True)

    def withdraw_devices(self, name):
        """A while after a device plugin has stopped, its devices are no longer allocatable."""
        world, machine = self.world, self.world.machines[name]
        since, lag = machine.plugin_stopped_at, timedelta(seconds=world.allocatable_lag)
        if since and world.now >= since + lag and is_up(world["nodes"][name]):
            self._set_allocatable(name, {})

    def _report(self, pod, status):
        if not status.items() <= pod.get("status", {}).items():
            self.storage.patch("pods", pod["metadata"]["name"], {"status": status})

    def _fails(self, name, what):
        broken = bool({what, f"{what} on {name}"} & self.world.broken_images)
        self.world.failed[name] = self.world.failed[name] - {what} | ({what} if broken else set())
        self.referee.has_run(name, what, failed=broken)
        return broken

    # Plugins.

    def _run_plugin(self, pod, name):
        machine, pod_name = self.world.machines[name], pod["metadata"]["name"]
        starts = pod_name not in machine.running
        if starts:
            machine.running[pod_name] = pod
            self.referee.plugin_starts(name, pod)
        works = not self._fails(name, image_of(pod))
        (machine.ready.add if works else machine.ready.discard)(pod_name)
        ready = [{"type": "Ready", "status": str(works)}]
        self._report(pod, {"phase": "Running", "conditions": ready})
        # A plugin's Pod is ready before its devices are known.
        if not starts and labels_of(pod)[labels.ROLE] == "device-plugin":
            resource = self.world.resources[image_of(pod)]
            self._set_allocatable(name, {resource: str(self.world.devices_on(name))})
        elif not starts and works:
            self._publish_slice(name, self.world.devices_on(name))

    def _stop_plugin(self, name, pod_name):
        """A DRA driver's slice outlives it."""
        machine = self.world.machines[name]
        if stopped := machine.running.pop(pod_name, None):
            self.referee.plugin_stops()
            self.world.treat(name, "RestartPlugin")
            machine.ready.discard(pod_name)
            if labels_of(stopped)[labels.ROLE] == "device-plugin":
                machine.plugin_stopped_at = self.world.now
                self.withdraw_devices(name)

    def _set_allocatable(self, name, offered):
        self.world.machines[name].plugin_stopped_at = None
        ours = self.world.no_devices() | offered
        if not ours.items() <= self.world["nodes"][name]["status"]["allocatable"].items():
            self.storage.patch("nodes", name, {"status": {"allocatable": ours}})

    def _publish_slice(self, name, count):
        devices = [{"name": f"gpu-{number}"} for number in range(count)]
        spec = {"driver": DRIVER, "nodeName": name, "pool": {"name": name}, "devices": devices}
        if name not in self.world["resourceslices"]:
            self.storage.create("resourceslices", {"metadata": {"name": name}, "spec": spec})
        elif self.world["resourceslices"][name]["spec"] != spec:
            self.storage.patch("resourceslices", name, {"spec": spec})

    # Workers, pull Pods and health checks.

    def _run_to_completion(self, pod, name):
        action, machine = labels_of(pod).get(labels.WORKER_ACTION), self.world.machines[name]
        if labels.HEALTH_CHECK in labels_of(pod):
            fails = self._fails(name, f"check of {release_of(machine.image('gpu') or '')}")
            machine.checked = None if fails else self.world.revision_on(name)
            return exited(int(fails), "ECC errors" * fails, phase="Failed" if fails else None)
        extracted = [self._pull(machine, each) for each in pod["spec"].get("initContainers", ())]
        if not all("imageID" in each for each in extracted):
            return {"phase": "Pending", "initContainerStatuses": extracted}
        if action == "Pull":
            statuses = [self._pull(machine, each) for each in pod["spec"]["containers"]]
            if extracted:
                statuses[0] = self._check(pod, name)
            phase = "Succeeded" if all("imageID" in each for each in statuses) else "Pending"
            containers = {"initContainerStatuses": extracted, "containerStatuses": statuses}
            return {"phase": phase, **containers}
        if action == "ReadLog":
            return exited(0, json.dumps({"oops": "BUG: gpu_probe+0x1f" * machine.has_oopsed}))
        entry = json.loads(pod["metadata"]["annotations"][labels.WORKER_ENTRY])
        if entry["bootId"] != self.world["nodes"][name]["status"]["nodeInfo"]["bootID"]:
            return exited(int(action != "Reboot"))
        hangs = action == "Load" and name in self.world.hanging_loads
        if hangs or (
            action == "Unload" and kernel_module_of(entry) == "gpu" and machine.has_oopsed
        ):
            machine.stuck.add(pod["metadata"]["uid"])
        if hangs:
            return {"phase": "Running"}
        if action == "Load":
            status = self._load(entry, name) | {"initContainerStatuses": extracted}
            if status["phase"] == "Succeeded":
                ended = status["containerStatuses"][0]["state"]["terminated"]
                ended["finishedAt"] = self.storage.timestamp()
            return status
        return self.take_out(entry, name, action)

    def _check(self, pod, name):
        entry = json.loads(pod["metadata"]["annotations"][labels.WORKER_ENTRY])
        release, findings = release_of(entry["config"]["containerImage"]), []
        if (
            self.world.defect_of(release, group_of(self.world["nodes"][name]))
            is Defect.WRONG_KERNEL
        ):
            findings.append({"fault": "image", "message": "gpu.ko was built for 5.4.0"})
            self.referee.has_run(name, release, failed=True)
        if name in self.world.unfit_nodes:
            findings.append({"fault": "node", "message": "gpu is held by peermem"})
        return exited(0, json.dumps({"findings": findings}))["containerStatuses"][0]

    def _pull(self, machine, container):
        image = container["image"]
        if release_of(image) in self.world.missing_images and image not in machine.pulled:
            waiting = {"reason": "ErrImagePull", "message": "not found"}
            return {"name": container["name"], "state": {"waiting": waiting}}
        machine.pulled.add(image)
        return {"name": container["name"], "imageID": f"{image}@{self.world.digests[image]}"}

    def _load(self, entry, name):
        world, machine, config = self.world, self.world.machines[name], entry["config"]
        image, group = config["containerImage"], group_of(world["nodes"][name])
        require(image.endswith(group[0]), 3, f"{image} is loaded on {group[0]}")
        module, release = config["modprobe"]["moduleName"], release_of(image)
        if module in machine.forgotten:
            machine.loaded[module] = machine.forgotten.pop(module)
        giver = entry.pop("takesOver", "")
        if giver == f"{NAMESPACE}/{machine.loaded.get(module, {}).get('name')}":
            require(machine.image(module) == image, 11, f"{image} passes for what {giver} loaded")
            machine.loaded[module] = entry
            return exited(0, json.dumps({"recorded": True}))
        if (earlier := machine.loaded.get(module)) and earlier["name"] == entry["name"]:
            return exited(0, json.dumps({"recorded": True, "earlier": earlier}))
        if entry["name"] == "gpu":
            self.referee.load_begins(name, release, "inTreeModulesToRemove" in config)
        if defect := world.defect_of(release, group):
            self.referee.has_run(name, release, failed=True)
        what = f"fs on {machine.driver or ''}" if entry["name"] == "fs" else release
        if defect in (Defect.FAILS_TO_LOAD, Defect.WRONG_KERNEL) or self._fails(name, what):
            return exited(1)
        require(not earlier, 12, f"{entry['name']} loads over another Module's {module}")
        machine.loaded[module] = entry
        if module == "gpu":
            machine.defect, machine.has_oopsed = defect, defect is Defect.OOPSES
        if defect is Defect.HANGS:
            world.hang(name)
            return {"phase": "Running"}
        return exited(0, json.dumps({"recorded": True}))

    def take_out(self, entry, name, action):
        machine, module = self.world.machines[name], kernel_module_of(entry)
        refused = action == "Unload" and name in self.world.busy_nodes
        self.referee.unload_begins(name, entry, refused)
        if action == "Unload" and module == "gpu" and machine.has_oopsed:
            return {"phase": "Running"}
        if action == "Reboot":
            self.world.boot(name)
            return {"phase": "Running"}
        if refused:
            return exited(1)
        machine.loaded.pop(module, None)
        machine.forgotten.pop(module, None)
        if module == "gpu":
            machine.defect = None
            self.world.treat(name, "Reload")
        return exited(0)
