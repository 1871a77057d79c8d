"""kubectl's options, which may come before or after a command's name."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from kmm.rules.durations import parse_duration

F = TypeVar("F", bound=Callable[..., Any])


def duration(text: str) -> float:
    """Return the seconds in 90, 90s or 1h30m."""
    try:
        seconds = parse_duration(f"{text}s" if text.isdecimal() else text).total_seconds()
    except ValueError:
        raise ValueError(f"{text!r} is no duration such as 90s or 1h30m") from None
    return min(seconds, 1e9)  # A socket's time-out overflows not far above that.


def name(text: str) -> str:
    """Return an object's name, which may have its kind before it, as `kubectl get -o name` has."""
    bare = re.sub(r"^(modules?(\.kmm\.sigs\.x-k8s\.io)?|nodes?)/", "", text)
    if not re.fullmatch("[a-z0-9][-a-z0-9.]{0,252}", bare):
        hint = "; give a namespace with -n" if "/" in bare else ""
        raise ValueError(f"{text!r} is no valid name{hint}")
    return bare


def release(text: str) -> str:
    if not re.fullmatch("[!-~]{1,64}", text.strip()):
        raise ValueError(f"{text!r} is no kernel release; give it as `uname -r` prints it")
    return text.strip()


def labels(text: str) -> dict[str, str]:
    """Return the labels in KEY=VALUE,KEY=VALUE."""
    pairs = [
        re.fullmatch(r"([-\w./]+)==?([-\w.]*)", part.strip(), re.A) for part in text.split(",")
    ]
    if not all(pairs):
        raise ValueError(f"{text!r} is not of the form KEY=VALUE or KEY=VALUE,KEY=VALUE")
    return {pair[1]: pair[2] for pair in pairs if pair}


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    if value is not None:
        context.ensure_object(dict)[option.name] = value


_shared = functools.partial(click.option, expose_value=False, callback=_remember)
_CONNECTION = (
    _shared("-n", "--namespace", type=name, help="The namespace. Default: the context's."),
    _shared("--context", metavar="NAME", help="The kubeconfig's context to use."),
    _shared("--kubeconfig", metavar="FILE", help="Default: $KUBECONFIG, or ~/.kube/config."),
    _shared("--request-timeout", type=duration, help="How long to wait for one answer: 30s."),
)

output = click.option(
    "-o", "--output", type=click.Choice(["json", "yaml"]), help="Print data instead of text."
)


def connection(command: F) -> F:
    for option in reversed(_CONNECTION):
        command = option(command)
    return command


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a Target as its first argument, and one line for each failed request."""

    @connection
    @functools.wraps(command)
    def run(**arguments: object) -> None:
        from kmm.cli.failures import failures_as_lines
        from kmm.cli.leader import warn_of_another_version
        from kmm.cli.target import Target

        with failures_as_lines():
            context = click.get_current_context()
            target = Target(**context.ensure_object(dict))
            on_hub = context.parent is not None and context.parent.info_name == "hub"
            warn_of_another_version(target.client, "kmm.hub" if on_hub else "kmm.manager")
            command(target, **arguments)

    return run
