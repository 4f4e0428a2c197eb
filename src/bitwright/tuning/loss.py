"""The loss that fine-tuning lowers: the squared error of each last layer, relative to its variance, averaged.

It is taken before any decoding. So it does not depend on how the model packs its outputs, and box coordinates cannot
drown class scores.
"""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import distributed
from ..errors import ArgumentError, BitwrightWarning
from ..graph.inputs import Inputs
from .teacher import Teacher, ends_of

_MAX_BALANCING = 10.0  # a layer that is nearly exact must not take over


def squared_errors(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
    """Return one sum for each of the last layers."""
    if not wanted or [y.shape for y in got] != [y.shape for y in wanted]:
        raise ArgumentError(
            "The model runs other layers with rounding than without, so the two cannot be compared. "
            "Pass the part of the model that comes before any selection by score."
        )
    return torch.stack(
        [(a.float() - b.to(a.device, torch.float32)).square().sum() for a, b in zip(got, wanted, strict=True)]
    )


def power_sums(ends: Sequence[Tensor]) -> Tensor:
    """Return, for each of the last layers, the sums of 1, y and y². They add up over batches."""
    return torch.tensor(
        [[y.numel(), float(y.double().sum()), float(y.double().square().sum())] for y in ends], dtype=torch.float64
    )


def loss_weights(sums: Tensor) -> Tensor:
    """Return the factor on each layer's squared error. A constant result counts against its size."""
    count, total, squares = sums.unbind(1)
    deviations = squares - total.square() / count
    deviations = deviations.where(deviations > 1e-9 * squares, squares)
    return (1 / (len(sums) * deviations)).nan_to_num(0.0, 0.0).float()


def gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], given: Sequence[Tensor], retain_graph: bool = False
) -> Sequence[Tensor] | None:
    """Return the gradients of `inputs`; or None, with a warning, if the model lets none through."""
    pairs = [(y, grad) for y, grad in zip(outputs, given, strict=True) if y.requires_grad]
    try:
        if pairs:
            ends, grads = zip(*pairs, strict=True)
            return torch.autograd.grad(ends, inputs, grads, retain_graph=retain_graph, materialize_grads=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
    message = (
        "No gradient passes through the model in eval mode, so there is no distillation and no sensitivity. "
        "Take no_grad and reentrant checkpointing out of its forward."
    )
    warnings.warn(message, BitwrightWarning, stacklevel=1)
    return None


class ValidationLoss:
    """Measures the model, as it is now, on the held-out examples of all ranks."""

    def __init__(self, teacher: Teacher, batches: Iterable[Inputs]) -> None:
        self.model, device = teacher.model, teacher.runtime.device
        self.cases = [(batch, [y.cpu() for y in teacher(batch)]) for batch in batches]
        sums = distributed.all_sum(torch.stack([power_sums(wanted) for _, wanted in self.cases]).sum(0).to(device))
        if not sums.isfinite().all():
            raise ArgumentError("The float model gives NaN or infinity on these batches. Check them, and its weights.")
        self.weights = loss_weights(sums)

    def __call__(self) -> float:
        return float((self._errors() @ self.weights).nan_to_num(torch.inf, torch.inf))

    def balanced_weights(self) -> Tensor:
        """Return weights under which the last layers now add alike to the loss, so that none is traded for another."""
        if len(self.weights) == 1:
            return self.weights.clone()
        shares = self._errors() * self.weights
        return self.weights * (shares.mean() / shares).nan_to_num(1.0).clamp(1 / _MAX_BALANCING, _MAX_BALANCING)

    @torch.no_grad()
    def _errors(self) -> Tensor:
        errors = torch.stack([squared_errors(ends_of(self.model, batch), wanted) for batch, wanted in self.cases])
        return distributed.all_sum(errors.sum(0))
