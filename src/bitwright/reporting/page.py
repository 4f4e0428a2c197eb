"""The report as one HTML page, with no script and nothing to fetch."""

import math
from importlib.resources import files

from .figures import BINS, OCTAVES_ABOVE, OCTAVES_BELOW, Figures, Histogram
from .terminal import by_reason, site_table, stage_table

_BIN_WIDTH, _BAR_HEIGHT = 6, 40
_CHART_WIDTH, _CHART_HEIGHT = 900, 220


def as_html(report: Figures) -> str:
    import jinja2

    # Autoescaping keeps a layer's name as text.
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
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
