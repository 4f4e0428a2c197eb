"""Estimate, to first order, what rounding one tensor or one weight adds to the loss under given scales and shifts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...formats import Format
from ...formats.base import qparams_of
from ...graph.activations import Activation
from ...graph.inputs import Inputs
from ...graph.nodes import Node, Value
from ...graph.rescaled import FLAT_BELOW, FUNCTIONS, GATED, rescaled
from ...graph.trace import evaluating
from ...plan.plan import Plan
from ...plan.target import Target
from ...runtime.batches import moved, split_batch
from ...runtime.prepared import runtime_of
from .channels import FIXED, ChannelMap, ScalableLayer, follow_channels
from .rescaling import Rescaling
from .statistics import ChannelStatistics, measure

ErrorSource = Value | ScalableLayer


class Estimate:
    """Holds the scales and shifts that are being tried."""

    def __init__(
        self, plan: Plan, target: Target, channels: ChannelMap, statistics: dict[Value, ChannelStatistics]
    ) -> None:
        self.plan, self.target, self.channels, self.statistics = plan, target, channels, statistics
        self.formats = {value: fmt for value, fmt in _rounded_values(plan).items() if value in statistics}
        self.activations = {each.output: each for each in channels.activations.values() if each.input in statistics}
        for each in self.activations.values() if target.exports_ranges else ():  # as calibration will
            statistics[each.input].samples.clamp_(min=FLAT_BELOW.get(each.function, -torch.inf))
        known = (each for each in channels.layers if {each.input, each.output} <= statistics.keys())
        self.weights = {layer: layer.tunable.folded().float().cpu().contiguous() for layer in known}
        self.reset()

    def reset(self) -> None:
        self.scales = torch.ones(self.channels.count, device="cpu")  # by variable
        self.shifts: dict[Value, Tensor] = {}

    def sources(self) -> list[ErrorSource]:
        """An activation's input counts with its output."""
        inner = {each.input for each in self.activations.values() if each.output in self.statistics}
        values = dict.fromkeys([*self.formats, *(each for each in self.activations if each in self.statistics)])
        return [*(each for each in values if each not in inner), *self.weights]

    def total(self) -> float:
        return sum(float(self.loss(source).sum()) for source in self.sources())

    def scale(self, value: Value) -> Tensor:
        return self.scales[self.channels.variables.get(value, torch.full(value.shape[1:2], FIXED, device="cpu"))]

    def shift(self, value: Value) -> Tensor:
        return self.shifts.get(value, torch.zeros(value.shape[1], device="cpu"))

    def samples(self, value: Value) -> Tensor:
        """Return a tensor's samples as the chip would get them."""
        return (self.statistics[value].samples - self.shift(value)[:, None]) * self.scale(value)[:, None]

    def weight(self, layer: ScalableLayer) -> tuple[Tensor, Tensor]:
        """Return a layer's weight as the chip would get it, and the factors that made it so."""
        weight, channels = self.weights[layer], layer.tunable.spec.channels
        outputs, inputs = self.scale(layer.output), self.scale(layer.input)
        factors = channels.per_output(outputs, weight) / channels.per_input(inputs, weight)
        return weight * factors, factors

    def loss(self, source: ErrorSource, offset_share: float = 1.0) -> Tensor:
        """Return the loss by channel. Of the constant error that weights cause, only that share counts."""
        if isinstance(source, ScalableLayer):
            return self._weight_loss(source, offset_share)
        if (activation := self.activations.get(source)) is None:
            exact = got = self.samples(source)
        else:
            y = FUNCTIONS[activation.function](self.statistics[activation.input].samples)
            exact, got = (y - self.shift(source)[:, None]) * self.scale(source)[:, None], self._activated(activation)
        got = _rounded(got, self.formats.get(source))
        return self.statistics[source].loss((got - exact) / self.scale(source)[:, None])

    def rescaling(self) -> Rescaling:
        """Return the choices by module."""
        found = {}

        def note(prefix: str, value: Value, always: bool = False) -> None:
            if always or (self.scale(value) != 1).any():
                found[f"{prefix}scale"] = self.scale(value)
            if value in self.shifts:
                found[f"{prefix}shift"] = self.shifts[value].clone()

        constants = {each: self._constant(each) for each in self.shifts if self.channels.needs_constant(each)}
        for layer in self.channels.layers:
            note(f"{layer.path}/input_", layer.input)
            note(f"{layer.path}/output_", layer.output)
            if layer.input in constants:
                found[f"{layer.path}/input_constant"] = constants[layer.input].clone()  # a file holds none twice
        for value, constant in constants.items():
            # Where an activation takes the means out, the layer makes zeros, and the activation shifts those up.
            producer = self.channels.producer(value)
            found[f"{producer.path}/output_constant"] = (
                constant if producer.output in self.shifts else constant.new_zeros(1)
            )
        for each in self.channels.activations.values():
            if each.output in self.shifts or (each.function != "relu" and (self.scale(each.output) != 1).any()):
                note(f"{each.path}/", each.output, always=True)
            if each.output in constants:
                for name, last in {"scale": 1.0, "shift": -float(constants[each.output])}.items():
                    found[f"{each.path}/{name}"] = F.pad(found[f"{each.path}/{name}"], (0, 1), value=last)
        return found

    def _constant(self, value: Value) -> Tensor:
        """Return a power of two, which a logarithmic format holds exactly, well inside the tensor's range."""
        return (self.samples(value).abs().max().log2().floor() - 1).clamp(min=-8).exp2().reshape(1)

    def _activated(self, activation: Activation) -> Tensor:
        """Run the chip's form of the activation on the samples of its input."""
        x, fmt = self.samples(activation.input), self.formats.get(activation.input)
        x, output = _rounded(x, fmt)[None, :, None], activation.output
        given = {"function": activation.function, "scale": self.scale(output), "shift": self.shifts.get(output)}
        node = Node("rescaled", "rescaled", activation.nodes[0].call, [activation.input], [0], given, [output])
        rewrite = self.target.annotate(node, True).rewrite if activation.function in GATED else None
        if rewrite is None:
            return rescaled(x, activation.function, self.scale(output), self.shifts.get(output))[0, :, 0]
        return rewrite.run(lambda _, y: _rounded(y, fmt), given, x)[0, :, 0]

    def _weight_loss(self, layer: ScalableLayer, offset_share: float) -> Tensor:
        (weight, factors), channels, fmt = self.weight(layer), layer.tunable.spec.channels, layer.tunable.spec.format
        given, made, shift = self.statistics[layer.input], self.statistics[layer.output], self.shift(layer.input)
        variance, mean = (channels.per_input(each, weight) for each in (given.variance, given.mean - shift))
        groups, inputs, scale = channels.groups, weight.shape[1], channels.per_output(self.scale(layer.output), weight)
        if layer.input in self.shifts and self.channels.needs_constant(layer.input):
            constant = self._constant(layer.input)  # whose weights are rounded too, in what is then a dense layer
            means = (self.weights[layer] * channels.per_input(shift, weight)).sum(1, keepdim=True)
            weight = torch.cat([weight, means * scale / constant], 1)
            fmt, groups = self.channels.producer(layer.input).tunable.spec.format, 1
        errors = fmt.round(weight, fmt.weight_qparams(weight, groups)) - weight
        errors, on_constant = errors[:, :inputs] / factors, errors[:, inputs:] / scale
        noise, offset = (errors.square() * variance).flatten(1).sum(1), (errors * mean).flatten(1).sum(1)
        if on_constant.numel():
            offset += on_constant.flatten(1).sum(1) * constant
        return made.noise * noise + offset_share * made.offset * offset.square()


