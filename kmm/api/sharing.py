"""One copy of what many cached objects have in common.

Decoding gives each object its own strings. With hundreds of Modules on a node, those copies would
be most of the manager's memory.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

_MAX_SHARED_LENGTH = 512
"""Longer texts are seldom alike, and remembering them would keep what anybody may put there."""


@lru_cache(4096)
def first_seen(value: Hashable) -> Any:
    """Return the equal value that is in use already, if there is one."""
    return value


def with_shared_texts(texts: dict[str, str]) -> dict[str, str]:
    return {
        first_seen(key): text if len(text) > _MAX_SHARED_LENGTH else first_seen(text)
        for key, text in texts.items()
    }
