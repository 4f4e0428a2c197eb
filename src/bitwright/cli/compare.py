"""`bitwright compare`: checks a mapper's dumps against the simulation."""

from pathlib import Path
from typing import Annotated

import typer

from ..nnie.compare import compare_dumps
from ..tables import table

_HEADER = ["Layer", "Equal weight codes", "Bias error", "Input cosine", "Output cosine", "Largest error", "Verdict"]


def compare(
    cfg: Annotated[Path, typer.Argument(help="The configuration file that the mapper ran.")],
    dumps: Annotated[
        Path | None, typer.Argument(help="Where it ran at log_level 3.", show_default="the cfg's folder")
    ] = None,
) -> None:
    """Compare the mapper's dumps with the simulation, layer by layer. Exits with 1 if a layer differs."""
    comparison = compare_dumps(cfg, dumps or cfg.parent)
    rows = []
    for each in comparison.findings:
        figures = (each.equal_weight_codes, each.bias_error, each.input_cosine, each.cosine, each.largest_error)
        styles = (".2%", ".0f", ".6f", ".6f", ".3g")
        cells = ["" if figure is None else format(figure, style) for figure, style in zip(figures, styles, strict=True)]
        rows.append([each.layer, *cells, "DIFFERS" if each.faults else "agrees"])
    print(table(f"Float weights from {comparison.weights_from}", _HEADER, rows, numeric=_HEADER[1:-1]), end="\n\n")
    wrong = next((each for each in comparison.findings if each.faults), None)
    if wrong is not None:
        print(f"The first layer that goes wrong is {wrong.layer}: {', and '.join(wrong.faults)}.")
        raise typer.Exit(1)
    print(f"All {len(rows)} layers that the dumps cover agree.")