def survey(model: nn.Module, batches: Sequence[Inputs]) -> Estimate:
    """Measure a prepared model in float on a few batches. It is not changed."""
    runtime = runtime_of(model)
    channels = follow_channels(model, moved(split_batch(batches[0], 1)[0], runtime.device))
    values = {*_rounded_values(runtime.plan), *channels.variables}
    values.update(each for layer in channels.layers for each in (layer.input, layer.output))
    with evaluating(model), torch.inference_mode(False):
        statistics = measure(model, batches, values) if channels.variables else {}
    return Estimate(runtime.plan, runtime.settings.target, channels, statistics)


def _rounded(x: Tensor, fmt: Format | None) -> Tensor:
    return x if fmt is None else fmt.round(x, qparams_of(fmt, x))


def _rounded_values(plan: Plan) -> dict[Value, Format]:
    assert plan.graph is not None
    found: dict[Value, Format] = {}
    for node in plan.graph.nodes:
        if node.kind != "other" and (site := plan.site_of(node.call)) is not None:
            read = dict(zip(node.positions, node.inputs, strict=False))
            found |= {read[position]: each.format for position, each in site.inputs if position in read}
            found |= {node.outputs[0]: site.output.format} if site.output else {}
    return {value: fmt for value, fmt in found.items() if len(value.shape) > 1}
