"""What the kernel logs about a load. modprobe knows only an error number."""

import re
import subprocess
from collections.abc import Collection, Iterable

from kmm.worker import traces

_LINE = re.compile(r"^<(\d+)>(?:\[[^]]*\])* ?(.*)$", re.MULTILINE)
_FROM_THE_LOADER = r"^(Loading of |Lockdown: |module: |Invalid ELF |LoadPin: |Module )"
_NO_CAUSE = re.compile(r"taints kernel|tainting kernel|kernel taint|Modules linked in")
_ERROR = 3
"""The least urgent of the log levels that mean an error."""
_DEBUG = 7
"""The kernel's last level. What programs write into its log lies above."""
_MOST_LINES = 3


def position() -> str | None:
    """Return what marks the present end of the log, or None if the Pod may not read it."""
    if (log := _read()) is None:
        return None
    last_line = log.rstrip("\n").rpartition("\n")[2]
    timestamp = re.match(r"<\d+>\[[ \d.]+\]", last_line)
    return timestamp[0] if timestamp else last_line


class KernelLog:
    """What is logged after a position, or else from now on, as far as the kernel still has it."""

    def __init__(self, since: str | None = None) -> None:
        self._since = position() if since is None else since

    def _lines(self) -> list[tuple[int, str]]:
        log = _read() or ""
        new = log.rpartition(self._since)[2] if self._since else log
        return [(int(level), text.strip()) for level, text in _LINE.findall(new)]

    def quote(self, names: Iterable[str]) -> str:
        """Return the first lines about these modules, as the end of a message.

        Other lines are left out unless they are errors: they are no business of the Module's owner.
        """
        spellings = (rf"\b{re.escape(name).replace('_', '[-_]')}\b" for name in names)
        relevant = re.compile("|".join([_FROM_THE_LOADER, *spellings]), re.IGNORECASE)
        lines = [
            text
            for level, text in self._lines()
            if (level <= _ERROR or relevant.search(text)) and not _NO_CAUSE.search(text)
        ]
        return f"; the kernel says: {' | '.join(lines[:_MOST_LINES])}" if lines else ""

    def first(self, kind: traces.Kind, modules: Collection[str]) -> str:
        """Quote the first oops, or warning, in the code of these modules."""
        return traces.quote(
            (text for level, text in self._lines() if level <= _DEBUG), kind, modules
        )


def _read() -> str | None:
    try:
        result = subprocess.run(["dmesg", "-r"], capture_output=True, errors="replace")
    except OSError:
        return None
    return None if result.returncode else result.stdout
