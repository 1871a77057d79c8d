"""A kernel watcher's Pod, and what it has reported. Every node has one, so little of it is kept."""

import re
from collections.abc import Iterable

from informers.resource import Key, Meta, Resource, Value
from kmm import labels
from kmm.rules.module.resolved import ResolvedModule

_REPORT = re.compile(r"([^#]*)#([0-9]{1,9})\s*")


class _Terminated(Value, frozen=True):
    message: str = ""


class _State(Value, frozen=True):
    terminated: _Terminated | None = None


class _Container(Value, frozen=True):
    state: _State = _State()
    last_state: _State = _State()
    restart_count: int = 0


class _Status(Value, frozen=True):
    init_container_statuses: tuple[_Container, ...] = ()
    container_statuses: tuple[_Container, ...] = ()


class _Spec(Value, frozen=True):
    node_name: str = ""


class Watcher(Value, frozen=True):
    metadata: Meta
    spec: _Spec = _Spec()
    status: _Status = _Status()

    @property
    def module(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.labels.get(labels.KERNEL_WATCHER, ""))

    @property
    def holds_reboot(self) -> bool:
        return labels.HOLD_REBOOT in self.metadata.labels

    @property
    def has_lost_report(self) -> bool:
        """The kubelet forgets how a container ended when it removes it, which may be at once."""
        return any(
            each.restart_count and not (each.state.terminated or each.last_state.terminated)
            for each in self.status.container_statuses
        )

    @property
    def installed(self) -> list[str] | None:
        """The kernels in its latest report. None if there is none, or it cannot see any."""
        if self.has_lost_report:
            return None
        containers = self.status.init_container_statuses + self.status.container_statuses
        ends = (state.terminated for c in containers for state in (c.state, c.last_state))
        reports = filter(None, (_REPORT.fullmatch(end.message) for end in ends if end))
        numbered = [(int(each[2]), each[1].split()) for each in reports]
        return max(numbered, default=(0, []))[1] or None


WATCHERS = Resource("", ("v1",), "Pod", "pods", Watcher)


def prepares(module: ResolvedModule) -> bool:
    stored = module.module
    return stored is not None and module.spec.prepares_kernels and not stored.metadata.deleting


def installed_kernels(watchers: Iterable[Watcher]) -> list[str] | None:
    """Return what a node's newest watcher says. During an update of the DaemonSet it has two."""
    by_age = sorted(watchers, key=lambda each: each.metadata.creation_timestamp or "", reverse=True)
    return next((each.installed for each in by_age if each.installed is not None), None)
