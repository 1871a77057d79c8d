"""When a maintenance window is open."""

import json
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from kmm.api.module import MODULES
from kmm.api.rollout import Window
from kmm.rules.rollout.windows import schedule
from kmm.rules.validation import module_rules
from tests.admission.cases import window as module_with_window

MINUTE = timedelta(minutes=1)
BERLIN = "Europe/Berlin"
WEEKNIGHTS = Window("0 2 * * 1-5", "3h", BERLIN)
NIGHTLY = Window("30 2 * * *", "3h", BERLIN)


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def open_until(text):
    return True, utc(text)


def closed_until(text):
    return False, utc(text)


CASES = {
    "without windows it is always open": ([], "2030-01-01 12:00", (True, None)),
    "it opens on the minute": ([WEEKNIGHTS], "2030-01-01 01:00", open_until("2030-01-01 04:00")),
    "and closes on it": ([WEEKNIGHTS], "2030-01-01 04:00", closed_until("2030-01-02 01:00")),
    "the weekend is left out": ([WEEKNIGHTS], "2030-01-05 02:00", closed_until("2030-01-07 01:00")),
    "summer time counts": ([WEEKNIGHTS], "2030-07-01 12:00", closed_until("2030-07-02 00:00")),
    "UTC is the default": (
        [Window("0 23 * * *", "2h")],
        "2030-01-02 00:00",
        open_until("2030-01-02 01:00"),
    ),
    "the earliest of several is next": (
        [WEEKNIGHTS, Window("0 20 * * *", "1h")],
        "2030-01-01 12:00",
        closed_until("2030-01-01 20:00"),
    ),
    "a repeated time opens it when it first comes": (
        [NIGHTLY],
        "2027-10-31 00:30",
        open_until("2027-10-31 03:30"),
    ),
    "and not again": ([NIGHTLY], "2027-10-31 04:15", closed_until("2027-11-01 01:30")),
    "a skipped time opens it when the clocks jump": (
        [NIGHTLY],
        "2027-03-28 00:59",
        closed_until("2027-03-28 01:00"),
    ),
    "for its whole duration": ([NIGHTLY], "2027-03-28 03:59", open_until("2027-03-28 04:00")),
    "an hourly window opens in the repeated hour too": (
        [Window("0 * * * *", "10m", BERLIN)],
        "2027-10-31 00:15",
        closed_until("2027-10-31 01:00"),
    ),
    "weekdays wrap": (
        [Window("0 2 * * sat-sun", "1h")],
        "2030-01-05 03:00",
        closed_until("2030-01-06 02:00"),
    ),
    "hours wrap": (
        [Window("0 22-2 * * *", "10m")],
        "2030-01-01 23:30",
        closed_until("2030-01-02 00:00"),
    ),
    "a step goes on over the wrap": (
        [Window("0 23-4/2 * * *", "10m")],
        "2030-01-01 23:30",
        closed_until("2030-01-02 01:00"),
    ),
    "a day that does not exist never comes": (
        [Window("0 0 31 2 *", "1h")],
        "2030-01-01 00:00",
        (False, None),
    ),
    "nor does an hour that the clocks always skip": (
        [Window("* 2 25-31 3 */7", "1h", BERLIN)],
        "2030-01-01 00:00",
        (False, None),
    ),
}


@pytest.mark.parametrize(("windows", "now", "expected"), CASES.values(), ids=CASES)
def test_windows(windows, now, expected):
    assert schedule(windows, utc(now)) == expected
    assert schedule(windows, utc(now) + timedelta(microseconds=1)) == expected


