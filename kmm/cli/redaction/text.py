"""Free text: messages and logs.

A plugin, a health check or a build may print anything, and the manager quotes them in statuses,
events and its log. So a message is kept only as far as its reason shows that somebody else wrote
it. Every pattern here takes linear time.
"""

import re
from collections.abc import Iterable, Iterator, Set
from functools import cache

from kmm.cli.redaction import allowed
from kmm.rules.secrets import HIDDEN, SHORTEST_PART, WINDOW, hide_spans, shared_spans, windows
from kmm.rules.states import State

_QUOTING_REASONS = "RolloutFailed|RollingOut|RollingBack|ProgressDeadlineExceeded|Deferred"
_LEAD_IN = re.compile(
    rf"(?:{_QUOTING_REASONS}|(?P<name>[a-z0-9]\S*)"
    r"(?: is (?P<phase>[A-Z]\w*+)| (?:missed its deadline and )?is rolled back)?): "
)
_REASON = re.compile(r"([A-Z][A-Za-z]*+): ")
_QUOTE_BEGINS = re.compile(r"PluginFailed|ImageFailed|its health check|its plugin fails|healthy: ")
_PHRASE_OR_WORD = re.compile(
    r"(?P<phrase>its health check(?: failed)?|the (?:build|sign) Pod failed|[0-9]{1,6} nodes?:"
    r"|it offers [0-9]{1,9} of the [0-9]{1,9} devices that it had|its plugin fails"
    r"|its kernel module does not load|RestartPlugin|Reload\b|Reboot\b"
    r"|is (?:Pulling|Draining|Reloading|Verifying|Done))"
    r"|[^\s,;()]++"
)

_NAME = r"(?!(?:time|ts|level|msg|message|err|error|code|desc|container|pod|node)[\\\"=])[\w.-]++"
_NO_SETTING = rf"(?!(?:{allowed.SETTING.pattern})(?![^\s,;)]))"
_IN_DOUBLE_QUOTES = r'(?:[^"\\]|\\.)*+'
_VALUE = rf"""(?:\\"(?:(?!\\").)*+(?:\\")?|"{_IN_DOUBLE_QUOTES}"?|'[^']*+'?|\S)++"""
_VALUES = [
    re.compile(pattern)
    for pattern in (
        rf"'{_NAME}=([^']++)",
        rf'"{_NAME}=({_IN_DOUBLE_QUOTES})',
        rf'"{_NAME}": ?"({_IN_DOUBLE_QUOTES})',
        rf"(?<![\w.-]){_NAME}={_NO_SETTING}({_VALUE})",
        rf"(?<!\S)(?:--[\w-]++|-u) (?!-)({_VALUE})",
        r"://((?:[^\s/@]*+@)++)",
        r"(?:Bearer|Basic) (\S++)",
        rf"(?i:passw(?:or)?d|token|secret|key): ({_VALUE})",
    )
]
"""The forms in which a program prints a value that it was given."""


class TextFilter:
    def __init__(self, hidden: Iterable[str], shown: Iterable[str], names: Set[str]) -> None:
        """Take the values that the objects have lost, and those that they keep, so are no secret.

        The names, of objects and images, are all that stays of a message that is not kept.
        """
        self._names = {*names, *State, *allowed.DISTINCT_REASONS}
        self._windows: set[str] = set()
        self._short: set[str] = set()
        for value in hidden:
            self._windows.update(windows(value))
            if len(value) >= SHORTEST_PART and next(windows(value), None) is None:
                self._short.add(" ".join(value.split()))
        for value in shown:
            self._windows.difference_update(windows(value))
            self._short.difference_update((value, *re.split(r"\W", value)))
        self._short_starts = {value[:SHORTEST_PART] for value in self._short}
        self._line = cache(self._without_values)

    def trusted(self, text: str) -> str:
        """Keep a text, but for the values in it: a worker's error may quote a parameter."""
        return "\n".join(map(self._line, text.split("\n")))

    def message(self, text: str, reason: str) -> str:
        """Keep what the reason vouches for. A condition with several causes has a line for each."""
        if reason and text.startswith(f"{reason}: "):
            causes = ((line, line.partition(": ")[0]) for line in text.split("\n"))
            return "\n".join(self._cause(*each) for each in causes)
        return self._cause(text, reason)

    def _cause(self, text: str, reason: str) -> str:
        is_ours, at = reason in allowed.REASONS or reason in allowed.ACTIONS, 0
        # A rollout puts words of its own before the reason of a node.
        while not is_ours and (lead_in := _LEAD_IN.match(text, at)):
            if lead_in["name"] and lead_in["name"] not in self._names:
                break
            is_ours, at = lead_in["phase"] == State.DRAINING, lead_in.end()
        inner = _REASON.match(text, at)
        if is_ours or (inner and inner[1] in allowed.DISTINCT_REASONS):
            quote = _QUOTE_BEGINS.search(text, at)
            at = quote.start() if quote else len(text)
        return self.trusted(text[:at]) + self._only_names(text[at:])

    def _only_names(self, text: str) -> str:
        kept: list[str] = []
        for word in _PHRASE_OR_WORD.finditer(text):
            if word["phrase"] or word[0].removesuffix(":") in self._names:
                kept.append(word[0])
            elif kept[-1:] != [HIDDEN]:
                kept.append(HIDDEN)
        return " ".join(kept)

    def _without_values(self, line: str) -> str:
        spans = [found.span(1) for pattern in _VALUES for found in pattern.finditer(line)]
        spans += shared_spans(line, self._windows)
        spans += self._short_values(line) if self._short else ()
        return hide_spans(line, [(start, end) for start, end in spans if start < end])

    def _short_values(self, line: str) -> Iterator[tuple[int, int]]:
        for start in range(len(line)):
            if line[start : start + SHORTEST_PART] in self._short_starts:
                ends = range(start + SHORTEST_PART, min(start + 2 * WINDOW, len(line) + 1))
                yield from ((start, end) for end in ends if line[start:end] in self._short)
