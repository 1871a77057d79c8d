"""A cluster in which nothing happens by chance. The referee judges every step all the same."""

from datetime import timedelta

import pytest

from kmm import labels
from tests.model.cluster import FIRST_GROUP, SELECTOR, Cluster, loader, plugin
from tests.model.objects import RESOURCE, condition, image_of, is_deleting, is_tainted, labels_of

DEADLINE = 600


class Story(Cluster):
    """A rolling Module that serves v1. `nodes` is their number, or each one's group."""

    patience = 3
    """For so many seconds nothing must happen before a run is over."""

    def __init__(self, nodes, policy=None, has_loader=True, **spec):
        super().__init__(traced=True)
        groups = [FIRST_GROUP] * nodes if isinstance(nodes, int) else nodes
        self.nodes = [self.join(group) for group in groups]
        rolling = {"strategy": "Rolling", "minReadySeconds": 0, "resourceNames": [RESOURCE]}
        first = {
            "selector": SELECTOR,
            "upgradePolicy": rolling | (policy or {}),
            "moduleLoader": loader("gpu", "v1") if has_loader else None,
        }
        self.create_module("gpu", first | plugin("dra"))
        self.apply(**spec)

    def run(self, after=0):
        """Let so many seconds pass, then go on until all that is left is waiting."""
        self.world.now += timedelta(seconds=after)
        try:
            if self.run_until_quiet(self.patience, rounds=200):
                self.referee.all_is_quiet()
        finally:
            # Pytest shows this if the story fails.
            print(*self.trace.lines, sep="\n")
            self.trace.lines.clear()

    def run_past_deadlines(self, how_many=1):
        self.run()
        for _ in range(how_many):
            self.run(after=DEADLINE + 100)

    def run_until(self, has_happened):
        for _ in range(100):
            self.round()
            if has_happened():
                return
        pytest.fail("what the story waits for never happens")

    def apply(self, **spec):
        self.edit(**spec)
        self.run()

    def add_module(self, name, selector, **spec):
        self.create_module(name, {"selector": selector, "moduleLoader": loader(name, "v1"), **spec})
        self.run()

    def set_release(self, release):
        self.edit(moduleLoader=loader("gpu", release))

    def set_taints(self, node, effect, *keys):
        for key in keys:
            self.world.set_taint(node, key, effect)

    def release_on(self, name):
        driver = self.world.machines[name].driver
        return driver and driver.split(":")[1]

    def releases(self):
        return [self.release_on(name) for name in self.nodes]

    def devices(self):
        return [self.world.devices_on(name) for name in self.nodes]

    def plugins(self):
        return [image_of(pod) for name in self.nodes for pod in self.world.plugins(name)]

    def tainted(self):
        return [name for name, node in self.world["nodes"].items() if is_tainted(node)]

    def has_a_health_check(self):
        return any(labels.HEALTH_CHECK in labels_of(pod) for pod in self.world["pods"].values())

    def ready(self):
        return condition(self.module, "Ready")

    def degraded(self):
        """Return the reason, if it is."""
        found = condition(self.module, "Degraded")
        return found["reason"] if found["status"] == "True" else None

    def jobs(self):
        """Name the nodes whose job runs on."""
        pods = {name: self.world["pods"].get(f"job-{name}") for name in self.nodes}
        return [name for name, pod in pods.items() if pod and not is_deleting(pod)]


class DefaultStory(Story):
    """A Module that serves v1 and sets nothing but `policy`. The first `busy` nodes have a job."""

    patience = 16  # The default minReadySeconds.

    def __init__(
        self, nodes, field="devicePlugin", busy=0, policy=None, other_vendor=False, **spec
    ):
        Cluster.__init__(self, traced=True)
        self.has_other_vendor = other_vendor
        self.nodes = [self.join() for _ in range(nodes)]
        first = {"selector": SELECTOR, "moduleLoader": loader("gpu", "v1")} | plugin(field) | spec
        self.create_module("gpu", first | {"upgradePolicy": policy or {}})
        self.run()
        self.busy = self.nodes[:busy]
        for name in self.busy:
            self.start_user(name)

    def end_jobs(self):
        for name in self.nodes:
            self.world.end_user(name)
        self.run()
