"""The HTTP proxy that builders use, and which of its addresses hold a login."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote_to_bytes

_NAMES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_PROXY_VARIABLE = re.compile(r"\w+_proxy", re.I | re.A)
_SCHEME = re.compile(r"^\w+://")


def proxy_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return each variable in both cases, because apt and curl read only the lower one."""
    values = {name: env.get(name) or env.get(name.lower()) for name in _NAMES}
    return {
        spelling: value
        for name, value in values.items()
        if value
        for spelling in (name, name.lower())
    }


def has_login(name: str, value: str) -> bool:
    """Whether a variable or a build argument is the address of a proxy, with credentials."""
    return "@" in value and bool(_PROXY_VARIABLE.fullmatch(name))


def credentials(addresses: Iterable[str]) -> Iterator[bytes]:
    """Return each password as it is written, as it is meant, and in its Basic header."""
    for address in addresses:
        login = _SCHEME.sub("", address).rpartition("@")[0]
        user, _, password = login.partition(":")
        # Without a password, the user's name is a token.
        yield (password or user).encode()
        yield unquote_to_bytes(password or user)
        yield base64.b64encode(unquote_to_bytes(f"{user}:{password}"))
