"""A rule about a resource's field, said once for Python and once for the API server's CEL."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import re2


@dataclass(frozen=True)
class Rule:
    path: str
    """As in the manifest, with [] for each item of a list. An absent field breaks no rule."""
    message: str
    holds: Callable[[Any, Any], object]
    """Given the value at the path, and the whole resource."""
    cel: str
    """The same test, of `self`."""

    def problems(self, resource: msgspec.Struct) -> list[str]:
        found = _find(resource, self.path.split("."), "")
        return [f"{at}: {self.message}" for at, value in found if not self.holds(value, resource)]


@dataclass(frozen=True)
class Text:
    """The strings that match every one of some RE2 patterns, and not the `never` pattern."""

    patterns: tuple[str, ...]
    never: str = ""

    def holds(self, text: str) -> bool:
        forbidden = self.never and re2.search(self.never, text)
        return not forbidden and all(re2.search(pattern, text) for pattern in self.patterns)

    def cel(self, name: str) -> str:
        tests = [f"{name}.matches(r'{pattern}')" for pattern in self.patterns]
        return " && ".join(tests + ([f"!{name}.matches(r'{self.never}')"] if self.never else []))


def required(path: str, text: Text, message: str) -> Rule:
    return Rule(path, message, lambda value, _: text.holds(value), text.cel("self"))


def optional(path: str, text: Text, message: str) -> Rule:
    """As `required`, but the empty string counts as unset."""
    cel = f"self == '' || {text.cel('self')}"
    return Rule(path, message, lambda value, _: not value or text.holds(value), cel)


def one_of(path: str, *choices: str) -> Rule:
    allowed = ["", *choices]
    message = f"is not a known value; use {', '.join(choices[:-1])} or {choices[-1]}"
    return Rule(path, message, lambda value, _: value in allowed, f"self in {json.dumps(allowed)}")


def at_most(path: str, limit: int, unit: str = "items") -> Rule:
    message = f"is too long; keep it to {limit} {unit}"
    return Rule(path, message, lambda value, _: len(value) <= limit, f"size(self) <= {limit}")


def between(path: str, least: int, most: int) -> Rule:
    message = f"is out of range; use a number from {least} to {most}"
    cel = f"self >= {least} && self <= {most}"
    return Rule(path, message, lambda value, _: least <= value <= most, cel)


def number_or_percentage(path: str, least: int, least_percent: Literal[0, 1] = 1) -> Rule:
    percentage = Text((f"^({'0|' if least_percent == 0 else ''}[1-9][0-9]?|100)%$",))
    return Rule(
        path,
        f"is out of range; use a number from {least}, without quotes, or {least_percent}% to 100%",
        lambda most, _: most >= least if isinstance(most, int) else percentage.holds(most),
        f"type(self) == int ? self >= {least} : {percentage.cel('self')}",
    )


def _find(value: Any, steps: list[str], at: str) -> Iterator[tuple[str, Any]]:
    if value is None:
        return
    if not steps:
        yield at.removeprefix("."), value
        return
    name = steps[0].removesuffix("[]")
    if isinstance(value, msgspec.Struct):
        index = value.__struct_encode_fields__.index(name)
        child = getattr(value, value.__struct_fields__[index])
    else:
        child = value.get(name)
    if name == steps[0]:
        yield from _find(child, steps[1:], f"{at}.{name}")
    else:
        for index, item in enumerate(child or ()):
            yield from _find(item, steps[1:], f"{at}.{name}[{index}]")
