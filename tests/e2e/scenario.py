"""The tutorial, then bad upgrades, a new kernel, a second Module and a deletion, on one node."""

import json

import yaml

from tests.e2e.images import TUTORIAL, install
from tests.e2e.observer import Observer, eventually
from tests.e2e.patch_day import PatchDay
from tests.e2e.second_module import SecondModule
from tests.e2e.vm import NODE

OPERATOR = "kmm-operator-system"
READY = "kmm.node.kubernetes.io/hello.hello.ready"
DRA_READY = "kmm.node.kubernetes.io/hello.hello.dra-ready"
FIRMWARE = "find /lib/firmware/ -mindepth 1"


class Scenario(Observer):
    """Each step builds on the one before."""

    module = "hello"

    def __init__(self, plane, guest, registry):
        super().__init__(plane, guest)
        self.registry = registry

    def steps(self):
        return [
            self.the_node_becomes_ready,
            self.the_chart_runs_the_manager,
            self.the_module_loads,
            self.a_pod_reads_the_device,
            self.the_doctor_finds_nothing,
            self.an_upgrade_evicts_the_pod_and_its_replacement_reads_the_new_version,
            self.an_image_for_another_kernel_is_refused_and_costs_nothing,
            self.an_image_that_does_not_load_is_rolled_back,
            *PatchDay(self.plane, self.guest, self.registry).steps(),
            self.the_module_is_back_after_that_reboot,
            *SecondModule(self.plane, self.guest).steps(),
            self.deleting_the_module_leaves_nothing,
            self.the_manager_was_refused_nothing,
        ]

    def the_node_becomes_ready(self):
        eventually("the node", lambda: self.get("nodes"))
        self.plane.kubectl("wait", f"node/{NODE}", "--for=condition=Ready", "--timeout=300s")
        assert "dummy" in self.loaded()
        self.firmware_before = self.guest.sh(f"mkdir -p /lib/firmware; {FIRMWARE}")

    def the_chart_runs_the_manager(self):
        # Nothing listens on that port of the manager's Pod, so it works only if it goes direct.
        proxy = "controller.env[0].name=HTTPS_PROXY,controller.env[0].value=http://127.0.0.1:9"
        values = [f"--set={proxy}", "--set=controller.buildImage=registry.example.com/builder:1"]
        install(self.plane, self.registry.port, *values, "--wait", "--timeout=15m")
        (manager,) = self.get("pods", "-n", OPERATOR)
        assert "HTTPS_PROXY" in [each["name"] for each in manager["spec"]["containers"][0]["env"]]

    def the_module_loads(self):
        self.plane.kubectl("apply", "-f", TUTORIAL / "rbac.yaml", "-f", TUTORIAL / "module.yaml")
        self.plane.kubectl("label", "node", NODE, "example.com/hello=true")
        eventually("the ready label", lambda: READY in self.node()["metadata"]["labels"])
        self.assert_loaded("1.0")

    def a_pod_reads_the_device(self):
        self.plane.kubectl("apply", "-f", TUTORIAL / "workload.yaml")
        self.reader("1.0")
        assert DRA_READY in self.node()["metadata"]["labels"]
        assert self.loaded()["hello"][1] == "1", "the Pod holds the device open"

    def the_doctor_finds_nothing(self):
        eventually("Ready", lambda: self.condition("Ready"))
        findings = json.loads(self.kmm("doctor", "-o", "json"))["findings"]
        assert {each["result"] for each in findings} == {"ok"}, findings
        assert "Manager" in [each["subject"] for each in findings]

    def an_upgrade_evicts_the_pod_and_its_replacement_reads_the_new_version(self):
        old_reader = self.reader("1.0")
        (prepared,) = self.guest.sh("ls /run/cdi").split()
        (old_driver,) = self.pods("-n", "hello", "-l", "kmm.node.kubernetes.io/role=dra")
        self.set_version("2.0")

        eventually("the old driver to go", lambda: old_driver not in self.pods("-n", "hello"))
        assert prepared not in self.guest.sh("ls /run/cdi"), "it has unprepared the claim"
        assert self.reader("2.0") != old_reader
        assert (old_reader, "eviction", 201) in [
            (request.target.name, request.target.subresource, request.response.code)
            for request in self.plane.audit.requests()
        ]
        self.assert_loaded("2.0")
        eventually("Ready", lambda: self.condition("Ready"))
        assert not self.node()["spec"].get("taints")

    def an_image_for_another_kernel_is_refused_and_costs_nothing(self):
        reader, turns = self.reader("2.0"), self.events("UpgradeStarted")
        self.set_version("3.0")

        def failure_on_an_untainted_node():
            assert not self.node()["spec"].get("taints")
            return self.failure()

        message = eventually("the failure", failure_on_an_untainted_node)["message"]
        assert "hello was built against another version of" in message, message
        eventually("Degraded", lambda: "untouched" in self.condition("Degraded").get("message", ""))
        assert self.events("UpgradeStarted") == turns != []
        assert self.reader("2.0") == reader
        self.assert_loaded("2.0")

    def an_image_that_does_not_load_is_rolled_back(self):
        old_reader, refusal = self.reader("2.0"), self.failure()
        self.set_version("4.0", progressDeadlineSeconds=150)

        failure = eventually("the failure", lambda: self.failure() != refusal and self.failure())
        complaint = "modprobe: ERROR: could not insert 'hello': "
        assert complaint in failure["message"], failure
        eventually("Degraded", lambda: complaint in self.condition("Degraded").get("message", ""))
        assert self.reader("2.0") != old_reader
        self.assert_loaded("2.0")
        assert not self.node()["spec"].get("taints")

        self.set_version("2.0")
        eventually("Ready", lambda: self.condition("Ready"))

    def the_module_is_back_after_that_reboot(self):
        def loaded_in_this_boot():
            (config,) = self.get("nodemodulesconfigs")
            entries = config.get("status", {}).get("modules", [])
            return [entry["bootId"] for entry in entries] == [self.guest.boot_id]

        eventually("the new boot in the NodeModulesConfig", loaded_in_this_boot)
        self.assert_loaded("2.0")
        eventually("the Pod to open the device", lambda: self.loaded()["hello"][1] == "1")
        eventually("Ready", lambda: self.condition("Ready"))
        assert {READY, DRA_READY} <= self.node()["metadata"]["labels"].keys()

    def deleting_the_module_leaves_nothing(self):
        self.plane.kubectl("delete", "-f", TUTORIAL / "module.yaml", "--wait=false")
        reader = self.reader("2.0")
        eventually("the status to name the Pod", lambda: reader in json.dumps(self.status()))
        self.assert_loaded("2.0")

        self.plane.kubectl("delete", "-f", TUTORIAL / "workload.yaml")
        eventually("the Module to go", lambda: not self.get("modules", "-A"))
        assert not self.loaded().keys() & {"hello", "hello_core"}
        assert "dummy" in self.loaded()
        assert self.guest.sh(FIRMWARE) == self.firmware_before
        assert self.guest.sh("ls /run/cdi") == ""
        assert not self.get("pods,daemonsets", "-n", "hello")
        assert not self.get("deviceclasses")
        assert not [label for label in self.node()["metadata"]["labels"] if "kmm" in label]
        assert not self.node()["spec"].get("taints")
        for config in self.get("nodemodulesconfigs"):
            assert "hello" not in json.dumps([config.get("spec"), config.get("status")])
        eventually("the kubelet to withdraw the device", lambda: not self.get("resourceslices"))
        self.plane.kubectl("delete", "-f", TUTORIAL / "rbac.yaml", "--timeout=120s")

    def the_manager_was_refused_nothing(self):
        manager = f"system:serviceaccount:{OPERATOR}:kmm-operator-controller"
        requests = [each for each in self.plane.audit.requests() if each.user.username == manager]
        assert requests
        assert not (refused := [each for each in requests if each.response.code == 403]), refused

    def failure(self):
        return self.status().get("rollout", {}).get("failure")

    def assert_loaded(self, version):
        loaded = self.loaded()
        assert "dummy" not in loaded
        assert loaded["hello_core"][2] == "hello,"
        facts = self.guest.sh(
            "cd /sys/module; cat hello/version hello_core/version hello/parameters/audience "
            "firmware_class/parameters/path /lib/firmware/hello/greeting.txt"
        )
        # The path stays empty: the kernel looks in /lib/firmware by itself.
        assert facts.split() == [version, version, "world", "Hello"], facts

    def reader(self, version):
        """Wait for a Pod of the workload that has read this version, and return its name."""

        def has_read():
            for name in self.pods("-l", "app=reader", "--field-selector=status.phase=Running"):
                log = self.guest.sh(f"cat /var/log/pods/default_{name}_*/reader/*.log || true")
                if f"Hello, world, from version {version}" in log:
                    return name
            return None

        return eventually(f"a Pod to read version {version}", has_read)

    def set_version(self, version, **policy):
        text = (TUTORIAL / "module.yaml").read_text()
        module = yaml.safe_load(text.replace(":1.0-", f":{version}-"))
        module["spec"]["upgradePolicy"].update(policy)
        self.plane.kubectl("apply", "-f", "-", stdin=json.dumps(module))
