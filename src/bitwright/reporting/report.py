"""`Report`: the figures as text, as JSON, and as one HTML page with no script and nothing to fetch."""

import json
import math
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

from ..console import for_stdout, printable, table
from ..errors import ArgumentError
from ..io.files import MIB, PathLike, read_text
from ..io.ownership import file_claim, typed_path
from ..io.staging import claimed, staged
from ..nnie.cost import COLUMNS
from ..tasks.figures import Evaluation
from ..tasks.views import hue_of
from .figures import BINS, OCTAVES_ABOVE, OCTAVES_BELOW, Figures, Histogram

FORMAT, VERSION = "bitwright report", 2
MAX_BYTES = 256 * MIB

_MAX_SENSITIVE = _MAX_COSTLY = 5
_PAGE_MARK, _JSON_MARK = b"\n<title>bitwright report</title>", f'{{"format": "{FORMAT}", "version": '.encode()

_BIN_WIDTH, _BAR_HEIGHT = 6, 40
_CHART_WIDTH, _CHART_HEIGHT = 900, 220


@dataclass(frozen=True)
class Report(Figures):
    """`print` it for tables. The fields from `examples` on are empty unless it was made with batches."""

    def __str__(self) -> str:
        return for_stdout(as_text(self))

    def save(self, path: PathLike) -> None:
        """Write one self-contained page if the name ends in .html, or the data if it ends in .json.

        It replaces an earlier report or an empty file. Any other file there is an error.
        """
        path = typed_path(path)
        write = {".html": as_html, ".htm": as_html, ".json": _as_json}.get(path.suffix.lower())
        if write is None or path.is_dir():
            raise ArgumentError(f"A report cannot be saved as {path}. Give a file name that ends in .html or .json.")
        with claimed(file_claim(path, is_report, "a report", "another file name")), staged(path.parent) as folder:
            (folder / path.name).write_text(write(self), "utf-8", "replace")

    @staticmethod
    def load(path: PathLike) -> "Report":
        """Read a report that this or an earlier release saved as JSON."""
        text = read_text(typed_path(path), MAX_BYTES)
        try:
            data = json.loads(text)
            if not isinstance(data, dict) or data.get("format") != FORMAT:
                raise ValueError("it has no format mark")
            if data["version"] <= VERSION:
                return _built(Report, data)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ArgumentError(f"{path} is not a report: {cause}. Give a .json file from Report.save().") from error
        raise ArgumentError(f"{path} is a report of version {data['version']}. Upgrade bitwright to open it.")


def is_report(path: Path) -> bool:
    """Return whether a file begins as those of `Report.save` do."""
    with path.open("rb") as file:
        start = file.read(512)
    return start.startswith(_JSON_MARK) or (start.startswith(b"<!doctype html>") and _PAGE_MARK in start)


def _as_json(report: Figures) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, **asdict(report)}, ensure_ascii=False, allow_nan=False)


def _built(kind: Any, data: Any) -> Any:
    if is_dataclass(kind) and isinstance(kind, type):
        # A field that is added later has a default, for the files from before it.
        needed = [each for each in fields(kind) if each.name in data or each.default is each.default_factory is MISSING]
        return kind(**{each.name: _built(each.type, data[each.name]) for each in needed})
    parts = get_args(kind)
    if isinstance(kind, UnionType):
        return None if data is None else _built(parts[0], data)
    if get_origin(kind) is list and isinstance(data, list):
        return [_built(parts[0], each) for each in data]
    if get_origin(kind) is tuple and isinstance(data, list):
        return tuple(_built(part, each) for part, each in zip(parts, data, strict=True))
    if type(data) is kind or (kind is float and type(data) is int):
        return kind(data)
    raise ValueError(f"{str(data)[:40]!r} stands where a {kind.__name__} belongs")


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


def evaluation_title(found: Evaluation) -> str:
    if found.truth == "function":
        return f"By your function {found.description}"
    truth = "labels" if found.truth == "labels" else "the float model"
    images = "1 image" if found.images == 1 else f"{found.images} images"
    return f"Task: {found.task}, read as {found.description}. Against {truth}, on {images}"


def evaluation_table(found: Evaluation) -> Content:
    style, header = ".4g" if found.truth == "function" else ".4f", [each.name for each in found.metrics]
    header = [name.capitalize() if name.islower() else name for name in header]
    rows = [
        ["Float", *(_figure(each.original, style) for each in found.metrics)],
        [found.source or "Quantized", *(_figure(each.quantized, style) for each in found.metrics)],
    ]
    return Content(["Model", *header], rows[found.truth == "float" :], header)


