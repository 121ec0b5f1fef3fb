"""Tables and blank figures, for the layers that print. A running model does not import this."""

from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text


def figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=110, layout="constrained")


def printable(value: object) -> str:
    """Text whose control characters are spelt out, so that a file's name cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def format_bytes(count: float) -> str:
    return filesize.decimal(int(count))


def format_table(headings: list[str], rows: list[Any]) -> str:
    table = Table(*headings, box=box.ASCII2, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=1000, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
