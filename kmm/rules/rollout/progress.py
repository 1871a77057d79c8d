"""What one step of a node's upgrade returns."""

from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from kmm.rules.node.assignment import (
    Assignment,
    Draining,
    Reloading,
    Verdict,
)


class Advance(NamedTuple):
    assignment: Assignment
    waiting_for: str = ""
    timer: datetime | None = None
    """When the passing of time alone would change the answer."""
    verdict: Verdict | None = None
    """Set in the step that reaches one, also about a rollback."""
    reads_kernel_log: bool = False


def enter(assignment: Assignment, phase: Draining | Reloading, why: str = "") -> Advance:
    assert assignment.upgrade is not None
    return Advance(replace(assignment, upgrade=replace(assignment.upgrade, phase=phase)), why)


def release(assignment: Assignment) -> Advance:
    return Advance(replace(assignment, upgrade=None))
