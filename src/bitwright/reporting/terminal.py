"""The report as text."""

import io
import shutil
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .figures import Report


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


def grouped(title: str, entries: list[tuple[str, str]]) -> str:
    """One row for each reason."""
    places: dict[str, list[str]] = {}
    for place, reason in entries:
        places.setdefault(reason, []).append(place)
    return table(
        title, ["What", "Where"], [(reason, "; ".join(dict.fromkeys(where))) for reason, where in places.items()]
    )


def as_text(report: "Report") -> str:
    rows = [
        (
            row.site,
            row.format,
            "not calibrated" if row.z is None else f"{row.low:.4g} to {row.high:.4g}",
            "" if row.z is None else str(row.z),
            row.weights,
        )
        for row in report.rows
    ]
    title = f"{report.target} on {report.device}, {report.backend} kernels" + (", frozen" if report.frozen else "")
    parts = [table(title, ["Site", "Input", "Range", "z", "Weights"], rows, numeric=["Range", "z"])]
    if report.rewrites:
        parts.append(grouped("Rewritten for the chip", report.rewrites))
    parts.append(grouped("Stayed float", report.floats) if report.floats else "Nothing stayed float.")
    if report.output_cosines:
        parts.append("Cosine to the float outputs: " + ", ".join(f"{each:.5f}" for each in report.output_cosines))
    return "\n\n".join(parts)
