"""The distillation stage: gradient descent toward the float teacher.

A weight starts on its level, so only a gradient that keeps its sign carries it to the next one. A folded BatchNorm's
gamma stays, since it would move all of a channel's weights off their levels at once.
"""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import distributed
from ..console import bar
from ..graph.inputs import Inputs
from ..plan.plan import Site
from ..runtime.executors import Callbacks
from .cudnn import with_cudnn
from .layers import tunable_layers
from .loss import ValidationLoss, gradients, squared_errors
from .run import TuningRun
from .teacher import Teacher, ends_of

# The most that a step moves a bias, in deviations of its layer's output; and another parameter, in its own size.
BIAS_RATE, WEIGHT_RATE = 3e-4, 6e-4
_FULL_RATE_INPUTS = 128  # a wider layer's weights move less, since their steps' noise adds up in its output
_WARM_UP = 10
_MOMENTUM, _MEMORY = 0.9, 0.99  # Adam's betas
_VALIDATIONS = 4
_SAVE_SECONDS = 30.0


def distill(run: TuningRun) -> None:
    progress, budget, optimizer = run.progress, run.budget, Distillation(run.teacher, run.validation_loss)
    if earlier := run.saved.get("distillation"):
        optimizer.load(earlier)
        run.validate()
    run.saved["distillation"] = optimizer.tensors()
    if not optimizer.parameters or run.is_out_of_time():
        return
    if not budget.is_timed():
        progress.done = progress.steps / budget.steps
    left, seconds, last_saved = 1 - progress.done, budget.seconds_left(), time.monotonic()
    batches = run.data.training_batches(run.batch_size, run.runtime.device, run.augment)
    with bar("Distilling") as show:
        while progress.done < 1 and optimizer.step(next(batches), progress.steps + 1, progress.done):
            progress.steps += 1
            before, progress.done = progress.done, progress.steps / budget.steps
            if budget.is_timed():
                by_clock = 1 - left * budget.seconds_left() / seconds
                progress.done = distributed.broadcast_object(max(progress.done, by_clock))
            show(progress.done)
            if int(progress.done * _VALIDATIONS) > int(before * _VALIDATIONS):
                run.validate()
            if time.monotonic() > last_saved + _SAVE_SECONDS:
                run.save()
                last_saved = time.monotonic()


def _learning_rates(teacher: Teacher, inputs: Inputs) -> dict[Tensor, Tensor]:
    layers, deviations = tunable_layers(teacher.model), dict[int, Tensor]()

    def note_deviation(site: Site, call: Any, operands: Any, weights: Any, y: Any) -> None:
        if site.weights is not None or site.folded_into is not None:  # a BatchNorm's replaces its layer's
            deviations[site.index if site.folded_into is None else site.folded_into] = y.float().std(correction=0)

    teacher(inputs, Callbacks(after=note_deviation))
    folded = {each for layer in layers.values() if layer.norm for each in layer.norm.parameters(False)}
    rates: dict[Tensor, Tensor] = {
        each: WEIGHT_RATE * each.detach().float().square().mean().sqrt()
        for each in teacher.model.parameters()
        if each.requires_grad and each not in folded
    }
    for site, layer in layers.items():
        share = min(1.0, (_FULL_RATE_INPUTS / layer.weight[0].numel()) ** 0.5)
        coarseness = 2.0 ** (8 - min(layer.spec.format.bits, 8))  # a weight has so much further to its next level
        rates[layer.weight] = share * coarseness * rates[layer.weight] * ~layer.anchors().flatten()
        if layer.offset is not None:
            rates[layer.offset] = (
                BIAS_RATE
                * coarseness**0.5
                * deviations.get(site.index, layer.offset.new_zeros((), dtype=torch.float32))
            )
    return rates


class Distillation:
    """Adam on one float32 vector of all parameters, so that a half model learns too, and ranks reduce once."""

    def __init__(self, teacher: Teacher, loss: ValidationLoss) -> None:
        self.teacher, self.model, self.loss_weights = teacher, teacher.model, loss.balanced_weights()
        rates = _learning_rates(teacher, loss.cases[0][0])
        self.parameters = list(rates)
        empty = [teacher.runtime.observers.min_max.new_zeros(0)]
        self.values = torch.cat(empty + [each.detach().float().flatten() for each in rates])
        self.rates = torch.cat(empty + [rate.nan_to_num(0.0, 0.0).expand(each.numel()) for each, rate in rates.items()])
        distributed.broadcast([self.rates])
        parts = self.values.split([each.numel() for each in rates]) if rates else ()
        self.shaped = [part.view(each.shape) for part, each in zip(parts, rates, strict=True)]
        self.mean, self.square = torch.zeros_like(self.values), torch.zeros_like(self.values)

    def tensors(self) -> dict[str, Tensor]:
        """Return what a later run needs to go on."""
        return {"values": self.values, "mean": self.mean, "square": self.square, "loss_weights": self.loss_weights}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, x in self.tensors().items():
            x.copy_(tensors.get(name, x) if name == "loss_weights" else tensors[name])  # older files lack those
        self._write()

    def step(self, inputs: Inputs, number: int, done: float) -> bool:
        """Take step `number`, from 1, with this share of the schedule `done`. Return False if nothing can learn."""
        with with_cudnn():
            wanted = self.teacher(inputs)
            with torch.enable_grad():
                errors = squared_errors(ends_of(self.model, inputs), wanted)
            if (parts := gradients([errors], self.parameters, [self.loss_weights])) is None:
                return False
        gradient = torch.cat([each.flatten() for each in parts]).float()
        gradient = distributed.all_sum(gradient.where(gradient.isfinite().all() & errors.isfinite().all(), 0.0))
        self.mean.lerp_(gradient, 1 - _MOMENTUM)
        self.square.lerp_(gradient.square(), 1 - _MEMORY)
        direction = self.mean / (self.square / (1 - _MEMORY**number)).sqrt().clamp(min=1e-18)
        self.values.addcmul_(direction, self.rates, value=-min(number / _WARM_UP, 1 - done) / (1 - _MOMENTUM**number))
        self._write()
        return True

    @torch.no_grad()
    def _write(self) -> None:
        for each, values in zip(self.parameters, self.shaped, strict=True):
            each.copy_(values)
