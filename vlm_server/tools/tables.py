"""Formats the tables that commands print."""

import io
import re
import sys
from collections.abc import Iterable, Sequence

# Control characters, line separators and bidirectional overrides, which a terminal would obey.
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1, indent: int = 0
) -> str:
    """Returns the table as plain text, with one line for each row however wide that is.

    The first `left` columns are left-aligned, and the others right-aligned. Cells can hold text
    from users and checkpoints, so markup is not interpreted and control characters are escaped.
    """
    # Imported here, because every command's --help imports this module.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(_escaped(title)), justify="left" if index < left else "right")
    for row in rows:
        table.add_row(*(Text(_escaped(str(cell))) for cell in row))
    text = io.StringIO()
    # With both a width and a height, rich ignores the terminal and variables such as COLUMNS.
    Console(file=text, width=sys.maxsize, height=1, color_system=None, force_jupyter=False).print(
        table
    )
    return "\n".join((" " * indent + line).rstrip() for line in text.getvalue().splitlines())


def _escaped(text: str) -> str:
    return CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)
