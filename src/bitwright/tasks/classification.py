"""Classification: accuracy, or agreement with the float model."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .figures import Metric
from .task import Task


def gives_classes(outputs: list[Tensor], count: int) -> bool:
    """Return whether the one output is a row of scores for each example."""
    if len(outputs) != 1 or not outputs[0].is_floating_point():
        return False
    shape = outputs[0].shape
    return len(shape) > 1 and shape[0] == count and shape[1] > 1 and math.prod(shape[2:]) == 1


def are_probabilities(scores: Tensor) -> bool:
    """Return whether a softmax has been taken along axis 1."""
    return bool((scores >= 0).all()) and bool(((scores.sum(1) - 1).abs() < 1e-2).all())


class Classification(Task[Tensor]):
    """A result is a row of scores."""

    name, figure, limit = "classification", "accuracy", 0.02

    def __init__(self, scores: Tensor) -> None:
        self.classes, self.is_softmax = scores.shape[1], are_probabilities(scores.flatten(1).float())
        self.description = f"{self.classes} class scores"

    def read(self, outputs: list[Tensor], count: int) -> list[Tensor]:
        return list(outputs[0].flatten(1).float().nan_to_num(0.0, 1e4, -1e4))

    def against_float(self, exact: Sequence[Tensor], got: Sequence[Tensor]) -> tuple[list[Metric], float]:
        wanted, found = self._log_probabilities(exact), self._log_probabilities(got)
        chances, picks = wanted.exp(), found.argmax(1)
        metrics = [
            Metric("KL from float", None, max(float((chances * (wanted - found)).sum(1).mean()), 0.0)),
            Metric("Same top class", None, float((picks == wanted.argmax(1)).double().mean())),
        ]
        return metrics, float((chances.amax(1) - chances.gather(1, picks[:, None])[:, 0]).mean())

    def _log_probabilities(self, rows: Sequence[Tensor]) -> Tensor:
        scores = torch.stack(list(rows)).double()
        # A chip's fixed point truncates small probabilities to zero, which would swamp the divergence.
        return (scores.clamp(min=1 / 4096).log() if self.is_softmax else scores).log_softmax(1)

    def match(self, result: Tensor, label: int) -> bool:
        return int(result.argmax()) == label

    def against_labels(self, matches: Sequence[bool]) -> dict[str, float]:
        return {self.figure: sum(matches) / len(matches)}
