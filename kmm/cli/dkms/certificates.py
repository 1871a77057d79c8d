"""The certificates of a private CA, from a user's file."""

import re
import ssl
from pathlib import Path

MAX_BYTES = 200 * 1024
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")


def read_certificates(path: Path) -> str:
    """Return them as PEM, and nothing else of the file, which may hold a private key too."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 1024} KiB; give only your own CA")
    bodies = _CERTIFICATE.findall(content.decode("ascii", errors="ignore"))
    lines = ("\n".join(body.split()) for body in bodies)
    pem = "".join(f"-----BEGIN CERTIFICATE-----\n{x}\n-----END CERTIFICATE-----\n" for x in lines)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError):
        raise ValueError(f"{path} holds no valid PEM certificate") from None
    return pem
