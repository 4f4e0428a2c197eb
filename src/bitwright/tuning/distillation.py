"""Gradient descent toward the teacher.

A weight starts on its level, so only a gradient that keeps its sign carries it to the next one. A folded BatchNorm's
gamma stays, since it would move all of a channel's weights off their levels at once.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import ranks
from ..capture.ops import Call
from ..qat.batches import Inputs
from ..qat.executors import Executor
from ..qat.plan import Site
from .judge import Judge, gradients, squared_errors
from .layers import Layer
from .teacher import Teacher, ends_of

# The most that a step moves a bias, in deviations of its layer's output; and another parameter, in its own size.
BIAS_RATE, WEIGHT_RATE = 3e-4, 6e-4
_WARM_UP = 10
_MOMENTUM, _MEMORY = 0.9, 0.99  # Adam's betas


class _Deviations(Executor):
    """Of each layer's output, after its BatchNorm."""

    def __init__(self) -> None:
        super().__init__(live=False)
        self.found: dict[Site, Tensor] = {}

    def run(self, site: Site, call: Call) -> Any:
        y, layer = call.run(), site.folded_into or site
        if layer.weights is not None:
            self.found[layer] = y.float().std(correction=0)
        return y


def _rates(teacher: Teacher, layers: Mapping[Site, Layer], inputs: Inputs) -> dict[Tensor, Tensor]:
    probe = _Deviations()
    teacher(inputs, probe)
    folded = {each for layer in layers.values() if layer.spec.norm for each in layer.spec.norm.parameters(False)}
    rates: dict[Tensor, Tensor] = {
        each: WEIGHT_RATE * each.detach().float().square().mean().sqrt()
        for each in teacher.model.parameters()
        if each.requires_grad and each not in folded
    }
    for site, layer in layers.items():
        rates[layer.weight] = rates[layer.weight] * ~layer.anchors().flatten()
        if layer.offset is not None:
            rates[layer.offset] = BIAS_RATE * probe.found.get(site, layer.offset.new_zeros((), dtype=torch.float32))
    return rates


class Distillation:
    """All that it trains is one float32 vector, so a half-precision model learns too, and ranks share one gradient."""

    def __init__(self, teacher: Teacher, judge: Judge, layers: Mapping[Site, Layer]) -> None:
        self.teacher, self.model, self.error_weights = teacher, teacher.model, judge.weights
        rates = _rates(teacher, layers, judge.cases[0][0])
        self.parameters = list(rates)
        empty = [teacher.simulation.ranges.bounds.new_zeros(0)]
        self.values = torch.cat(empty + [each.detach().float().flatten() for each in rates])
        self.rates = torch.cat(empty + [rate.nan_to_num(0.0, 0.0).expand(each.numel()) for each, rate in rates.items()])
        ranks.copy_from_first([self.rates])
        self.mean, self.square = torch.zeros_like(self.values), torch.zeros_like(self.values)

    def tensors(self) -> dict[str, Tensor]:
        """What a later run needs to go on."""
        return {"values": self.values, "mean": self.mean, "square": self.square}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, x in self.tensors().items():
            x.copy_(tensors[name])
        self._write()

    def step(self, inputs: Inputs, number: int, done: float) -> bool:
        """`number` counts from 1, and `done` is the share of the schedule that is over. False if nothing can learn."""
        wanted = self.teacher(inputs)
        with torch.enable_grad():
            errors = squared_errors(ends_of(self.model, inputs), wanted)
        if (parts := gradients([errors], self.parameters, [self.error_weights])) is None:
            return False
        gradient = torch.cat([each.flatten() for each in parts]).float()
        gradient = ranks.summed(gradient.where(gradient.isfinite().all() & errors.isfinite().all(), 0.0))
        self.mean.lerp_(gradient, 1 - _MOMENTUM)
        self.square.lerp_(gradient.square(), 1 - _MEMORY)
        direction = self.mean / (self.square / (1 - _MEMORY**number)).sqrt().clamp(min=1e-18)
        self.values.addcmul_(direction, self.rates, value=-min(number / _WARM_UP, 1 - done) / (1 - _MOMENTUM**number))
        self._write()
        return True

    @torch.no_grad()
    def _write(self) -> None:
        for each, values in zip(self.parameters, self.values.split([x.numel() for x in self.parameters]), strict=True):
            each.copy_(values.view(each.shape))
