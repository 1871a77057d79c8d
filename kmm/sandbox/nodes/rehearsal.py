"""Lets a user make a simulated node fail, by annotating its Node."""

import re
from collections.abc import Callable, Iterator, Mapping

from informers.resource import Meta
from informers.transport import ApiError
from kmm.api.core import Json
from kmm.sandbox.nodes.devices import DEVICES_PER_NODE
from kmm.sandbox.nodes.faults import CURES, Fault, Faults
from kmm.sandbox.nodes.node import SimulatedNode

PREFIX = "sandbox.kmm.sigs.x-k8s.io/"

Join = Callable[[str, str, Mapping[str, str], list[Json]], None]
"""Adds a node with a name, a kernel, labels and taints, unless it exists."""

# Each takes the faults, a glob of images and the node's name.
_IMAGE_FAULTS: dict[str, Callable[[Faults, str, str], Fault]] = {
    "fail-pull": lambda faults, *where: faults.fail_pull("rehearsal: 403 Forbidden", *where),
    "push-again": lambda faults, image, _node: faults.push_again(image),
    "private-image": lambda faults, image, node: faults.private_image(image, node=node),
    "bad-image": lambda faults, *where: faults.bad_image("rehearsal: wrong vermagic", *where),
    "unsigned": Faults.unsigned_image,
    "unfit-node": lambda faults, *where: faults.unfit_node("rehearsal: read-only folder", *where),
    "hold-module": lambda faults, *where: faults.hold_module("rehearsal", *where),
    "fail-load": lambda faults, *where: faults.fail_load("rehearsal: Exec format error", *where),
    "fail-unload": lambda faults, *where: faults.fail_unload("rehearsal: in use", *where),
    "oops": Faults.oops,
    "oops-in-init": lambda faults, image, node: faults.oops(image, node, in_init=True),
    "kernel-warning": Faults.kernel_warns,
    "fail-plugin": Faults.plugin_never_ready,
    "crash-plugin": Faults.plugin_crashes,
    "no-devices": Faults.plugin_hangs,
    "fail-health-check": lambda faults, *where: faults.fail_health_check("rehearsal", *where),
}
_TAINT = r"([\w./-]+)(?:=([\w.-]*))?:(NoSchedule|PreferNoSchedule|NoExecute)"
# What the value of each other annotation must match, and the same in words.
_VALUES = {
    "lose-devices": (r"all|[0-9]{1,3}", "a number or all"),
    "cured-by": ("|".join(CURES), f"one of {', '.join(CURES)}"),
    "down": ("true|false", "true or false"),
    "disk-pressure": ("true|false", "true or false"),
    "next-kernel": (r"[\w.+~-]+", "a kernel release"),
    "reboot": (r"(?s).*", ""),
    "join": (r"[0-9]{1,2}", "a number below 100"),
    "join-taints": (f"{_TAINT}(,{_TAINT})*", "like KEY=VALUE:NoSchedule"),
}
# A new node has none of the labels that the manager sets, nor another node's name.
_NOT_INHERITED = re.compile(
    r"kubernetes\.io/hostname$|(beta\.)?kmm\.node\.kubernetes\.io/(?!version-module\.)"
)


class Rehearsal:
    """Keeps one node as its annotations ask."""

    def __init__(self, faults: Faults, node: SimulatedNode, join: Join) -> None:
        self._faults = faults
        self._node = node
        self._join = join
        self._asked: dict[str, str] = {}
        self._active: dict[str, Fault] = {}

    def follow(self, meta: Meta) -> Iterator[str]:
        """Act on what has changed, and yield a complaint for each annotation that means nothing."""
        before = self._asked
        asked = {
            key.removeprefix(PREFIX): value.strip()
            for key, value in meta.annotations.items()
            if key.startswith(PREFIX)
        }
        changed = [n for n in sorted({*asked, *before}) if asked.get(n) != before.get(n)]
        valid = {name: value for name, value in asked.items() if not _complaint(name, value)}
        for name in changed:
            complaint = _complaint(name, asked[name]) if name in asked else ""
            if complaint := complaint or self._set(name, valid, meta):
                yield f"on {self._node.name}, the annotation {PREFIX}{name} {complaint}"
        for fault in self._active.values():
            fault.cured_by(next((each for each in CURES if each == valid.get("cured-by")), None))
        self._asked = asked

    def _set(self, name: str, asked: Mapping[str, str], meta: Meta) -> str:
        node, value, previous = self._node, asked.get(name), self._active.pop(name, None)
        if name in _IMAGE_FAULTS and value is not None:
            self._active[name] = _IMAGE_FAULTS[name](self._faults, value or "*", node.name)
        elif name == "lose-devices" and value:
            left = 0 if value == "all" else max(DEVICES_PER_NODE - int(value), 0)
            self._active[name] = self._faults.device_count(left, node=node.name)
        elif name == "down":
            node.set_reachable(value != "true")
        elif name == "disk-pressure":
            node.set_pressure("DiskPressure", value == "true")
        elif name == "next-kernel":
            node.install_kernel(value or "")
        elif name == "reboot":
            node.reboot_requested |= value is not None
        elif name == "join" and value:
            return self._add_peers(int(value), asked, meta)
        if previous:
            previous.lift()
        return ""

    def _add_peers(self, count: int, asked: Mapping[str, str], meta: Meta) -> str:
        labels = {key: text for key, text in meta.labels.items() if not _NOT_INHERITED.match(key)}
        kernel = asked.get("next-kernel") or self._node.kernel
        taints: list[Json] = [
            {"key": key, "value": value, "effect": effect}
            for key, value, effect in re.findall(_TAINT, asked.get("join-taints", ""))
        ]
        try:
            for number in range(1, count + 1):
                self._join(f"{self._node.name}-{number}", kernel, labels, taints)
        except ApiError as error:
            return f"adds no node: {error}"
        return ""


def _complaint(name: str, value: str) -> str:
    if name in _IMAGE_FAULTS:
        return ""
    if name not in _VALUES:
        return f"is unknown; use {', '.join([*_IMAGE_FAULTS, *_VALUES])}"
    pattern, in_words = _VALUES[name]
    return "" if re.fullmatch(pattern, value) else f"must be {in_words}"
