"""Tables as plain text."""

import io
import shutil
from collections.abc import Iterable, Sequence


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> str:
    """Cells are plain text: a module named `[red]` stays as it is."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(name, justify="right" if name in numeric else "left", overflow="fold") for name in header]
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(Text, row))
    text = io.StringIO()
    Console(
        file=text, width=max(shutil.get_terminal_size((120, 0)).columns, 80), color_system=None, force_jupyter=False
    ).print(grid)
    return "\n".join([title, *(line.rstrip() for line in text.getvalue().splitlines())])
