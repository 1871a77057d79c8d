"""How a spec is stored as a ControllerRevision, by the manager and the hub alike."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from informers.resource import Resource
from informers.writes import Create


def create(
    resource: Resource[Any], metadata: Mapping[str, object], number: int, data: object
) -> Create:
    """Return the request for a ControllerRevision that can be patched later.

    Its data is immutable byte for byte, yet any patch has the server encode the data anew. So it
    is sent as Go would write it, with sorted keys and with HTML's characters escaped.
    """
    text = msgspec.json.encode(data, order="sorted").decode()
    escaped = re.sub("[<>&\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
    body = {"metadata": metadata, "revision": number, "data": msgspec.Raw(escaped)}
    return Create(resource, body)