def evaluation_text(found: Evaluation) -> str:
    return "\n".join([table(evaluation_title(found), *evaluation_table(found)), *found.notes])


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


def _form_table(report: Figures, names: int | None = None) -> Content:
    """Return the forms that have little evidence, each with up to that many of its layers."""
    rows = [
        [
            form.name,
            form.grade,
            str(len(form.layers)),
            ", ".join(form.layers[:names]) + ", ..." * bool(names and form.layers[names:]),
        ]
        for form in report.forms
        if form.has_little_evidence
    ]
    return Content(["Form", "Evidence", "Count", "Layers"], rows, ["Count"])


def as_text(report: Figures, by_layer: bool = True) -> str:
    title = f"{report.target} on {report.device}, {report.backend} kernels" + (", frozen" if report.frozen else "")
    parts = [table(title, *site_table(report)) if by_layer else title]
    if report.rewrites:
        parts.append(table("Rewritten for the chip", *by_reason(report.rewrites)))
    parts.append(table("Stayed float", *by_reason(report.floats)) if report.floats else "Nothing stayed float.")
    if (doubtful := _form_table(report, 3)).rows:
        parts.append(table("Forms that the mapper is not known to accept; `bitwright selftest` tries them", *doubtful))
    if report.cost is not None:
        parts.append(report.cost.as_text(None if by_layer else _MAX_COSTLY))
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
    if report.evaluation is not None and by_layer:
        parts.append(evaluation_text(report.evaluation))
    if report.verdict is not None and by_layer:
        parts.append(str(report.verdict))
    return "\n\n".join(parts)


def as_html(report: Figures) -> str:
    import jinja2

    # Autoescaping keeps a layer's name as text.
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # a macro's result is a subclass
    )
    environment.filters["percent"] = _percent
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    errors = [each.activations + each.weights for each in report.sensitivity]
    return template.render(
        report=report,
        stages=stage_table(report),
        sites=site_table(report),
        versions=[stage.name for stage in report.stages[1:]],
        chart=_chart(report),
        total_error=sum(errors) or 1.0,
        max_error=max(errors, default=0.0) or 1.0,
        outline=_outline,
        levels=_levels,
        by_reason=by_reason,
        evaluation_title=evaluation_title,
        evaluation_table=evaluation_table,
        hue=hue_of,
        doubtful=_form_table(report),
        costs=lambda most: Content(COLUMNS, report.cost.rows(most) if report.cost else [], COLUMNS[2:]),
    )


def _percent(share: float) -> str:
    return "0%" if not share else "<0.01%" if share < 1e-4 else f"{share:.2%}"


def _chart(report: Figures) -> dict[str, object] | None:
    """Return a chart of the SQNR along the network. An exact tensor is drawn at the top of the others' scale."""
    if len(report.layers) < 2:
        return None
    values = [each for layer in report.layers for each in layer.sqnr]
    low = 5 * math.floor(max(min(values), -20) / 5)
    high = max(5 * math.ceil(min(max(values), 70) / 5), low + 5)

    def height(decibels: float) -> float:
        return round(_CHART_HEIGHT * (1 - (min(max(decibels, low), high) - low) / (high - low)), 1)

    step = _CHART_WIDTH / (len(report.layers) - 1)
    lines = [
        [(round(at * step, 1), height(layer.sqnr[index]), layer) for at, layer in enumerate(report.layers)]
        for index in range(len(report.layers[0].sqnr))
    ]
    ticks = [(each, height(each)) for each in range(low, high + 1, 5 if high - low <= 40 else 10)]
    return {"width": _CHART_WIDTH, "height": _CHART_HEIGHT, "lines": lines, "ticks": ticks}


def _outline(histogram: Histogram) -> str:
    """Return an SVG path. Heights are square roots, so that the tails show."""
    most = max(histogram.shares) or 1.0
    heights = (_BAR_HEIGHT * (1 - math.sqrt(share / most)) for share in histogram.shares)
    return f"M0 {_BAR_HEIGHT}" + "".join(f"V{height:.1f}h{_BIN_WIDTH}" for height in heights) + f"V{_BAR_HEIGHT}Z"


def _levels(histogram: Histogram) -> tuple[float, float]:
    """Return the left edge and the width of the band that the levels cover."""
    octave = _BIN_WIDTH * BINS / (OCTAVES_BELOW + OCTAVES_ABOVE)
    return round((OCTAVES_BELOW - histogram.octaves) * octave, 1), round(histogram.octaves * octave, 1)
