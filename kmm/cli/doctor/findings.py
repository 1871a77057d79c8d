"""What a check finds."""

from collections.abc import Iterator
from enum import StrEnum

from informers.resource import Value
from informers.transport import ApiError


class Result(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"
    UNKNOWN = "unknown"


class Finding(Value, frozen=True):
    subject: str
    result: Result
    detail: str
    remedy: str = ""


def as_far_as_allowed(subject: str, check: Iterator[Finding]) -> Iterator[Finding]:
    """A check that the user may not make has neither passed nor failed."""
    try:
        yield from check
    except ApiError as error:
        if error.code != 403:
            raise
        yield Finding(subject, Result.UNKNOWN, str(error), "ask as a user who may")
