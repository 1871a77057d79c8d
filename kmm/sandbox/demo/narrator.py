"""Tells what happens on the nodes while the demo waits."""

import time
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.text import Text

from kmm import labels
from kmm.api.core import NODES, Node
from kmm.api.module import MODULES, Module
from kmm.sandbox import SandboxError
from kmm.sandbox.nodes.fleet import Fleet

_PATIENCE_SECONDS = 90
_PHRASES = {
    "pull": ("pulled {detail}", "dim"),
    "push": ("pushed {detail}", ""),
    "load": ("loaded the kernel module from {detail}", "green"),
    "unload": ("unloaded the kernel module", "yellow"),
    "load-failed": ("failed to load {detail}", "red"),
    "plugin-start": ("started the plugin of {subject}", ""),
    "plugin-stop": ("stopped the plugin of {subject}", ""),
    "holder-start": ("started Pod {subject} with its device", "cyan"),
    "holder-stop": ("stopped Pod {subject}", "cyan"),
    "boot": ("rebooted", "yellow"),
}


class Narrator:
    def __init__(self, modules: Sequence[Module]) -> None:
        self._modules = modules
        self._console = Console(soft_wrap=True)
        self._began = time.monotonic()
        self._told_until = 0.0
        self._marks: dict[str, set[str]] = {}

    def heading(self, text: str) -> None:
        self._console.print()
        self._console.print(Text(_printable(text), style="bold"))

    def say(self, text: str, style: str = "") -> None:
        clock = f"{time.monotonic() - self._began:5.1f}s  "
        self._console.print(Text.assemble((clock, "dim"), (_printable(text), style)))

    def follow(self, fleet: Fleet, goal: str, reached: Callable[[], object]) -> None:
        """Narrate until the goal is reached. Give up when nothing has happened for long."""
        began = time.monotonic()
        while True:
            done = reached()
            self._catch_up(fleet)
            if trouble := fleet.violations + fleet.errors:
                raise SandboxError(_printable(trouble[0]))
            if done:
                return
            if time.monotonic() > max(began, self._told_until) + _PATIENCE_SECONDS:
                causes = {
                    f"{module.metadata.key}: {condition.message}"
                    for module in fleet.client.list(MODULES)
                    for condition in module.status.conditions
                    if condition.message
                }
                raise SandboxError(_printable("; ".join([f"gave up waiting for {goal}", *causes])))
            time.sleep(0.1)

    def _catch_up(self, fleet: Fleet) -> None:
        marks = {node.metadata.name: self._marks_of(node) for node in fleet.client.list(NODES)}
        for happening in fleet.history():
            if happening.time > self._told_until and happening.what in _PHRASES:
                phrase, style = _PHRASES[happening.what]
                self.say(f"{happening.node}  {phrase.format_map(vars(happening))}", style)
                self._told_until = happening.time
        for name, now in marks.items():
            for mark in sorted(now ^ self._marks.get(name, set())):
                self.say(f"{name}  {'+' if mark in now else '-'} {mark}", "dim")
        self._marks = marks

    def _marks_of(self, node: Node) -> set[str]:
        marks = {f"taint {t.key}" for t in node.spec.taints if t.key == labels.UPGRADING_TAINT}
        for module in self._modules:
            marks |= {f"label {x}" for x in ready_labels(module) if x in node.metadata.labels}
        return marks


def ready_labels(module: Module) -> list[str]:
    """Return the labels of a node on which all of the Module is up."""
    key, spec = module.metadata.key, module.spec
    loader = [labels.ready(*key)] if spec.module_loader else []
    return loader + ([labels.plugin_ready(*key, spec.role)] if spec.role else [])


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
