"""Maintenance windows: when a node's upgrade may begin.

A change of the clocks is treated as cron treats it. A schedule with a fixed minute and hour opens
once: when a repeated time first comes, or right after a skipped one. A schedule with a * in either
field opens whenever the clock shows one of its times.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from cronsim.cronsim import SYMBOLIC_DAYS, SYMBOLIC_MONTHS

from kmm.api.rollout import Window
from kmm.rules.durations import parse_duration

_ZERO = timedelta()
_HORIZON_YEARS = 50
_CYCLES = (range(60), range(24), range(1, 32), range(1, 13), range(7))
_NAMES = {
    **{name: number for number, name in enumerate(SYMBOLIC_DAYS)},
    **{name: number for number, name in enumerate(SYMBOLIC_MONTHS, 1)},
}


class Schedule(NamedTuple):
    is_open: bool
    changes_at: datetime | None = None
    """When to look again: the end of an opening, or else the start of the next, if there is one."""


def schedule(windows: Iterable[Window], now: datetime) -> Schedule:
    spans = [span for window in windows if (span := _first_span(window, now))]
    if closings := [end for start, end in spans if start <= now]:
        return Schedule(True, max(closings))
    return Schedule(not windows, min((start for start, _ in spans), default=None))


def _first_span(window: Window, now: datetime) -> tuple[datetime, datetime] | None:
    """Return the start and end of the first opening that has not ended."""
    length = parse_duration(window.duration)
    start = _next_opening(window, after=now.astimezone(UTC) - length)
    return (start, start + length) if start else None


def _next_opening(window: Window, after: datetime) -> datetime | None:
    zone, fields = ZoneInfo(window.time_zone or "UTC"), window.schedule.upper().split()
    at_fixed_time = not any(field.startswith("*") for field in fields[:2])
    # If the clocks are about to go back, times that have passed on the wall will come again.
    offset = min((after + timedelta(days)).astimezone(zone).utcoffset() or _ZERO for days in (0, 1))
    try:
        wall_times = CronSim(_without_wrapping(fields), (after + offset).replace(tzinfo=None))
    except CronSimError:
        return None  # It names a day that does not exist, such as 31 February.
    ahead: list[datetime] = []
    for wall in takewhile(lambda each: each.year < after.year + _HORIZON_YEARS, wall_times):
        openings = _openings(wall, zone, at_fixed_time)
        ahead += [each for each in openings if each > after]
        if openings and openings[0] > after:
            break
    return min(ahead, default=None)


def _openings(wall: datetime, zone: ZoneInfo, at_fixed_time: bool) -> list[datetime]:
    """Return when a time on the wall opens a window, the earliest first."""
    while True:
        readings = sorted({wall.replace(tzinfo=zone, fold=n).astimezone(UTC) for n in (0, 1)})
        real = [each for each in readings if each.astimezone(zone).replace(tzinfo=None) == wall]
        if not at_fixed_time:
            return real
        if real:
            return real[:1]
        wall += timedelta(minutes=1)


def _without_wrapping(fields: Sequence[str]) -> str:
    """Spell out each range that wraps, such as 22-2 or SAT-SUN, since CronSim refuses those."""

    def spell_out(item: str, cycle: range) -> str:
        span, _, step = item.partition("/")
        if "-" not in span:
            return item
        first, last = (_NAMES[end] if end in _NAMES else int(end) for end in span.split("-"))
        if first <= last:
            return item
        values = [*range(first, cycle.stop), *range(cycle.start, last + 1)]
        return ",".join(map(str, values[:: int(step or 1)]))

    return " ".join(
        ",".join(spell_out(item, cycle) for item in field.split(","))
        for field, cycle in zip(fields, _CYCLES, strict=True)
    )
