"""`report`: list a prepared model's quantizers, and measure their errors."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..errors import ArgumentError
from ..graph.trace import Inputs, evaluating
from ..kernels.backends import backend_name
from ..plan.plan import Site
from ..runtime.batches import (
    Batches,
    example_count,
    explaining_bad_batches,
    labelled_inputs,
    moved,
    owned,
    split_batch,
)
from ..runtime.prepared import require_plain, runtime_of, unwrapped
from ..tuning.sensitivity import sensitivities
from ..tuning.teacher import State, Teacher, kept_teacher, swapped_in, tuned_tensors
from .figures import Row, Sensitivity
from .outputs import OutputTally
from .report import Report
from .tensors import TensorTally

DETAILED_EXAMPLES = 32
_DETAILED_BATCH = 4  # every tensor of a forward is held at once


def report(model: nn.Module, batches: Batches | None = None) -> Report:
    """List each site with its format and range, what is rewritten, and what stayed float. The model is not changed.

    With `batches`, as for `calibrate`, it also measures the error: at the outputs, layer by layer, and by its cause.
    After `finetune` it does so for both the calibrated and the fine-tuned model. Class labels add accuracy.
    """
    return measured_report(model, batches, DETAILED_EXAMPLES)


def measured_report(model: nn.Module, batches: Batches | None, detailed: int) -> Report:
    runtime, model = runtime_of(model), unwrapped(model)
    plan, observers, device = runtime.plan, runtime.observers, runtime.device
    amax = observers.amax().cpu() if observers.has_ranges() else None
    rows = [row for site in plan.sites for row in _rows(site, amax)]
    target, backend = repr(runtime.settings.target), backend_name(device.type)
    plain = Report(target, backend, str(device), observers.frozen, rows, [*plan.notes], [*plan.floats])
    if batches is None:
        return plain
    require_plain(model, "A report on batches")
    if amax is None:
        raise ArgumentError("The model has no ranges to measure. Call bitwright.calibrate() first, or pass no batches.")
    with explaining_bad_batches(), evaluating(model), runtime.quantization(True):
        return _with_errors(plain, model, batches, detailed)


def _rows(site: Site, amax: Tensor | None) -> Iterable[Row]:
    weights = ""
    if site.weights is not None:
        weights = str(site.weights.format) + (f" with {site.weights.norm}" if site.weights.norm else "")
    places = [(site.input_label(position), quantizer, weights) for position, quantizer in site.inputs]
    for label, quantizer, own in places + ([(f"{site.label}, output", site.output, "")] if site.output else []):
        row = Row(label, str(quantizer.format), None, None, None, own)
        if amax is not None:
            fmt, (below, above) = quantizer.format, amax[quantizer.row].tolist()
            figures: dict[str, Any] = fmt.report_fields(fmt.qparams_from_amax(amax[quantizer.row]))
            row = replace(row, low=0.0 - below, high=above, **figures)
        yield row


def _versions(model: nn.Module) -> dict[str, State]:
    """Return the states to compare with float, by name. The first has the float weights."""
    original = kept_teacher(model)
    own = {name: x.detach() for name, x in tuned_tensors(model).items()}
    return {"Quantized": own} if original is None else {"Calibrated": original, "Fine-tuned": own}


def _with_errors(plain: Report, model: nn.Module, batches: Batches, detailed: int) -> Report:
    runtime, versions = runtime_of(model), _versions(model)
    teacher = Teacher(model, next(iter(versions.values())))
    outputs, few = OutputTally(teacher, versions), list[Inputs]()
    for inputs, labels in labelled_inputs(batches, runtime.arity):
        if example_count(inputs):
            outputs.add(moved(inputs, runtime.device), labels)
            few += _first(inputs, detailed - sum(map(example_count, few)))
    if not few:
        raise ArgumentError("The batches are empty. Pass at least one, or None.")
    tensors = TensorTally(teacher, versions)
    for inputs in few:
        tensors.add(inputs)
    with swapped_in(model, teacher.state):
        by_site = [Sensitivity(site.label, *parts) for site, parts in sensitivities(model, few).items()]
    return replace(
        plain,
        examples=outputs.count,
        output_cosines=outputs.cosines(),
        stages=outputs.stages(),
        detailed_examples=sum(map(example_count, few)),
        layers=tensors.similarities(),
        histograms=tensors.histograms(),
        sensitivity=sorted(by_site, key=lambda each: -each.activations - each.weights),
    )


def _first(inputs: Inputs, count: int) -> Iterator[Inputs]:
    if count > 0:
        yield from map(owned, split_batch(split_batch(inputs, count)[0], _DETAILED_BATCH))
