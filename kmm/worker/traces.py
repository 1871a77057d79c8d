"""Finds the kernel's reports of oopses and warnings in its log, and whose code each is about."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

Kind = Literal["oops", "warning", "other"]

# On every architecture an oops is numbered, as in "Oops: 0002 [#1] SMP".
_HEADLINES: dict[Kind, str] = {
    "oops": r"(watchdog: )?BUG: |kernel BUG at |Unable to handle kernel |.* \[#\d+\]( |$)",
    "warning": r"WARNING: |UBSAN: ",
    "other": r"(rcu: )?INFO: |NMI backtrace |sysrq: ",
}
_DUMP_BEGINS = r"CPU: \d+ .*PID: "
_DUMP_ENDS = r"---\[ end |</TASK>"
# What follows these was only interrupted.
_INTERRUPTED = r"</(IRQ|NMI)>|el1h?_(64_)?(irq|interrupt)\+"
# The module's build ID may follow its name.
_IN_A_MODULE = r"\+0x[0-9a-f]+/0x[0-9a-f]+ \[(\w+)[ \]]"
# The kernel marks the addresses that merely lie on the stack.
_GUESSED = r"\? |.*\(unreliable\)"


class Trace(NamedTuple):
    kind: Kind
    lines: list[str]

    def culprit(self) -> tuple[str, str]:
        """Return the innermost module on the stack, and its line. Both are empty if there is none.

        The kernel's own functions are passed over: kfree() fails for the driver that called it.
        """
        is_lockup = "lockup" in self.lines[0]
        for line in self.lines:
            if re.match(_INTERRUPTED, line) and not is_lockup:
                break
            if (frame := re.search(_IN_A_MODULE, line)) and not re.match(_GUESSED, line):
                return frame[1], line
        return "", ""


def quote(lines: Iterable[str], kind: Kind, modules: Collection[str]) -> str:
    """Return the first report of that kind about one of these modules: what happened, and where."""
    for trace in _traces(lines):
        module, place = trace.culprit()
        if trace.kind == kind and module in modules:
            return " | ".join(dict.fromkeys([trace.lines[0], place]))
    return ""


def _traces(lines: Iterable[str]) -> Iterator[Trace]:
    """A report has one or more headlines, and then one dump of the registers and the stack."""
    trace, has_dump = None, False
    for line in lines:
        kind = next((kind for kind, start in _HEADLINES.items() if re.match(start, line)), None)
        begins_dump = bool(re.match(_DUMP_BEGINS, line))
        is_another = kind not in (None, trace and trace.kind) or (
            has_dump and (kind or begins_dump)
        )
        if trace and (is_another or re.match(_DUMP_ENDS, line)):
            yield trace
            trace = None
        if kind and not trace:
            trace, has_dump = Trace(kind, []), False
        if trace:
            trace.lines.append(line)
            has_dump |= begins_dump
    if trace:
        yield trace
