"""Compare the outputs of each version of a model with the float ones."""

import math
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..errors import BitwrightWarning
from ..graph.trace import Inputs, tensors_in
from ..runtime.batches import example_count
from ..tuning.loss import squared_errors
from ..tuning.teacher import State, Teacher, swapped_in
from .figures import Version

MAX_DECIBELS = 120.0  # float32 holds little more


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
    def __init__(self, teacher: Teacher, versions: dict[str, State]) -> None:
        self.teacher, self.versions = teacher, versions
        self.count, self.labels_fit = 0, True
        self.sums: dict[tuple[str, str | int], Any] = defaultdict(int)  # by version and figure

    @torch.no_grad()
    def add(self, inputs: Inputs, labels: Any) -> None:
        model, runtime, count = self.teacher.model, self.teacher.runtime, example_count(inputs)
        self.count += count
        with self.teacher.active(), runtime.collecting_ends() as wanted:
            exact = tensors_in(model(*inputs))
        self.sums["Float", "energy"] += torch.stack([y.float().square().sum() for y in wanted]).cpu().double()
        self._add_classes("Float", exact, exact, labels, count)
        for name, state in self.versions.items():
            with swapped_in(model, state), runtime.collecting_ends() as ends:
                outputs = tensors_in(model(*inputs))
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

    def stages(self) -> list[Version]:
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


def gives_classes(outputs: list[Tensor], count: int) -> bool:
    """Return whether the one output is a row of scores for each example."""
    if len(outputs) != 1 or not outputs[0].is_floating_point():
        return False
    shape = outputs[0].shape
    return len(shape) > 1 and shape[0] == count and shape[1] > 1 and math.prod(shape[2:]) == 1


def _log_probabilities(scores: Tensor) -> Tensor:
    scores = scores.flatten(1).float()
    is_softmax = bool((scores >= 0).all()) and bool(((scores.sum(1) - 1).abs() < 1e-2).all())
    return (scores.clamp(min=1e-30).log() if is_softmax else scores).log_softmax(1)
