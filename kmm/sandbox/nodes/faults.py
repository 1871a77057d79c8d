"""What goes wrong on the simulated nodes and in their registry, and for how long."""

import fnmatch
import math
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal, Self, get_args

Kind = Literal[
    "missing",
    "pull",
    "stall",
    "load",
    "kill-loader",
    "warning",
    "old-worker",
    "unload",
    "hold",
    "clean-up",
    "slow-stop",
    "unready",
    "hang",
    "devices",
    "check",
    "no-shell",
    "no-return",
    "private",
    "retag",
    "bad-image",
    "unsigned",
    "unfit-node",
    "held",
    "oops",
    "oops-in-init",
    "kernel-warning",
    "crash",
]
Cure = Literal["RestartPlugin", "Reload", "Reboot"]
CURES: tuple[Cure, ...] = get_args(Cure)
"""The mildest first. Each also does what those before it do."""

OOPS = "BUG: kernel NULL pointer dereference, address: 0000000000000000 | RIP: 0010:probe+0x1c/0x90"
WARNING = "WARNING: CPU: 0 PID: 812 at device.c:77 probe+0x40/0x90"


@dataclass(eq=False)
class Fault:
    """Lasts until `lift`, or to the end of a `with` block."""

    faults: "Faults" = field(repr=False)
    kind: Kind
    image: str
    node: str
    message: str = ""
    number: float = 0
    while_loaded: str = ""
    cure: Cure | None = None
    cured_nodes: set[str] = field(default_factory=set)

    def cured_by(self, cure: Cure | None) -> Self:
        """Let it end on each node on which this happens from now on."""
        self.cure = cure
        return self

    def lift(self) -> None:
        self.faults.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.lift()


