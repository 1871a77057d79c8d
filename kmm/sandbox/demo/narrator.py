"""Tells what happens on the nodes while the demo waits."""

import time
from collections.abc import Callable, Sequence

from kmm import labels
from kmm.api.core import NODES
from kmm.api.module import MODULES, Module
from kmm.sandbox import SandboxError
from kmm.sandbox.nodes.fleet import Fleet

Show = Callable[[str, str], None]
"""Prints a line in a style."""

_IDLE_SECONDS = 90
PHRASES = {
    "pull": ("pulled {detail}", "dim"),
    "push": ("pushed {detail}", ""),
    "load": ("loaded the kernel module from {detail}", "green"),
    "unload": ("unloaded the kernel module", "yellow"),
    "refuse": ("checked the image, and refused it: {detail}", "red"),
    "load-failed": ("failed to load {detail}", "red"),
    "plugin-start": ("started the plugin of {subject}", ""),
    "plugin-stop": ("stopped the plugin of {subject}", ""),
    "holder-start": ("started Pod {subject} with its device", "cyan"),
    "holder-stop": ("stopped Pod {subject}", "cyan"),
    "boot": ("rebooted", "yellow"),
}


class Narrator:
    def __init__(self, modules: Sequence[Module], show: Show) -> None:
        self._modules = modules
        self._show = show
        self._began = time.monotonic()
        self._told_until = 0.0
        self._taints: set[tuple[str, str]] = set()
        self._ready: set[tuple[str, str]] = set()

    def heading(self, text: str) -> None:
        self._show("", "")
        self._show(text, "bold")

    def say(self, text: str, style: str = "") -> None:
        self._show(f"{time.monotonic() - self._began:5.1f}s  {text}", style)

    def follow(self, fleet: Fleet, goal: str, reached: Callable[[], object]) -> None:
        """Narrate until the goal is reached. Give up when nothing has happened for long."""
        began = time.monotonic()
        while True:
            done = reached()
            self._catch_up(fleet)
            if faults := fleet.violations + fleet.errors:
                raise SandboxError(faults[0])
            if done:
                return
            if time.monotonic() > max(began, self._told_until) + _IDLE_SECONDS:
                causes = {
                    f"{module.metadata.key}: {condition.message}"
                    for module in fleet.client.list(MODULES)
                    for condition in module.status.conditions
                    if condition.message
                }
                raise SandboxError("; ".join([f"gave up waiting for {goal}", *causes]))
            time.sleep(0.1)

    def _catch_up(self, fleet: Fleet) -> None:
        nodes = list(fleet.client.list(NODES))
        taints = {
            (node.metadata.name, f"taint {taint.key}")
            for node in nodes
            for taint in node.spec.taints
            if taint.key == labels.UPGRADING_TAINT
        }
        ready = {
            (node.metadata.name, f"label {label}")
            for node in nodes
            for module in self._modules
            for label in ready_labels(module)
            if label in node.metadata.labels
        }
        # One poll can find several steps, so they are told in the order that the manager takes.
        self._tell_changes("+", taints - self._taints)
        self._tell_changes("-", self._ready - ready)
        for happening in fleet.history():
            if happening.time > self._told_until and happening.what in PHRASES:
                phrase, style = PHRASES[happening.what]
                self.say(f"{happening.node}  {phrase.format_map(vars(happening))}", style)
                self._told_until = happening.time
        self._tell_changes("+", ready - self._ready)
        self._tell_changes("-", self._taints - taints)
        self._taints, self._ready = taints, ready

    def _tell_changes(self, sign: str, changes: set[tuple[str, str]]) -> None:
        for node, change in sorted(changes):
            self.say(f"{node}  {sign} {change}", "dim")


def ready_labels(module: Module) -> list[str]:
    """Return the labels of a node on which all of the Module is up."""
    key, spec = module.metadata.key, module.spec
    loader = [labels.ready(*key)] if spec.module_loader else []
    return loader + ([labels.plugin_ready(*key, spec.role)] if spec.role else [])
