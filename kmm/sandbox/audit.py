"""What ServiceAccounts asked of the API server, from its audit log."""

import threading
from pathlib import Path

import msgspec

POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}


class _User(msgspec.Struct, frozen=True):
    username: str = ""


class _Target(msgspec.Struct, frozen=True):
    resource: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""


class _Response(msgspec.Struct, frozen=True):
    code: int = 0


class Request(msgspec.Struct, frozen=True):
    verb: str
    stage: str
    user: _User
    uri: str = msgspec.field(name="requestURI")
    target: _Target = msgspec.field(name="objectRef", default=_Target())
    response: _Response = msgspec.field(name="responseStatus", default=_Response())
    annotations: dict[str, str] = {}

    @property
    def is_write(self) -> bool:
        return self.verb in {"create", "update", "patch", "delete", "deletecollection"}

    def __repr__(self) -> str:
        return f"{self.verb} {self.uri} -> {self.response.code}"


class AuditLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0
        self._requests: list[Request] = []
        self._lock = threading.Lock()

    def requests(self) -> list[Request]:
        """Return every request so far, oldest first. A watch counts when it starts."""
        with self._lock, self.path.open("rb") as log:
            log.seek(self._offset)
            whole_lines, newline, _ = log.read().rpartition(b"\n")
            self._offset += len(whole_lines + newline)
            self._requests += [
                request
                for request in msgspec.json.Decoder(Request).decode_lines(whole_lines)
                if request.verb != "watch" or request.stage == "ResponseStarted"
            ]
            return list(self._requests)
