"""Which of a node's installed kernels are coming, going by their names alone."""

import re
from collections.abc import Iterable

MAX_COMING = 4
"""Each costs a build. A node that has more is pinned to an old kernel, and boots few of them."""

# Linux allows 64 characters. The name comes from a node, and goes into tags and build arguments.
_RELEASE = re.compile(r"[0-9]+\.[0-9]+[A-Za-z0-9._+~-]*")


def is_release(name: str) -> bool:
    return len(name) <= 64 and _RELEASE.fullmatch(name) is not None


def coming(installed: Iterable[str], running: str) -> list[str]:
    """Return the kernels that are neither running nor older, the likeliest to be booted first.

    Another flavour of the running version, such as its real-time build, is not older.
    """
    names = {name.removesuffix("+") for name in installed if is_release(name)}
    found = (name for name in names - {running} if not is_newer(running, name))

    def likelihood(name: str) -> tuple[object, ...]:
        return _version(name), _flavour(name) == _flavour(running), _parts(name)

    return sorted(found, key=likelihood, reverse=True)[:MAX_COMING] if running else []


def is_newer(kernel: str, than: str) -> bool:
    if _version(kernel) != _version(than):
        return _version(kernel) > _version(than)
    # Some count their builds after a word, as in 6.6.30-arch1-2.
    return _flavour(kernel) == _flavour(than) and _parts(kernel) > _parts(than)


def _version(name: str) -> tuple[list[int], bool, list[int]]:
    """Return the numbers before the first word. A release candidate comes before its release."""
    numbers = [int(each) for each in re.findall("[0-9]+", re.split("[A-Za-z]", name)[0])]
    return numbers[:3], re.search("rc[0-9]", name) is None, numbers[3:]


def _flavour(name: str) -> list[str]:
    return re.findall("[A-Za-z]+", name)


def _parts(name: str) -> list[tuple[int, str]]:
    """As in RPM, any number is newer than a word."""
    parts = re.findall("[0-9]+|[A-Za-z]+", name)
    return [(int(each), "") if each.isdigit() else (-1, each) for each in parts]
