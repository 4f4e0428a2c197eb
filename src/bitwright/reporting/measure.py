"""`report`: list a prepared model's quantizers, and measure the errors of its outputs and of each rounded tensor."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError, BitwrightWarning
from ..formats import Format
from ..formats.base import max_level, qparams_from_amax
from ..graph.inputs import Inputs, call_on_copy, tensors_in
from ..graph.ops import Call
from ..graph.trace import evaluating
from ..io.memory import memory_of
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
from ..runtime.executors import Callbacks, LayerWeights
from ..runtime.observers import StepQParams
from ..runtime.prepared import Runtime, require_plain, runtime_of, unwrapped
from ..tasks.classification import are_probabilities, gives_classes
from ..tuning.cudnn import without_cudnn
from ..tuning.loss import squared_errors
from ..tuning.sensitivity import sensitivities
from ..tuning.teacher import State, Teacher, ends_of, kept_teacher, swapped_in, tuned_tensors
from .figures import BINS, OCTAVES_ABOVE, OCTAVES_BELOW, Histogram, Row, Sensitivity, Similarity, Version
from .report import Report

MAX_DECIBELS = 120.0  # float32 holds little more

DETAILED_EXAMPLES = 32
_DETAILED_BATCH = 4  # every tensor of a forward is held at once


def decibels(relative_error: float) -> float:
    if not math.isfinite(relative_error):
        return -MAX_DECIBELS
    return min(-10 * math.log10(max(relative_error, 1e-30)), MAX_DECIBELS)


def products(a: Tensor, b: Tensor) -> Tensor:
    """Return the sums behind a cosine and an SQNR: a·a, b·b and (a - b)·(a - b)."""
    a, b = (x.float().nan_to_num(0.0, 0.0, 0.0) for x in (a, b))
    return torch.stack([x.square().sum() for x in (a, b, a - b)]).cpu().double().nan_to_num(0.0, 1e300)


def cosine(sums: Tensor) -> float:
    aa, bb, apart = sums.tolist()
    return (aa + bb - apart) / (2 * math.sqrt(aa) * math.sqrt(bb)) if aa and bb else float(not apart)


class OutputTally:
    """Sums how far each version's outputs are from the float ones."""

    def __init__(self, teacher: Teacher, versions: dict[str, State]) -> None:
        self.teacher, self.versions = teacher, versions
        self.count, self.labels_fit = 0, True
        self.sums: dict[tuple[str, str | int], Any] = defaultdict(int)  # by version and figure

    @torch.no_grad()
    def add(self, inputs: Inputs, labels: Any) -> None:
        model, runtime, count = self.teacher.model, self.teacher.runtime, example_count(inputs)
        self.count += count
        with self.teacher.active(), runtime.collecting_ends() as wanted:
            exact = tensors_in(call_on_copy(model, inputs))
        self.sums["Float", "energy"] += torch.stack([y.float().square().sum() for y in wanted]).cpu().double()
        self._add_classes("Float", exact, exact, labels, count)
        for name, state in self.versions.items():
            with swapped_in(model, state), runtime.collecting_ends() as ends:
                outputs = tensors_in(call_on_copy(model, inputs))
            self.sums[name, "error"] += squared_errors(ends, wanted).cpu().double()
            self._add_classes(name, outputs, exact, labels, count)
            for index, (a, b) in enumerate(zip(exact, outputs, strict=False)):
                if a.is_floating_point() and a.shape == b.shape:  # a detector's boxes can differ in number
                    self.sums[name, index] += products(a, b)

    def _add_classes(self, name: str, outputs: list[Tensor], exact: list[Tensor], labels: Any, count: int) -> None:
        if not gives_classes(exact, count):
            return
        got, wanted = (_log_probabilities(each[0]) for each in (outputs, exact))
        self.sums[name, "divergence"] += max(float((wanted.exp() * (wanted - got)).nan_to_num(0.0).sum()), 0.0)
        self.sums[name, "agreement"] += int((got.argmax(1) == wanted.argmax(1)).sum())
        if isinstance(labels, Tensor) and labels.numel() == count and not labels.is_floating_point():
            self.labels_fit &= 0 <= int(labels.min()) <= int(labels.max()) < got.shape[1]
            self.sums[name, "labelled"] += count
            self.sums[name, "accuracy"] += int((got.argmax(1) == labels.flatten().to(got.device)).sum())

    def figures(self) -> list[Version]:
        if not self.labels_fit:
            message = "Some labels are no index into the model's outputs, so there is no accuracy. Number them from 0."
            warnings.warn(message, BitwrightWarning, stacklevel=5)
        if not self.sums["Float", "energy"].isfinite().all():
            message = (
                "The float model gives NaN or infinity on some batches, so the figures mean little. Check the data."
            )
            warnings.warn(message, BitwrightWarning, stacklevel=5)
        energy = self.sums["Float", "energy"].clamp(min=1e-300)

        def mean(name: str, figure: str, count: int) -> float | None:
            return self.sums[name, figure] / count if (name, figure) in self.sums else None

        return [
            Version(
                name,
                decibels(float((self.sums[name, "error"] / energy).mean())) if name in self.versions else None,
                mean(name, "divergence", self.count),
                mean(name, "agreement", self.count),
                mean(name, "accuracy", self.sums[name, "labelled"]) if self.labels_fit else None,
            )
            for name in ("Float", *self.versions)
        ]

    def cosines(self) -> list[float]:
        last = list(self.versions)[-1]
        return [cosine(sums) for (name, figure), sums in self.sums.items() if name == last and isinstance(figure, int)]