class Faults:
    """`image` and `node` are globs. Where two faults of a kind match, the newer one counts."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.pushed: set[str] = set()
        self._active: list[Fault] = []
        self._on_change = on_change

    def missing_image(self, image: str) -> Fault:
        """The registry lacks the image until it is pushed. It has all others."""
        self.pushed -= {pushed for pushed in set(self.pushed) if fnmatchcase(pushed, image)}
        return self._add("missing", image, "*")

    def push(self, image: str) -> None:
        self.pushed.add(image)

    def push_again(self, image: str) -> Fault:
        """Another build takes these tags. A node that has pulled one keeps its copy."""
        return self._add("retag", image, "*", uuid.uuid4().hex)

    def fail_pull(self, message: str, image: str = "*", node: str = "*") -> Fault:
        return self._add("pull", image, node, message)

    def stall_pull(self, image: str = "*", node: str = "*", seconds: float = math.inf) -> Fault:
        return self._add("stall", image, node, number=seconds)

    def private_image(self, image: str, secret: str = "*", node: str = "*") -> Fault:
        """Only a Pod with a pull Secret of that name, its own or its ServiceAccount's, gets it."""
        return self._add("private", image, node, secret)

    def bad_image(self, message: str, image: str = "*", node: str = "*") -> Fault:
        """A fault of the image that every check finds, a preflight's too. Its load fails."""
        return self._add("bad-image", image, node, message)

    def unsigned_image(self, image: str = "*", node: str = "*") -> Fault:
        """A fault of the image that only the running kernel shows. Its load fails."""
        message = "the module is not signed, and the kernel enforces signatures"
        return self._add("unsigned", image, node, message)

    def unfit_node(self, message: str, image: str = "*", node: str = "*") -> Fault:
        """The check of that image finds a fault of the node. Its load fails."""
        return self._add("unfit-node", image, node, message)

    def hold_module(self, holder: str, image: str = "*", node: str = "*") -> Fault:
        """Another kernel module holds the one from that image. The check finds that, and an
        unload fails."""
        return self._add("held", image, node, holder)

    def oops(self, image: str = "*", node: str = "*", in_init: bool = False) -> Fault:
        """The driver oopses once it is loaded, or kills modprobe. Until the node has rebooted,
        its unload hangs and no other build of it loads."""
        return self._add("oops-in-init" if in_init else "oops", image, node, OOPS)

    def kernel_warns(self, image: str = "*", node: str = "*") -> Fault:
        return self._add("kernel-warning", image, node, WARNING)

    def image_without_shell(self, image: str) -> Fault:
        """A container whose command is /bin/sh cannot start from it, as in a distroless image."""
        return self._add("no-shell", image, "*")

    def fail_load(
        self, message: str, image: str = "*", node: str = "*", while_loaded: str = ""
    ) -> Fault:
        """The module's init fails, which no check can foresee.

        With `while_loaded`, only on a node that has loaded a Module from that other image.
        """
        return self._add("load", image, node, message, while_loaded=while_loaded)

    def kill_loader(self, image: str = "*", node: str = "*") -> Fault:
        """The loader is killed during the kernel module's init, which goes on to succeed."""
        return self._add("kill-loader", image, node)

    def worker_warns(self, message: str, image: str = "*", node: str = "*") -> Fault:
        return self._add("warning", image, node, message)

    def old_worker(self, node: str = "*") -> Fault:
        """Workers keep no record, compare no builds and report nothing, as the Go operator's."""
        return self._add("old-worker", "*", node)

    def fail_unload(
        self, message: str, image: str = "*", node: str = "*", module_gone: bool = False
    ) -> Fault:
        return self._add("unload", image, node, message, number=3 if module_gone else 1)

    def hold_worker(self, action: str = "*", node: str = "*") -> Fault:
        """Workers of that action (Load, Unload, Pull and so on) stay Pending, unless started."""
        return self._add("hold", action, node)

    def slow_clean_up(self, node: str = "*") -> Fault:
        """A Pod whose containers have succeeded stays Running, also when it is deleted."""
        return self._add("clean-up", "*", node)

    def slow_plugin_stop(
        self, image: str = "*", node: str = "*", seconds: float = math.inf
    ) -> Fault:
        """A deleted plugin Pod keeps running. The image is the plugin's."""
        return self._add("slow-stop", image, node, number=seconds)

    def plugin_never_ready(self, image: str = "*", node: str = "*") -> Fault:
        """The image is the plugin's, or the one that its kernel module was loaded from."""
        return self._add("unready", image, node)

    def plugin_hangs(self, image: str = "*", node: str = "*") -> Fault:
        """The plugin is ready but publishes nothing. The image is as for `plugin_never_ready`."""
        return self._add("hang", image, node)

    def plugin_crashes(self, image: str = "*", node: str = "*") -> Fault:
        """The plugin exits, and again at each restart. The image is as for `plugin_never_ready`."""
        return self._add("crash", image, node)

    def fail_health_check(self, message: str, image: str = "*", node: str = "*") -> Fault:
        """The image is the check's, or the one that the kernel module was loaded from."""
        return self._add("check", image, node, message)

    def stuck_in_reboot(self, node: str = "*") -> Fault:
        """A node that a worker reboots stays down."""
        return self._add("no-return", "*", node)

    def device_count(self, count: int, image: str = "*", node: str = "*") -> Fault:
        """The image is the plugin's, or the one that its kernel module was loaded from."""
        return self._add("devices", image, node, number=count)

    def find(self, kind: Kind, node: str, *images: str, loaded: Iterable[str] = ()) -> Fault | None:
        for fault in self._active[::-1]:
            if (
                fault.kind == kind
                and fnmatchcase(node, fault.node)
                and node not in fault.cured_nodes
                and any(fnmatchcase(image, fault.image) for image in images)
                and (not fault.while_loaded or fnmatch.filter(loaded, fault.while_loaded))
            ):
                return fault
        return None

    def treat(self, node: str, treatment: Cure) -> None:
        for fault in list(self._active):
            if fault.cure and CURES.index(fault.cure) <= CURES.index(treatment):
                fault.cured_nodes.add(node)

    def lacks(self, image: str) -> bool:
        """Whether the registry itself lacks it. `fail_pull` affects only the nodes' own pulls."""
        return bool(self.find("missing", "", image)) and image not in self.pushed

    def pull_error(self, node: str, image: str, secrets: Iterable[str]) -> str | None:
        """Return why the pull fails, in containerd's words."""
        cause = f'failed to pull and unpack image "{image}": failed to resolve reference "{image}"'
        if fault := self.find("pull", node, image):
            return f"{cause}: {fault.message}"
        if (fault := self.find("private", node, image)) and not fnmatch.filter(
            secrets, fault.message
        ):
            return f"{cause}: unexpected status from HEAD request: 401 Unauthorized"
        if self.lacks(image):
            return f"rpc error: code = NotFound desc = {cause}: {image}: not found"
        return None

    def remove(self, fault: Fault) -> None:
        if fault in self._active:
            self._active.remove(fault)
            self._on_change()

    def _add(
        self,
        kind: Kind,
        image: str,
        node: str,
        message: str = "",
        number: float = 0,
        while_loaded: str = "",
    ) -> Fault:
        fault = Fault(self, kind, image, node, message, number, while_loaded)
        self._active.append(fault)
        self._on_change()
        return fault