# Changes of an hour, of half an hour, of two hours and of a whole day; at night and at midnight.
CLOCK_CHANGES = [
    (BERLIN, "2027-03-28 01:00"),
    (BERLIN, "2027-10-31 01:00"),
    ("America/New_York", "2027-11-07 06:00"),
    ("America/Santiago", "2024-04-07 03:00"),
    ("America/Santiago", "2024-09-08 04:00"),
    ("America/Havana", "2024-11-03 05:00"),
    ("Australia/Lord_Howe", "2024-04-06 15:00"),
    ("Australia/Lord_Howe", "2024-10-05 15:30"),
    ("Antarctica/Troll", "2024-10-27 01:00"),
    ("Pacific/Apia", "2011-12-30 10:00"),
    ("UTC", "2027-12-31 23:00"),
]
WEEKDAYS = ["sun", "Mon", "TUE", "wed", "thu", "fri", "sat"]
MONTHS = ["jan", "Feb", "MAR", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


def random_field(chance, values, near, names=(), stars=0.3):
    """Return a field's text, and the values that it stands for, which lie around `near`."""
    if chance.random() < stars:
        step = chance.choice([1, 1, 2, 5])
        return "*" if step == 1 else f"*/{step}", set(values[::step])

    def spelt(index):
        return chance.choice([str(values[index]), *names[index : index + 1]])

    items, meant = [], set()
    for _ in range(chance.choice([1, 1, 2])):
        first = (values.index(near) - chance.randrange(-1, 3)) % len(values)
        count, step = chance.choice([1, 1, 2, 4, 6]), chance.choice([1, 1, 2])
        indexes = [(first + each) % len(values) for each in range(count)]
        span = f"{spelt(first)}-{spelt(indexes[-1])}/{step}".removesuffix("/1")
        items.append(span if count > 1 else spelt(first))
        meant |= {values[each] for each in indexes[::step]}
    return ",".join(items), meant


def openings_by_watching_the_clock(fields, zone, minutes):
    texts, (minute, hour, day, month, weekday) = zip(*fields, strict=True)
    starred = [text.startswith("*") for text in texts]

    def matches(wall):
        days = (wall.day in day, wall.isoweekday() % 7 in weekday)
        on_day = all(days) if starred[2] or starred[4] else any(days)
        return wall.minute in minute and wall.hour in hour and wall.month in month and on_day

    furthest = None
    for instant in minutes:
        wall = instant.astimezone(zone).replace(tzinfo=None)
        furthest = furthest or wall - MINUTE
        newly_reached = [furthest + MINUTE * (n + 1) for n in range((wall - furthest) // MINUTE)]
        furthest = max(furthest, wall)
        if any(map(matches, [wall] if starred[0] or starred[1] else newly_reached)):
            yield instant


@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES)
def test_any_schedule_that_is_admitted_agrees_with_a_watcher_of_the_clock(zone, change):
    chance, seen = random.Random(zone + change), set()
    minutes = [utc(change) + MINUTE * each for each in range(-12 * 60, 26 * 60)]
    wall = (utc(change) - MINUTE).astimezone(ZoneInfo(zone))
    for _ in range(25):
        fields = [
            random_field(chance, range(60), chance.choice([0, 30, 59])),
            random_field(chance, range(24), (wall.hour + 1) % 24),
            random_field(chance, range(1, 32), wall.day, stars=0.7),
            random_field(chance, range(1, 13), wall.month, MONTHS, stars=0.6),
            random_field(chance, range(7), wall.isoweekday() % 7, WEEKDAYS, stars=0.6),
        ]
        length = chance.choice([1, 20, 60, 180])
        window = Window(" ".join(text for text, _ in fields), f"{length}m", zone)
        manifest = module_with_window(schedule=window.schedule, timeZone=zone)
        assert module_rules.problems(MODULES.decode(json.dumps(manifest).encode())) == []

        openings = list(openings_by_watching_the_clock(fields, ZoneInfo(zone), minutes))
        for _ in range(40):
            now = utc(change) + timedelta(seconds=chance.uniform(-3, 6) * 3600)
            start = next((each for each in openings if each + MINUTE * length > now), None)
            is_open, changes_at = schedule([window], now)
            seen.add(is_open)
            if start is None:
                assert not is_open, (window, now)
                assert changes_at is None or changes_at > minutes[-1], (window, now)
            else:
                expected = (True, start + MINUTE * length) if start <= now else (False, start)
                assert (is_open, changes_at) == expected, (window, now)
    assert seen == {True, False}
