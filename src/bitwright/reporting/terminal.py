"""The report as text."""

from collections.abc import Sequence
from typing import NamedTuple

from ..console import table
from .figures import Figures

_MAX_SENSITIVE = 5


class Content(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    numeric: Sequence[str] = ()


def by_reason(entries: list[tuple[str, str]]) -> Content:
    places: dict[str, list[str]] = {}
    for place, reason in entries:
        places.setdefault(reason, []).append(place)
    return Content(["What", "Where"], [[reason, "; ".join(dict.fromkeys(where))] for reason, where in places.items()])


def site_table(report: Figures) -> Content:
    columns = {
        "z": [_figure(row.z, "d") for row in report.rows],
        "Scale": [_figure(row.scale, ".4g") for row in report.rows],
        "Zero point": [_figure(row.zero_point, "d") for row in report.rows],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    rows = [
        [
            row.site,
            row.format,
            "not calibrated" if row.low is None else f"{row.low:.4g} to {row.high:.4g}",
            *cells,
            row.weights,
        ]
        for row, *cells in zip(report.rows, *shown.values(), strict=True)
    ]
    return Content(["Site", "Input", "Range", *shown, "Weights"], rows, ["Range", *shown])


def _figure(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def stage_table(report: Figures) -> Content:
    """Return a row for each version of the model. A figure that none has gets no column."""
    columns = {
        "SQNR, dB": [(stage.sqnr, ".1f") for stage in report.stages],
        "KL from float": [(stage.divergence, ".4f") for stage in report.stages],
        "Same top class": [(stage.agreement, ".1%") for stage in report.stages],
        "Accuracy": [(stage.accuracy, ".1%") for stage in report.stages],
    }
    shown = {name: cells for name, cells in columns.items() if any(value is not None for value, _ in cells)}
    rows = [
        [stage.name, *(_figure(value, style) for value, style in cells)]
        for stage, *cells in zip(report.stages, *shown.values(), strict=True)
    ]
    return Content(["Model", *shown], rows, list(shown))


def _layer_table(report: Figures) -> Content:
    header = [f"{stage.name}: {figure}" for stage in report.stages[1:] for figure in ("cosine", "dB")]
    inputs = {each.site: each for each in report.histograms if each.kind == "activation"}
    rows = []
    for layer in report.layers:
        figures = [
            text for pair in zip(layer.cosine, layer.sqnr, strict=True) for text in (f"{pair[0]:.5f}", f"{pair[1]:.1f}")
        ]
        filled = inputs.get(layer.site)
        rows.append(
            [layer.site, *figures, *([f"{filled.flushed:.2%}", f"{filled.clipped:.2%}"] if filled else ["", ""])]
        )
    return Content(["Tensor", *header, "Flushed", "Clipped"], rows, [*header, "Flushed", "Clipped"])


def _sensitivity_table(report: Figures) -> Content:
    total = sum(each.activations + each.weights for each in report.sensitivity) or 1.0
    rows = [
        [each.site, f"{each.activations / total:.1%}", f"{each.weights / total:.1%}"]
        for each in report.sensitivity[:_MAX_SENSITIVE]
    ]
    return Content(["Op", "Activations", "Weights"], rows, ["Activations", "Weights"])


def as_text(report: Figures, by_layer: bool = True) -> str:
    title = f"{report.target} on {report.device}, {report.backend} kernels" + (", frozen" if report.frozen else "")
    parts = [table(title, *site_table(report)) if by_layer else title]
    if report.rewrites:
        parts.append(table("Rewritten for the chip", *by_reason(report.rewrites)))
    parts.append(table("Stayed float", *by_reason(report.floats)) if report.floats else "Nothing stayed float.")
    if report.stages:
        if by_layer:
            parts.append(
                table(f"Against the float model, on {report.detailed_examples} examples", *_layer_table(report))
            )
        when = ", before fine-tuning" if len(report.stages) > 2 else ""
        parts.append(table(f"The largest shares of the error{when}", *_sensitivity_table(report)))
        parts.append(table(f"The outputs, on {report.examples} examples", *stage_table(report)))
    if report.output_cosines and by_layer:
        parts.append("Cosine to the float outputs: " + ", ".join(f"{each:.5f}" for each in report.output_cosines))
    return "\n\n".join(parts)
