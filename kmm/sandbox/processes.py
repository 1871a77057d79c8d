"""Child processes and scratch files that cannot outlive this process."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from kmm.sandbox import SandboxError

T = TypeVar("T")


class Workspace:
    """A temporary folder and a process group, both removed on `close` or when we die.

    A shell outside the group removes them when its pipe from us ends, so SIGKILL is covered too.
    Being a group of their own also keeps Ctrl-C from the children.
    """

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="kmm-sandbox-"))
        self._children: list[subprocess.Popen[bytes]] = []
        self._reserved: list[socket.socket] = []
        # It only keeps the group in being while the other members come and go.
        self._leader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0)
        script = 'trap "" HUP TERM; read -r _; kill -s KILL -- "-$1" 2>/dev/null; rm -rf -- "$2"'
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", script, "kmm-sandbox-guard", str(self._leader.pid), self.path],
            stdin=subprocess.PIPE,
            process_group=0,
        )

    def spawn(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """Start a program whose output is appended to `log(name)`."""
        with self.log(name).open("ab") as log:
            child = subprocess.Popen(
                command,
                env=env,
                cwd=self.path,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._leader.pid,
            )
        self._children.append(child)
        return child

    def reserve_port(self) -> int:
        """Return a loopback port that Linux gives to nobody else, before or between its servers."""
        self._reserved.append(holder := socket.socket())
        holder.bind(("127.0.0.1", 0))
        # The holder never listens, so a server that sets this too may share the port.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(holder.getsockname()[1])

    def log(self, name: str) -> Path:
        return self.path / f"{name}.log"

    def log_tail(self, name: str, lines: int = 15) -> str:
        return "\n".join(self.log(name).read_text(errors="replace").splitlines()[-lines:])

    def close(self) -> None:
        for child in reversed(self._children):
            child.kill()
            child.wait()
        for holder in self._reserved:
            holder.close()
        if self._guard.returncode is None:
            self._guard.communicate(b"\n")
            self._leader.communicate()


def wait_for(what: str, check: Callable[[], T | None], timeout: float = 120) -> T:
    """Poll until `check` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        if time.monotonic() > deadline:
            raise SandboxError(f"gave up waiting for {what} after {timeout:g} s")
        time.sleep(0.1)
    return result
