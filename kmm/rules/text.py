"""Messages that stay short at any cluster size, and safe to print."""

from collections.abc import Iterable

MAX_LINE = 400


def join_first(names: Iterable[object], total: int | None = None, most: int = 5) -> str:
    """Name the first few in order, and count the rest."""
    listed = sorted(map(str, names))
    more = (len(listed) if total is None else total) - min(most, len(listed))
    return ", ".join(listed[:most]) + (f" and {more} more" if more else "")


def truncate(text: str, most: int = MAX_LINE) -> str:
    """Make one bounded line of a message. Its end is kept, since that is where the error is."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= most else "…" + line[-most:]


def printable(text: str) -> str:
    """Write control characters as escapes, so that a terminal shows them instead of obeying."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
