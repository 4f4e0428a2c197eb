"""What a network costs on the chip, by layer and in all."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..console import for_stdout, table
from .hardware import Buffer, Hardware, Unit
from .layers import WEIGHTED, Shape

COLUMNS = ["Layer", "Type", "Hardware layers", "MACs", "Values moved", "Weight bytes", "Rough ms"]
_COUNTS = ("hardware_layers", "macs", "values_moved", "weight_bytes")
# Fitted to published latencies by `benchmarks/latency.py`.
MS_TO_START, MS_A_MAC, MS_A_VALUE, MS_A_LAYER = 1.06, 1e-9, 0.239e-6, 0.00343


@dataclass(frozen=True)
class LayerCost:
    """One Caffe layer with those that merge into it, or the mapper's own layer for an input or an output."""

    name: str
    op: str  # of the model; empty for the mapper's own
    type: str
    hardware_layers: int
    macs: int  # with output channels rounded up to 4 and the width to 16, as the chip works
    values_moved: int  # read and written
    weight_bytes: int  # with biases, and before the mapper compresses them
    latency_ms: float  # a rough share


@dataclass(frozen=True)
class Cost:
    """What one image costs. The counts follow from the network. The latency is a rough estimate, from a fit.

    `print` it for a table.
    """

    layers: list[LayerCost]
    hardware_layers: int
    macs: int
    values_moved: int
    weight_bytes: int
    latency_ms: float

    def __str__(self) -> str:
        return for_stdout(self.as_text())

    def summary(self) -> str:
        return (
            f"{self.hardware_layers:,} hardware layers, {_short(self.macs)} MACs, {_short(self.values_moved)} values "
            f"moved and {_short(self.weight_bytes)} bytes of weights. A rough estimate of the latency on a Hi3559A, "
            f"from a fit to published figures: {self.latency_ms:.1f} ms."
        )

    def rows(self, most: int | None = None) -> list[list[str]]:
        """Return a row under `COLUMNS` for each layer, or for the `most` costly ones."""
        layers = self.layers if most is None else sorted(self.layers, key=lambda each: -each.latency_ms)[:most]
        return [
            [each.name, each.type, *(f"{getattr(each, name):,}" for name in _COUNTS), f"{each.latency_ms:.3f}"]
            for each in layers
        ]

    def as_text(self, most: int | None = None) -> str:
        title = "Cost on the chip" if most is None else "The layers that cost most on the chip"
        return f"{table(title, COLUMNS, self.rows(most), COLUMNS[2:])}\nIn all: {self.summary()}"


def _short(count: int) -> str:
    return f"{count / 1e6:,.1f} million" if count >= 1e6 else f"{count:,}"


def cost_of(hardware: Hardware) -> Cost:
    shapes = hardware.shapes()
    layers = [_layer_cost(name, "", "Preprocess", 1, 8) for name in hardware.inputs]
    for unit in hardware.units:
        kinds = " + ".join(each.type for each in (unit.layer, *unit.merged))
        count, *work = _work(unit, shapes)
        layers.append(_layer_cost(unit.layer.name, unit.layer.lowered_from, kinds, count, unit.bits, *work))
    layers += [_layer_cost(name, "", "Report", 1, 8) for name in hardware.outputs]
    totals = {name: sum(getattr(each, name) for each in layers) for name in _COUNTS}
    return Cost(layers, **totals, latency_ms=MS_TO_START + sum(each.latency_ms for each in layers))


def _layer_cost(
    name: str, op: str, kind: str, count: int, bits: int, macs: int = 0, values: int = 0, weight_bytes: int = 0
) -> LayerCost:
    latency = (MS_A_MAC * macs + MS_A_VALUE * values + MS_A_LAYER * count) * bits / 8
    return LayerCost(name, op, kind, count, macs, values, weight_bytes, latency)


def _work(unit: Unit, shapes: Mapping[Buffer, Shape]) -> tuple[int, int, int, int]:
    """Return a unit's hardware layers, MACs, values moved and weight bytes."""
    layer, sizes = unit.layer, [math.prod(shapes[each]) for each in (*unit.inputs, *unit.outputs)]
    if layer.type in ("Concat", "Slice"):
        copies = [math.prod(shapes[each]) for each in _copied(unit)]
        return len(copies), 0, 2 * sum(copies), 0
    if layer.type not in WEIGHTED:
        count = 2 if layer.type == "Normalize" else 1  # the mapper adds a Permute
        return count, 0, count * sum(sizes), 4 * sum(blob.numel() for blob in layer.blobs[:2])
    given, made = shapes[unit.inputs[0]], shapes[unit.outputs[0]]
    if layer.type == "InnerProduct":
        return (
            1,
            math.prod(given) * _padded(made[-1], 4),
            sum(sizes),
            math.prod(given) * made[-1] * unit.bits // 8 + 4 * made[-1],
        )
    each_output = given[1] // layer.params["group"] * math.prod(layer.params["kernel"])
    height, width = (given if layer.type == "Deconvolution" else made)[2:]
    macs = each_output * layer.groups * _padded(made[1] // layer.groups, 4) * height * _padded(width, 16)
    return layer.groups, macs, sum(sizes), made[1] * (each_output * unit.bits // 8 + 4)


def _copied(unit: Unit) -> Iterator[Buffer]:
    """Yield the inputs that a Concat has to copy. A Slice, and channels that are written in place, cost nothing."""
    for index, buffer in enumerate(unit.inputs if unit.layer.type == "Concat" else ()):
        is_piece = buffer.writer is not None and buffer.writer.layer.type == "Slice"
        if is_piece or unit.is_copied(index) or unit.layer.params["axis"] != 1:
            yield buffer


def _padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