def _log_probabilities(scores: Tensor) -> Tensor:
    scores = scores.flatten(1).float()
    return (scores.clamp(min=1e-30).log() if are_probabilities(scores) else scores).log_softmax(1)


class TensorTally:
    """Sums how far each rounded tensor is from the float model's, and how it fills its range."""

    def __init__(self, teacher: Teacher, versions: dict[str, State]) -> None:
        self.teacher, self.versions, self.last = teacher, versions, list(versions)[-1]
        self.sums: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(int))  # by site and version
        self.counts: dict[tuple[str, str, Format], Any] = defaultdict(int)  # by site and kind, of the last version
        self.exact: dict[str, Tensor] = {}  # the float tensors of the batch that is being added

    @torch.no_grad()
    def add(self, inputs: Inputs) -> None:
        model, runtime = self.teacher.model, self.teacher.runtime
        wanted = self.teacher(inputs, Callbacks(before=self._keep))
        for name, state in self.versions.items():
            with swapped_in(model, state):
                qparams = runtime.eval_qparams()
                after = self._count_weights if name == self.last else None
                with runtime.measuring(Callbacks(partial(self._compare, name, qparams), after=after), qparams):
                    ends = ends_of(model, inputs)
            for index, (a, b) in enumerate(zip(wanted, ends, strict=True)):
                self.sums["Output" + (f" {index}" if len(ends) > 1 else "")][name] += products(a, b)
        self.exact.clear()

    def similarities(self) -> list[Similarity]:
        return [
            Similarity(
                label,
                [cosine(sums) for sums in by_version.values()],
                [decibels(float(sums[2] / sums[0].clamp(min=1e-300))) for sums in by_version.values()],
            )
            for label, by_version in self.sums.items()
        ]

    def histograms(self) -> list[Histogram]:
        found = []
        for (label, kind, fmt), counts in self.counts.items():
            *shares, zero, flushed, clipped = (counts / counts[: BINS + 1].sum().clamp(min=1)).tolist()
            found.append(
                Histogram(label, kind, fmt.octaves, [round(each, 6) for each in shares], zero, flushed, clipped)
            )
        return found

    def _keep(self, site: Site, call: Call, operands: list[Any]) -> None:
        self.exact.update({site.input_label(position): operands[position].clone() for position, _ in site.inputs})

    def _compare(self, version: str, qparams: StepQParams, site: Site, call: Call, operands: list[Any]) -> None:
        for position, quantizer in site.inputs:
            label, x, fmt = site.input_label(position), operands[position], quantizer.format
            rounded = qparams.round(x, quantizer)
            if label in self.exact and self.exact[label].shape == x.shape:
                self.sums[label][version] += products(self.exact[label], rounded)
            if version == self.last:
                self.counts[label, "activation", fmt] += _counts(x, rounded, fmt, qparams.of(quantizer))

    def _count_weights(self, site: Site, call: Call, operands: list[Any], weights: LayerWeights | None, y: Any) -> None:
        spec = site.weights
        if spec is not None and weights is not None and (key := (site.label, "weight", spec.format)) not in self.counts:
            folded, rounded = map(spec.channels.outputs_first, (weights.folded, weights.rounded))
            self.counts[key] = _counts(folded, rounded, spec.format, weights.qparams)


