"""The report's content."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.record import evaluating, tensors_in
from ..errors import ArgumentError
from ..kernels.backends import backend_name
from ..qat.calibration import model_inputs
from ..qat.plan import Site
from ..qat.simulation import Simulation, required_simulation, unwrapped
from .terminal import as_text


@dataclass(frozen=True)
class Row:
    """One quantized input of one op."""

    site: str
    format: str
    low: float | None  # None until there are ranges
    high: float | None
    z: int | None
    weights: str  # their format, and what is folded into them


@dataclass(frozen=True)
class Report:
    """`print` it for a table."""

    target: str
    backend: str
    device: str
    frozen: bool
    rows: list[Row]
    rewrites: list[tuple[str, str]]  # each op that the chip runs in another form, and how
    floats: list[tuple[str, str]]  # each op or module that stayed float, and why
    output_cosines: list[float]  # against the float model, if there were batches

    def __str__(self) -> str:
        return as_text(self)


def report(model: nn.Module, batches: Iterable[Any] | Tensor | None = None) -> Report:
    """Each site with its format and range, what is rewritten, and what stayed float. The model is not changed.

    With `batches`, as for `calibrate`, it also measures how close each output stays to the float model's.
    """
    simulation = required_simulation(model)
    plan, ranges = simulation.plan, simulation.ranges
    reach = ranges.reach().cpu() if ranges.known() else None
    rows = [row for site in plan.sites for row in _rows(site, reach)]
    cosines = [] if batches is None else _output_cosines(unwrapped(model), simulation, batches)
    device = ranges.bounds.device
    backend = backend_name(device.type)
    return Report(repr(plan.target), backend, str(device), ranges.frozen, rows, [*plan.notes], [*plan.floats], cosines)


def _rows(site: Site, reach: Tensor | None) -> Iterable[Row]:
    weights = ""
    if site.weights is not None:
        weights = str(site.weights.format) + (f" with {site.weights.norm_path}" if site.weights.norm_path else "")
    for position, quantizer in site.inputs:
        label = site.label + (f", input {position}" if len(site.inputs) > 1 else "")
        if reach is None:
            yield Row(label, str(quantizer.format), None, None, None, weights)
        else:
            below, above = reach[quantizer.row]
            z = int(quantizer.format.window(below, above))
            yield Row(label, str(quantizer.format), 0.0 - float(below), float(above), z, weights)


@torch.no_grad()
def _output_cosines(model: nn.Module, simulation: Simulation, batches: Iterable[Any] | Tensor) -> list[float]:
    sums: dict[int, Tensor] = {}
    with evaluating(model):
        for arguments in model_inputs(batches, simulation.plan.arity, simulation.ranges.bounds.device):
            with simulation.switched(False):
                exact = tensors_in(model(*arguments))
            with simulation.switched(True):
                rounded = tensors_in(model(*arguments))
            for index, (a, b) in enumerate(zip(exact, rounded, strict=False)):
                if a.is_floating_point() and a.shape == b.shape:  # a detector's boxes can differ in number
                    a, b = a.cpu().double().flatten(), b.cpu().double().flatten()
                    sums[index] = sums.get(index, 0) + torch.stack([a @ b, a @ a, b @ b])
    if not sums:
        raise ArgumentError("The batches gave no outputs to compare. Pass at least one batch, or None.")
    return [float(dot / (aa * bb).sqrt().clamp(min=1e-300)) for dot, aa, bb in sums.values()]
