"""Durations as Kubernetes writes them, such as 90s or 1h30m."""

import re
from datetime import timedelta

import durationpy

# durationpy overlooks whatever stands between the parts that it knows.
_DURATION = re.compile(r"0|([0-9]{1,9}(\.[0-9]+)?(ns|us|µs|ms|s|m|h)){1,9}")


def parse_duration(text: str) -> timedelta:
    if not _DURATION.fullmatch(text):
        raise ValueError("expected a duration such as 90s or 1h30m")
    return durationpy.from_str(text)
