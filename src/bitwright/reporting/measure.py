"""Makes a report."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..capture.record import evaluating
from ..errors import ArgumentError
from ..formats.base import reach_window
from ..kernels.backends import backend_name
from ..qat.batches import Batches, Inputs, cut, example_count, labelled_inputs, moved, owned
from ..qat.calibration import explaining_bad_batches
from ..qat.origin import State, original_state, restored, tensors_of
from ..qat.plan import Site
from ..qat.refusals import require_plain
from ..qat.simulation import required_simulation, unwrapped
from ..tuning.sensitivity import blame
from ..tuning.teacher import Teacher
from .figures import Blame, Report, Row
from .outputs import OutputTally
from .tensors import TensorTally

DETAILED_EXAMPLES = 32
_DETAILED_BATCH = 4  # every tensor of a forward is held at once


def report(model: nn.Module, batches: Batches | None = None) -> Report:
    """Each site with its format and range, what is rewritten, and what stayed float. The model is not changed.

    With `batches`, as for `calibrate`, it also measures the error: at the outputs, layer by layer, and by its cause.
    After `finetune` it does so for both the calibrated and the fine-tuned model. Class labels add accuracy.
    """
    return measured_report(model, batches, DETAILED_EXAMPLES)


def measured_report(model: nn.Module, batches: Batches | None, detailed: int) -> Report:
    simulation, model = required_simulation(model), unwrapped(model)
    plan, ranges, device = simulation.plan, simulation.ranges, simulation.ranges.bounds.device
    reach = ranges.reach().cpu() if ranges.known() else None
    rows = [row for site in plan.sites for row in _rows(site, reach)]
    backend = backend_name(device.type)
    plain = Report(repr(plan.target), backend, str(device), ranges.frozen, rows, [*plan.notes], [*plan.floats])
    if batches is None:
        return plain
    require_plain(model, "A report on batches")
    if reach is None:
        raise ArgumentError("The model has no ranges to measure. Call bitwright.calibrate() first, or pass no batches.")
    with explaining_bad_batches(), evaluating(model), simulation.switched(True):
        return _with_errors(plain, model, batches, detailed)


def _rows(site: Site, reach: Tensor | None) -> Iterable[Row]:
    weights = ""
    if site.weights is not None:
        weights = str(site.weights.format) + (f" with {site.weights.norm_path}" if site.weights.norm_path else "")
    places = [(site.input_label(position), quantizer, weights) for position, quantizer in site.inputs]
    for label, quantizer, own in places + ([(site.result_label, site.result, "")] if site.result else []):
        row = Row(label, str(quantizer.format), None, None, None, own)
        if reach is not None:
            below, above = reach[quantizer.row].tolist()
            figures: dict[str, Any] = quantizer.format.figures(reach_window(quantizer.format, reach[quantizer.row]))
            row = replace(row, low=0.0 - below, high=above, **figures)
        yield row


def _versions(model: nn.Module) -> dict[str, State]:
    """The first has the float weights."""
    original = original_state(model, required_simulation(model).origin)
    own = {name: x.detach() for name, x in tensors_of(model).items()}
    return {"Quantized": own} if original is None else {"Calibrated": original, "Fine-tuned": own}


def _with_errors(plain: Report, model: nn.Module, batches: Batches, detailed: int) -> Report:
    simulation, versions = required_simulation(model), _versions(model)
    teacher = Teacher(model, next(iter(versions.values())))
    outputs, few = OutputTally(teacher, versions), list[Inputs]()
    for inputs, labels in labelled_inputs(batches, simulation.plan.arity):
        if example_count(inputs):
            outputs.add(moved(inputs, simulation.ranges.bounds.device), labels)
            few += _first(inputs, detailed - sum(map(example_count, few)))
    if not few:
        raise ArgumentError("The batches are empty. Pass at least one, or None.")
    tensors = TensorTally(teacher, versions)
    for inputs in few:
        tensors.add(inputs)
    with restored(model, teacher.state):
        blames = [Blame(site.label, *parts) for site, parts in blame(model, few).items()]
    return replace(
        plain,
        examples=outputs.count,
        output_cosines=outputs.cosines(),
        stages=outputs.stages(),
        detailed_examples=sum(map(example_count, few)),
        layers=tensors.similarities(),
        histograms=tensors.histograms(),
        sensitivity=sorted(blames, key=lambda each: -each.activations - each.weights),
    )


def _first(inputs: Inputs, count: int) -> Iterator[Inputs]:
    if count > 0:
        yield from map(owned, cut(cut(inputs, count)[0], _DETAILED_BATCH))
