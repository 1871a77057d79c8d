"""A Module with a device plugin, beside the tutorial's with its DRA driver."""

from tests.e2e.observer import Observer, eventually
from tests.e2e.vm import HERE, NODE

READY = "kmm.node.kubernetes.io/hello.ifb.ready"
RESOURCE = "example.com/ifb"
MARK = "/sys/module/ifb/parameters/mark"
NEW_IMAGE = "registry.example.com/ifb:2"


class SecondModule(Observer):
    """Each step builds on the one before."""

    module = "ifb"

    def steps(self):
        return [
            self.the_distributions_namesake_fails_the_load,
            self.listing_the_namesake_loads_ours_and_the_device_plugin_serves,
            self.a_plugin_without_devices_is_rolled_back_and_nothing_is_reloaded,
            self.a_driver_that_cannot_be_unloaded_is_upgraded_by_one_reboot,
            self.a_module_that_is_removed_by_hand_shows_on_the_node,
            self.a_repair_brings_it_back,
            self.the_unload_needs_no_image,
        ]

    def the_distributions_namesake_fails_the_load(self):
        self.guest.sh("modprobe ifb numifbs=0")
        self.plane.kubectl("apply", "-f", HERE / "namesake/module.yaml")
        remedy = "another build of ifb is loaded; list ifb in inTreeModulesToRemove"
        eventually("Degraded", lambda: remedy in self.condition("Degraded").get("message", ""))
        assert READY not in self.node()["metadata"]["labels"]

    def listing_the_namesake_loads_ours_and_the_device_plugin_serves(self):
        self.edit(moduleLoader={"container": {"inTreeModulesToRemove": ["ifb"]}})
        self.wait_until_served("1")

    def a_plugin_without_devices_is_rolled_back_and_nothing_is_reloaded(self):
        self.guest.sh(f"echo 7 > {MARK}")
        self.edit(
            devicePlugin={"container": {"args": ["Unhealthy"]}},
            upgradePolicy={"progressDeadlineSeconds": 120},
        )
        eventually("the failure", lambda: self.status().get("rollout", {}).get("failure"))
        eventually("the old plugin", lambda: self.plugin_arguments() == [["Healthy"]])
        eventually("the device", self.offers_the_device)
        eventually("the taint to go", lambda: not self.node()["spec"].get("taints"))
        assert self.guest.sh(f"cat {MARK}") == "7"

        self.edit(
            devicePlugin={"container": {"args": ["Healthy"]}},
            upgradePolicy={"progressDeadlineSeconds": 900},
        )
        self.wait_until_served("1")

    def a_driver_that_cannot_be_unloaded_is_upgraded_by_one_reboot(self):
        assert self.loaded()["ifb"][2] == "[permanent],"
        check = {
            "image": "docker.io/library/debian:13-slim",
            "command": ["sh", "-c", 'test "$DRIVER_VERSION" = 2'],
            "resources": {"limits": {RESOURCE: "1"}},
        }
        self.edit(
            moduleLoader={"container": {"containerImage": NEW_IMAGE}},
            upgradePolicy={"reload": "Reboot", "healthCheck": {"container": check}},
        )
        self.guest.wait_for_new_boot(timeout=900)
        self.wait_until_served("2")
        assert self.guest.sh("cat /proc/sys/kernel/random/boot_id") == self.guest.boot_id
        shutdown = self.guest.sh("journalctl --boot=-1 _PID=1")
        assert "Stopping kubelet.service" in shutdown, "the shutdown was not orderly"
        eventually("the other Module", lambda: self.loaded().get("hello", "__")[1] == "1")
        # The new build warns in its init, which only the kernel's log tells.
        warnings = self.events("KernelWarning")
        assert any("WARNING" in each and "[ifb]" in each for each in warnings), warnings

    def a_module_that_is_removed_by_hand_shows_on_the_node(self):
        self.edit(upgradePolicy={"reload": "Unload", "progressDeadlineSeconds": 20})
        eventually("Ready", lambda: self.condition("Ready"))
        assert not self.problem()
        self.guest.sh("rmmod ifb")
        problem = eventually("the Node's condition", self.problem)
        assert "ifb" in problem["message"], problem
        eventually("Degraded", lambda: NODE in self.condition("Degraded").get("message", ""))
        assert not self.condition("Ready")

        # The kubelet writes the same list of conditions, and must leave ours in it.
        heartbeat = self.node_condition("Ready")["lastHeartbeatTime"]
        eventually(
            "the kubelet's report",
            lambda: self.node_condition("Ready")["lastHeartbeatTime"] > heartbeat,
        )
        assert self.problem()["lastTransitionTime"] == problem["lastTransitionTime"]
        assert "ifb" not in self.loaded()

    def a_repair_brings_it_back(self):
        self.edit(repair={"steps": ["Reload"]}, upgradePolicy={"progressDeadlineSeconds": 900})
        eventually("the kernel module", lambda: "ifb" in self.loaded())
        self.wait_until_served("2")
        eventually("the Node's condition to clear", lambda: not self.problem())
        assert self.guest.sh("cat /proc/sys/kernel/random/boot_id") == self.guest.boot_id

    def the_unload_needs_no_image(self):
        ctr = "ctr --namespace k8s.io images"
        self.guest.sh(f"{ctr} rm {NEW_IMAGE}")
        self.plane.kubectl("delete", "module", "ifb", "-n", "hello", "--wait=false")
        eventually("the Module to go", lambda: len(self.get("modules", "-A")) == 1)
        # udev does not load the distribution's ifb after the reboot, so none has to come back.
        assert "ifb" not in self.loaded()
        assert NEW_IMAGE not in self.guest.sh(f"{ctr} list -q")

    def wait_until_served(self, version):
        eventually("Ready", lambda: self.condition("Ready"), timeout=900)
        assert self.guest.sh("cat /sys/module/ifb/version") == version
        eventually("the device", self.offers_the_device)
        assert not self.node()["spec"].get("taints")

    def problem(self):
        found = self.node_condition("KernelModuleProblem")
        return found if found.get("status") == "True" else {}

    def node_condition(self, kind):
        conditions = self.node()["status"]["conditions"]
        return next((each for each in conditions if each["type"] == kind), {})

    def offers_the_device(self):
        return self.node()["status"]["allocatable"].get(RESOURCE) == "1"

    def plugin_arguments(self):
        pods = self.get("pods", "-n", "hello", "-l", "kmm.node.kubernetes.io/role=device-plugin")
        return [pod["spec"]["containers"][0]["args"] for pod in pods]
