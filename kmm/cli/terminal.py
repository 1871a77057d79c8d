"""What the commands print. Text from a cluster or a file never steers the terminal."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

import click
import msgspec
import yaml
from rich.console import Console, ConsoleOptions, RenderableType
from rich.measure import Measurement
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from kmm.rules.text import printable

# As with kubectl, a long line is the terminal's to wrap: nothing is cut, and grep finds it whole.
_UNLIMITED = 100_000


def plain(text: object) -> str:
    """Return one line in which each control character is spelled out."""
    return printable(str(text)).replace("\n", r"\n")


def styled(text: object, style: str = "") -> Text:
    return Text(plain(text), style)


class _Cells(list[Text]):
    """A whole column as one cell: rich takes far longer to lay out each by itself."""

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        width = max((cell.cell_len for cell in self), default=0)
        return Measurement(width, width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for cell in self:
            yield Segment(cell.plain, console.get_style(cell.style) if cell.style else None)
            yield Segment.line()


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A cell is the result of styled(), or is shown as plain text, and as a dash if empty."""
    grid = Table(*headers, box=None, padding=(0, 3, 0, 0), header_style="")
    cells = ([c if isinstance(c, Text) else Text(plain(c) or "-") for c in row] for row in rows)
    grid.add_row(*map(_Cells, zip(*cells, strict=True)))
    return grid


def show(*items: RenderableType) -> None:
    console = Console(width=_UNLIMITED, height=1, markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        for item in items:
            console.print(styled(item) if isinstance(item, str) else item)
    lines = (f"{line.rstrip()}\n" for line in captured.get().splitlines())
    click.echo("".join(lines), nl=False, color=console.is_terminal)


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
