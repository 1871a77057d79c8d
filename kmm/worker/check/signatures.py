"""Whether a kernel that enforces signatures has the key with which a module is signed.

The signature itself is not verified: a file that was changed after signing is left to the kernel.
"""

import mmap
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MARKER = b"~Module signature appended~\n"
_TRAILER_BYTES = 12
"""Of the kernel's struct module_signature, whose last four say how long the PKCS#7 message is."""
_SEQUENCE, _CERTIFICATES = 0x30, 0xA0
_COMMON_NAME = b"\x55\x04\x03"
# Only some distributions take .platform's keys for modules. Counting them refuses nothing wrongly.
_KEYRINGS = (".builtin_trusted_keys", ".secondary_trusted_keys", ".machine", ".platform")


class Signature(NamedTuple):
    key_id: bytes = b""
    """By which the kernel looks for the key. Empty where more than one key might do."""
    issuer: str = ""


class _Element(NamedTuple):
    """Of DER, in which PKCS#7 is written."""

    tag: int
    body: bytes


def read_signature(module: mmap.mmap) -> Signature | None:
    if module[-len(_MARKER) :] != _MARKER:
        return None
    end = len(module) - len(_MARKER) - _TRAILER_BYTES
    length = int.from_bytes(module[end + _TRAILER_BYTES - 4 : end + _TRAILER_BYTES], "big")
    try:
        return _signer(module[end - length : end])
    except (ValueError, IndexError):
        return Signature()


def problem(root: Path, signature: Signature | None) -> str:
    """Say why the kernel would reject a module with this signature, if it would."""
    if not _is_enforced(root):
        return ""
    if signature is None:
        return "is not signed, and the kernel enforces signatures"
    if signature.key_id and _is_unknown(root, signature.key_id):
        issuer = f' from "{signature.issuer}"' if signature.issuer else ""
        return f"is signed with a key{issuer} that the kernel does not trust"
    return ""


def _is_enforced(root: Path) -> bool:
    """Secure Boot sets sig_enforce on some kernels, and only locks down others."""
    with suppress(OSError):
        if (root / "sys/module/module/parameters/sig_enforce").read_text().strip() == "Y":
            return True
        lockdown = (root / "host/sys/kernel/security/lockdown").read_text()
        return "[integrity]" in lockdown or "[confidentiality]" in lockdown
    return False


def _is_unknown(root: Path, key_id: bytes) -> bool:
    """Have the kernel search its keyrings as it does for a load. Only a plain "no" counts.

    The names in /proc/keys would not do: they are the subjects', and a signature names the issuer.
    """
    with suppress(OSError):
        keys = (root / "host/proc/keys").read_text(errors="replace")
        rows = re.findall(r"(?m)^([0-9a-f]{8}) .*? keyring +(\.\w+): ", keys)
        keyrings = {f"0x{serial}": name for serial, name in rows if name in _KEYRINGS}
        searches = (("keyctl", "search", k, "asymmetric", f"ex:{key_id.hex()}") for k in keyrings)
        answers = (subprocess.run(each, capture_output=True, text=True) for each in searches)
        return _KEYRINGS[0] in keyrings.values() and all(
            "Required key not available" in answer.stderr for answer in answers
        )
    return False


def _signer(message: bytes) -> Signature:
    """The structure is RFC 5652's SignedData."""
    (content_info,) = _elements(message)
    _type, content = _elements(content_info.body)
    (signed_data,) = _elements(content.body)
    *parts, signers = _elements(signed_data.body)
    if any(part.tag == _CERTIFICATES for part in parts):
        return Signature()  # The kernel may trust one further up the chain.
    (signer,) = _elements(signers.body)
    identifier = _elements(signer.body)[1]
    if identifier.tag != _SEQUENCE:
        return Signature(identifier.body)
    issuer, serial = _elements(identifier.body)
    attributes = [_elements(_elements(part.body)[0].body) for part in _elements(issuer.body)]
    name = next((value.body for kind, value in attributes if kind.body == _COMMON_NAME), b"")
    return Signature(serial.body + issuer.body, name.decode(errors="replace"))


def _elements(data: bytes) -> list[_Element]:
    elements = []
    while data:
        tag, length, start = data[0], data[1], 2
        if length & 0x80:
            start += length & 0x7F
            length = int.from_bytes(data[2:start], "big")
        elements.append(_Element(tag, data[start : start + length]))
        data = data[start + length :]
    return elements
