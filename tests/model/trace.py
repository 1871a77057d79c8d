"""A history as a person can read it: the events, and each change of a node or of the status."""

from tests.model.objects import (
    READY,
    condition,
    entries_of,
    group_of,
    is_deleting,
    labels_of,
    release_of,
    rollout_of,
    taints_of,
)


class Trace:
    def __init__(self, world, enabled):
        self.world, self.enabled, self.began = world, enabled, world.now
        self.lines, self._shown = [], {}

    def note(self, *words):
        if self.enabled:
            self._add(" ".join(str(word) for word in words if word is not None))
            self.look()

    def look(self):
        """It describes every node, so it is called once a turn and not after each Pod."""
        if not self.enabled:
            return
        states = {name: self._node(name) for name in self.world["nodes"]}
        states["status"] = self._status()
        for name in self._shown | states:
            if states.get(name) != self._shown.get(name):
                self._add(f"    {name}: {states.get(name, 'gone')}")
        self._shown = states

    def _add(self, text):
        self.lines.append(f"{(self.world.now - self.began).total_seconds():7.1f} {text}")

    def _node(self, name):
        world, node, machine = self.world, self.world["nodes"][name], self.world.machines[name]
        wanted = release_of(entries_of(world["nodemodulesconfigs"].get(name), "spec").get("gpu"))
        plugin = world.revision_on(name)[1]
        facts = {
            "/".join(group_of(node)): True,
            machine.driver or "no driver": True,
            f"wants {wanted}": wanted != machine.driver,
            f"{plugin} with {world.devices_on(name)} devices": plugin,
            "ready": READY in labels_of(node),
            "job": machine.user,
            "hung": machine.hung_at,
            "deleting": is_deleting(node),
        }
        taints = {f"[{each['key'].split('/')[-1]}]": True for each in taints_of(node)}
        return ", ".join(fact for fact, true in (facts | taints).items() if true)

    def _status(self):
        module = self.world["modules"].get("gpu")
        if module is None:
            return "no Module"
        ready, rollout = condition(module, "Ready"), rollout_of(module)
        nodes = [f"{each['node']} {each['phase']}" for each in rollout.get("nodes", ())]
        failure = rollout.get("failure", {}).get("message")
        return ", ".join(filter(None, [ready.get("reason", "none"), *nodes, failure]))