def _counts(x: Tensor, rounded: Tensor, fmt: Format, qparams: Tensor) -> Tensor:
    """Return the bins, and then how many values are zero, flushed and clipped."""
    sizes, tops = x.float().abs().nan_to_num_(0.0, 0.0, 0.0), max_level(fmt, qparams).reshape(-1, 1)
    shares = sizes.reshape(len(tops), -1) / tops
    below_top = shares[shares > 0].log2_()
    places = (below_top + OCTAVES_BELOW).mul_(BINS / (OCTAVES_BELOW + OCTAVES_ABOVE)).clamp_(0, BINS - 1)
    bins = places.int().bincount(minlength=BINS).cpu()  # histc is refused in deterministic mode
    flushed, clipped = int(((rounded == 0) & (sizes > 0)).sum()), int(fmt.clipped(x, qparams).sum())
    return torch.cat([bins.double(), torch.tensor([x.numel() - len(below_top), flushed, clipped]).double()])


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
        folded = site.weights.fold.modules()
        weights = str(site.weights.format) + (f" with {', '.join(folded)}" if folded else "")
    places = [(site.input_label(position), quantizer, weights) for position, quantizer in site.inputs]
    for label, quantizer, own in places + ([(f"{site.label}, output", site.output, "")] if site.output else []):
        row = Row(label, str(quantizer.format), None, None, None, own)
        if amax is not None:
            fmt, (below, above) = quantizer.format, amax[quantizer.row].tolist()
            figures: dict[str, Any] = fmt.report_fields(qparams_from_amax(fmt, amax[quantizer.row]))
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
    for inputs, labels in labelled_inputs(batches, runtime.form):
        if example_count(inputs):
            outputs.add(moved(inputs, runtime.device), labels)
            few += _first(inputs, detailed - sum(map(example_count, few)), _detailed_batch(runtime, inputs))
    if not few:
        raise ArgumentError("The batches are empty. Pass at least one, or None.")
    tensors = TensorTally(teacher, versions)
    with without_cudnn(model):
        for inputs in few:
            tensors.add(inputs)
        with swapped_in(model, teacher.state):
            by_site = [Sensitivity(site.label, *parts) for site, parts in sensitivities(model, few).items()]
    return replace(
        plain,
        examples=outputs.count,
        output_cosines=outputs.cosines(),
        stages=outputs.figures(),
        detailed_examples=sum(map(example_count, few)),
        layers=tensors.similarities(),
        histograms=tensors.histograms(),
        sensitivity=sorted(by_site, key=lambda each: -each.activations - each.weights),
    )


def _detailed_batch(runtime: Runtime, inputs: Inputs) -> int:
    """Return how many examples are looked into at once. On a GPU that is as many as fit a tenth of its memory."""
    graph = runtime.plan.graph
    if graph is None or runtime.device.type != "cuda":
        return _DETAILED_BATCH
    made = sum(math.prod(each.shape) for node in graph.nodes for each in node.outputs)
    given = sum(math.prod(each.shape) for each in graph.inputs)
    # A pass holds about three copies of every tensor.
    needed = 3 * 4 * made / max(given, 1) * sum(x.numel() for x in tensors_in(inputs)) / example_count(inputs)
    return max(int(memory_of(runtime.device) / 10 / max(needed, 1)), _DETAILED_BATCH)


def _first(inputs: Inputs, count: int, size: int) -> Iterator[Inputs]:
    if count > 0:
        yield from map(owned, split_batch(split_batch(inputs, count)[0], size))
