"""What the kernel logs about a load. modprobe knows only an error number."""

import re
import subprocess
from collections.abc import Iterable

_LINE = re.compile(r"^<(\d+)>(?:\[[^]]*\])* ?(.*)$", re.MULTILINE)
_FROM_THE_LOADER = r"^(Loading of |Lockdown: |module: |Invalid ELF |LoadPin: |Module )"
_NO_CAUSE = re.compile(r"taints kernel|tainting kernel|kernel taint|Modules linked in")
_ERROR = 3
"""The least urgent of the log levels that mean an error. The facilities of programs lie above."""
_MOST_LINES = 3


class KernelLog:
    """The log from the moment at which this is made. It is empty if the Pod may not read it."""

    def __init__(self) -> None:
        self._last_line = _read().rstrip("\n").rpartition("\n")[2]

    def quote(self, names: Iterable[str]) -> str:
        """Return the first lines about these modules, as the end of a message.

        Other lines are left out unless they are errors: they are no business of the Module's owner.
        """
        log = _read()
        new = log.rpartition(self._last_line)[2] if self._last_line else log
        spellings = (rf"\b{re.escape(name).replace('_', '[-_]')}\b" for name in names)
        relevant = re.compile("|".join([_FROM_THE_LOADER, *spellings]), re.IGNORECASE)
        lines = [
            text.strip()
            for level, text in _LINE.findall(new)
            if (int(level) <= _ERROR or relevant.search(text)) and not _NO_CAUSE.search(text)
        ]
        return f"; the kernel says: {' | '.join(lines[:_MOST_LINES])}" if lines else ""


def _read() -> str:
    try:
        return subprocess.run(["dmesg", "-r"], capture_output=True, errors="replace").stdout
    except OSError:
        return ""
