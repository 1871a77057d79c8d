"""For how long a node's reboot is held."""

from datetime import datetime

from msgspec.structs import replace

from kmm.api.core import Node
from kmm.api.module import ModuleSpec
from kmm.rules.coming_kernels import KernelRecord
from kmm.rules.durations import parse_duration
from kmm.rules.validation.window_rules import DURATION


def with_hold(record: KernelRecord, spec: ModuleSpec, node: Node, now: datetime) -> KernelRecord:
    """Begin, expire or lift the hold. A further kernel with no driver does not prolong it."""
    # A start in the future, from a wrong clock or a spoilt record, would make the hold longer.
    begun = replace(record, held_since=min(record.held_since or now, now).replace(microsecond=0))
    end = end_of_hold(begun, spec)
    if end is None or record.stranding(node) is None:
        return replace(record, held_since=None, hold_expired=False)
    return replace(begun, hold_expired=now >= end)


def end_of_hold(record: KernelRecord, spec: ModuleSpec) -> datetime | None:
    text = spec.kernel_updates.hold_reboots if spec.kernel_updates else ""
    if record.held_since is None or not DURATION.holds(text):
        return None
    return record.held_since + parse_duration(text)
