"""Tables as plain text."""

import io
from collections.abc import Container, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_WIDTH = 10_000  # so that no cell is wrapped or cut, whatever the terminal


def text_table(rows: Sequence[Sequence[str]], left: Container[int]) -> str:
    """Lay out a header and its rows, with the columns in ``left`` aligned left and the rest right.

    A header with no rows gives an empty string.
    """
    if len(rows) < 2:
        return ""
    columns = (Column(justify="left" if i in left else "right") for i in range(len(rows[0])))
    table = Table(*columns, box=None, show_header=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))  # Text, or rich would take brackets in a name for markup
    text = io.StringIO()
    Console(file=text, width=_WIDTH, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
