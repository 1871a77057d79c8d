"""What the commands print. Text from a cluster or a file never steers the terminal."""

import json
import re
from collections.abc import Iterable, Sequence

import click
import msgspec
import yaml
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

# As with kubectl, a long line is the terminal's to wrap: nothing is cut, and grep finds it whole.
_UNLIMITED = 100_000


def plain(text: object) -> str:
    """Return one line in which each control character is spelled out."""
    line = str(text)
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def styled(text: object, style: str = "") -> Text:
    return Text.assemble((plain(text), style))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A cell that is no Text is shown as plain text, and as a dash if it is empty."""
    grid = Table(*map(Column, headers), box=None, padding=(0, 3, 0, 0), header_style="")
    for row in rows:
        grid.add_row(*(c if isinstance(c, Text) else Text(plain(c) or "-") for c in row))
    return grid


def show(*items: RenderableType) -> None:
    console = Console(width=_UNLIMITED, height=1, markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        for item in items:
            console.print(styled(item) if isinstance(item, str) else item)
    for line in captured.get().splitlines():
        click.echo(line.rstrip(), color=console.is_terminal)


def warn(message: str) -> None:
    click.echo(f"Warning: {plain(message)}", err=True)


class _Dumper(yaml.CSafeDumper):
    pass


def _represent_text(dumper: yaml.CSafeDumper, text: str) -> yaml.ScalarNode:
    # To kubectl, though not to PyYAML, y is true and 1e3 is a number.
    ambiguous = re.fullmatch(r"[yYnN]|[-+.0-9][-+._0-9a-fA-FoOxX]*", text)
    style = "|" if "\n" in text else '"' if ambiguous else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def dump(value: object, output: str) -> None:
    """Print one JSON or YAML document. Several in a row make a valid stream."""
    data = json.loads(msgspec.json.encode(value))
    if output == "json":
        click.echo(json.dumps(data, indent=2))
    else:
        text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=1000)
        click.echo(text, nl=False)
