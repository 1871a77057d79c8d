"""Turns what goes wrong in talking to a cluster into plain lines."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import NoReturn

import click
import msgspec
import structlog
import urllib3
from cachetools import TTLCache

from informers.transport import ApiError
from kmm.cli.terminal import plain, warn

_INTERRUPTED = 130
_warned: TTLCache[str, None] = TTLCache(256, ttl=60)
_warned_lock = Lock()


def warn_once(message: str) -> None:
    """Say it at most once a minute: when a server goes away, every watch fails alike."""
    with _warned_lock:
        if message not in _warned:
            _warned[message] = None
            warn(message)


def _log_as_warning(_logger: object, level: str, event: structlog.typing.EventDict) -> NoReturn:
    if level in ("warning", "error"):
        parts = (event["event"], event.get("object"), event.get("error"))
        with suppress(BrokenPipeError):
            warn_once(": ".join(str(part) for part in parts if part))
    raise structlog.DropEvent


@contextmanager
def failures_as_lines() -> Iterator[None]:
    structlog.configure(processors=[_log_as_warning])
    try:
        yield
    except ApiError as error:
        cause = "the cluster does not accept your credentials: " if error.code == 401 else ""
        raise click.ClickException(plain(cause + " ".join(str(error).split()))) from None
    except msgspec.DecodeError as error:
        raise click.ClickException(plain(f"cannot read the server's answer: {error}")) from None
    except urllib3.exceptions.LocationValueError as error:
        raise click.ClickException(plain(f"the kubeconfig's server is no URL: {error}")) from None
    except KeyboardInterrupt:
        raise click.exceptions.Exit(_INTERRUPTED) from None
