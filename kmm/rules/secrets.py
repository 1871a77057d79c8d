"""Finds known secrets in a program's output, in time linear in the size of both.

Any stretch of WINDOW characters that the output shares with a secret is hidden. Whitespace does not
count, so a secret is also found when it was wrapped, indented, cut short or printed line by line.
"""

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus

import msgspec

HIDDEN = "***"
WINDOW = 8
SHORTEST_PART = 4
"""A shorter part of a secret would match harmless text."""
WORD = re.compile(r"""[^\s"'`=:;,@&()\[\]{}<>]+""")
_PASSWORD_IN_URL = re.compile(r"(://[^\s:/@]*:)[^\s/]+@")
_BASE64_TEXT = re.compile(r"[A-Za-z0-9]+={0,2}")


class _Login(msgspec.Struct):
    auth: bytes = b""
    username: str = ""
    password: str = ""
    identitytoken: str = ""
    registrytoken: str = ""


class _DockerConfig(msgspec.Struct):
    auths: dict[str, _Login]


def hide_secrets(text: str, secrets: Iterable[bytes] = ()) -> str:
    """Hide each secret in the forms in which tools print one, and any password in a URL."""
    wanted, shared, spans = set(windows(text)), set[str](), []
    for secret in secrets:
        for value, is_printed_plain in _values_in(secret):
            plain = _plain_forms(value) if is_printed_plain else []
            for form in (*plain, *_encoded_forms(value)):
                shared.update(wanted.intersection(windows(form)))
                if SHORTEST_PART <= len(form) < WINDOW:
                    spans += _occurrences(re.escape(form), text)
            spans += _short_parts(text, plain[0].strip()) if plain else []
    hidden = hide_spans(text, [*spans, *shared_spans(text, shared)])
    return _PASSWORD_IN_URL.sub(rf"\1{HIDDEN}@", hidden)


def windows(text: str) -> Iterator[str]:
    solid = "".join(text.split())
    return (solid[start : start + WINDOW] for start in range(len(solid) - WINDOW + 1))


def shared_spans(text: str, known: Collection[str]) -> list[tuple[int, int]]:
    """Return where the text has one of the known windows."""
    starts = [start for start, window in enumerate(windows(text)) if window in known]
    positions = [at for at, char in enumerate(text) if not char.isspace()] if starts else []
    return [(positions[start], positions[start + WINDOW - 1] + 1) for start in starts]


def hide_spans(text: str, spans: Collection[tuple[int, int]]) -> str:
    """Hide the spans with the words that they touch: base64 blurs where a secret ends."""
    if not spans:
        return text
    touched = bytearray(len(text))
    for start, end in spans:
        touched[start:end] = b"\1" * (end - start)
    words = [m.span() for m in _BASE64_TEXT.finditer(text) if 1 in touched[m.start() : m.end()]]
    pieces: list[str] = []
    done = 0
    for start, end in sorted([*spans, *words]):
        if start > done or not pieces:
            pieces += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _values_in(secret: bytes) -> Iterator[tuple[bytes, bool]]:
    """Of a registry login only the credentials are secret as text. It names the registry too."""
    try:
        logins = msgspec.json.decode(secret, type=_DockerConfig).auths.values()
        has_more = len(msgspec.json.decode(secret)) > 1
    except (msgspec.DecodeError, UnicodeDecodeError):
        yield secret, True
        return
    yield secret, has_more
    for login in logins:
        texts = (login.username, login.password, login.identitytoken, login.registrytoken)
        yield login.auth, False
        yield from ((each, True) for each in (*login.auth.split(b":", 1), *map(str.encode, texts)))


def _plain_forms(value: bytes) -> list[str]:
    """Return it as it is, and then escaped for JSON and for a URL."""
    forms = [value.decode(errors="replace")]
    with suppress(UnicodeDecodeError):
        text = value.decode().strip()
        in_url = quote(text, safe="")
        in_lower_case = re.sub("%..", lambda escape: escape[0].lower(), in_url)
        forms += [json.dumps(text)[1:-1], in_url, in_lower_case, quote(text), quote_plus(text)]
    return list(dict.fromkeys(forms))


def _encoded_forms(value: bytes) -> set[str]:
    """Within a longer text, such as user:password, base64 has three ways to spell a value."""
    forms = {value.hex()}
    for offset, blurred in enumerate((0, 2, 3)):
        shifted = bytes(offset) + value
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            forms.add(encode(shifted).decode()[blurred : len(shifted) * 4 // 3])
    return forms


def _short_parts(text: str, secret: str) -> Iterator[tuple[int, int]]:
    """Find what is shorter than a window: the secret itself, or one of its lines or words."""
    if 0 < len(secret) < SHORTEST_PART:
        yield from _occurrences(rf"(?<!\w){re.escape(secret)}(?!\w)", text)
    for part in {secret, *map(str.strip, secret.splitlines()), *WORD.findall(secret)}:
        is_short = len(part) >= SHORTEST_PART and len("".join(part.split())) < WINDOW
        if is_short and part in text:
            yield from _occurrences(re.escape(part), text)


def _occurrences(pattern: str, text: str) -> list[tuple[int, int]]:
    return [found.span() for found in re.finditer(pattern, text)]
