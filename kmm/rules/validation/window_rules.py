"""When a maintenance window is refused."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from kmm.api.module import Module
from kmm.rules.validation.checks import Rule, Text, required

_CRON_FIELDS = (
    "[0-5]?[0-9]",
    "[01]?[0-9]|2[0-3]",
    "0?[1-9]|[12][0-9]|3[01]",
    "0?[1-9]|1[0-2]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec",
    "[0-7]|sun|mon|tue|wed|thu|fri|sat",
)
DURATION = Text(("^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?$", "[1-9]"))
_ZONE_NAME = Text((r"^[A-Z][-+\w]*(/[-+\w]+){0,2}$",), never="^Local$")


def window_rules(path: str) -> Iterator[Rule]:
    schedule = Text((f"(?i)^ *{' +'.join(map(_cron_list, _CRON_FIELDS))} *$",))
    message = 'is no cron schedule; give minute, hour, day, month and weekday, as in "0 2 * * 1-5"'
    yield required(f"{path}.schedule", schedule, message)
    yield required(f"{path}.duration", DURATION, "is no duration; write it like 3h or 1h30m")
    message = "is no time zone; give a name of the tz database, such as Europe/Berlin"
    yield Rule(
        f"{path}.timeZone",
        message,
        _is_time_zone,
        # CEL cannot catch an error. The server then quotes the expression, this message with it.
        f"self == '' || {_ZONE_NAME.cel('self')}"
        f" && string(timestamp(0).getHours(self)) != '{path}.timeZone: {message}'",
    )


def _cron_list(value: str) -> str:
    item = rf"(\*|({value})(-({value}))?)(/[1-9][0-9]?)?"
    return f"{item}(,{item})*"


def _is_time_zone(name: str, _: Module) -> bool:
    try:
        return not name or (_ZONE_NAME.holds(name) and ZoneInfo(name) is not None)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return False
