"""Choose, for each layer's channels, the scales and shifts that lower the estimated loss and are worth their cost."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...graph.activations import Activation
from ...graph.nodes import Value
from ...graph.rescaled import GATED
from .channels import FIXED, ChannelMap, ScalableLayer
from .estimate import ErrorSource, Estimate
from .rescaling import Rescaling

MAX_OCTAVES = 7  # of a scale. NNIE undoes it with weights, whose range is under 8
# A change must remove this share of the whole loss, and this many times the share that it adds to the traffic.
_MIN_GAIN, _GAIN_FOR_TRAFFIC = 0.003, 1.5
_MIN_TOTAL_GAIN = 0.1  # less is within the estimate's own error, and a few images understate a rare channel's peak
_LEFT_BY_FITTING = 0.2  # of the constant error that a layer's rounded weights cause
_FINE_SCALES = [2 ** (eighths / 8 / 16) for eighths in range(8)]  # within one step of 8-bit GFPQ
_CHANNEL_BLOCK = 16  # chips work on so many input channels at once
_MIN_LOSS = 1e-4  # under this nothing is worth changing, as with 16 bits


@dataclass(eq=False)
class _Unit:
    """The channels of some layers, which sums tie together, and all that their scales reach."""

    variables: Tensor
    layers: list[ScalableLayer]
    values: list[Value]
    activations: list[Activation]
    sources: list[ErrorSource]
    centred: list[Value]  # the tensors that a shift would move; empty if that is not exact
    cost: float = 0.0  # of what has been chosen for it
    offers: "list[tuple[float, _Option]] | None" = None  # each with its gain, until a neighbour changes

    def can_be_fitted(self) -> bool:
        """A chip must hold the scales before a gated activation exactly."""
        return not any(each.function in GATED for each in self.activations)


class _Option(NamedTuple):
    scales: Tensor  # for a unit's variables
    shift: Tensor | None


@torch.no_grad()
def choose_rescaling(estimate: Estimate, uncentred: Collection[str] = (), constants: bool = True) -> Rescaling:
    """Leave the choices in the estimate too. Activations of the `uncentred` functions get no shift.

    `constants` allows constant channels, if the target has a price for them.
    """
    search, constants = _Search(estimate), constants and estimate.target.macs_per_value is not None
    for unit in search.units:
        needs_constant = unit.centred and estimate.channels.needs_constant(unit.centred[-1])
        if any(each.function in uncentred for each in unit.activations) or (needs_constant and not constants):
            unit.centred = []
    before = sum(search.losses.values())
    while search.improve():
        pass
    if sum(search.losses.values()) > (1 - _MIN_TOTAL_GAIN) * before:
        estimate.reset()
    search.fit_to_levels()
    return estimate.rescaling()


def _traffic(estimate: Estimate) -> int:
    """Return about how many values a chip reads and writes."""
    assert estimate.plan.graph is not None
    nodes = estimate.plan.graph.nodes
    layers = [node for node in nodes if node.op.weighted or node.op.pool or node.kind == "add"]
    sizes = [math.prod(each.shape) for node in layers for each in node.inputs + node.outputs]
    passes = dict.fromkeys(GATED, 5) | ({"relu6": 6} if estimate.target.rescaling_passes("relu6") else {})
    return sum(sizes) + sum(
        passes[each.kind] * math.prod(each.outputs[0].shape) for each in nodes if each.kind in passes
    )


class _Search:
    def __init__(self, estimate: Estimate) -> None:
        self.estimate, self.traffic = estimate, _traffic(estimate)
        self.units = list(_units(estimate.channels, estimate, sources := estimate.sources()))
        self.to_be_fitted = {layer for unit in self.units if unit.can_be_fitted() for layer in unit.layers}
        self.losses = {source: self._estimated(source) for source in sources}

    def _estimated(self, source: ErrorSource) -> float:
        return float(self.estimate.loss(source, _LEFT_BY_FITTING if source in self.to_be_fitted else 1.0).sum())

    def improve(self) -> bool:
        """Make the change that gains most for its cost. Return False if none gains enough."""
        total = sum(self.losses.values())
        left = self.estimate.target.max_extra_traffic - sum(each.cost for each in self.units)
        offers = [
            (gain / price, unit, option)
            for unit in self.units
            if total > _MIN_LOSS and self._loss(unit) > 2 * _MIN_GAIN * total
            for gain, option in self._offers(unit)
            if (extra := self._cost(unit, option) - unit.cost) <= left
            and gain > total * (price := _MIN_GAIN + _GAIN_FOR_TRAFFIC * max(extra, 0))
        ]
        if not offers:
            return False
        _, unit, option = max(offers, key=lambda offer: offer[0])
        self._take(unit, option)
        return True

    def fit_to_levels(self) -> None:
        """Give each channel the small scale under which its weights' errors cancel best on its inputs' means.

        It goes from the first layer on, since a scale also changes how the next layer's weights round.
        """
        estimate, self.to_be_fitted = self.estimate, set()
        self.losses = {source: self._estimated(source) for source in self.losses}
        for unit in filter(_Unit.can_be_fitted, self.units):
            own, total = [each for each in unit.layers if each in estimate.weights], sum(self.losses.values())
            if total <= _MIN_LOSS or sum(self.losses[each] for each in own) < _MIN_GAIN * total:
                continue
            present, losses = self._present(unit), torch.zeros(len(_FINE_SCALES), estimate.channels.count, device="cpu")
            for row, factor in zip(losses, _FINE_SCALES, strict=True):
                self._set(unit, present._replace(scales=present.scales * factor))
                for layer in own:
                    row.index_add_(0, estimate.channels.variables[layer.output], estimate.loss(layer))
            least, best = losses[:, unit.variables].min(0)
            factors = least.new_tensor(_FINE_SCALES)[best]
            gains = float((losses[0, unit.variables] - least).sum()) > _MIN_GAIN * total
            self._take(unit, present._replace(scales=present.scales * factors) if gains else present)

    def _take(self, unit: _Unit, option: _Option) -> None:
        self._set(unit, option)
        unit.cost = self._cost(unit, option)
        self.losses |= {source: self._estimated(source) for source in unit.sources}
        for each in self.units:
            each.offers = None if set(each.sources) & set(unit.sources) else each.offers

    def _loss(self, unit: _Unit) -> float:
        return sum(self.losses[source] for source in unit.sources)

    def _offers(self, unit: _Unit) -> list[tuple[float, _Option]]:
        if unit.offers is None:
            present, unit.offers = self._present(unit), []
            for option in self._options(unit):
                self._set(unit, option)
                unit.offers.append((self._loss(unit) - sum(map(self._estimated, unit.sources)), option))
            self._set(unit, present)
        return unit.offers

    def _present(self, unit: _Unit) -> _Option:
        shift = self.estimate.shifts.get(unit.centred[-1]) if unit.centred else None
        return _Option(self.estimate.scales[unit.variables], shift)

    def _set(self, unit: _Unit, option: _Option) -> None:
        self.estimate.scales[unit.variables] = option.scales
        for value in unit.centred:
            self.estimate.shifts.pop(value, None)
            self.estimate.shifts |= {} if option.shift is None else {value: option.shift}

    def _cost(self, unit: _Unit, option: _Option) -> float:
        """Return the share that it adds to the traffic."""
        if option.shift is None and (option.scales == 1).all():
            return 0.0
        target, specs = self.estimate.target, (each.tunable.spec for each in unit.layers)
        is_depthwise = all(1 < each.channels.groups == each.shape[0] and each.shape[1] == 1 for each in specs)
        passes = [target.rescaling_passes(each.function, is_depthwise) or (0, 0) for each in unit.activations]
        sizes = [math.prod(each.input.shape) for each in unit.activations]
        added = sum(each[option.shift is not None] * size for each, size in zip(passes, sizes, strict=True))
        return (added + (0 if option.shift is None else self._constant_cost(unit.centred[-1]))) / self.traffic

    def _constant_cost(self, value: Value) -> float:
        """Return, as values moved, the products that a constant channel adds, if the tensor's shift needs one."""
        channels, rate = self.estimate.channels, self.estimate.target.macs_per_value
        if rate is None or not channels.needs_constant(value):
            return 0.0
        inputs = math.ceil((value.shape[1] + 1) / _CHANNEL_BLOCK) * _CHANNEL_BLOCK
        readers = [(each.tunable.spec.shape, each.output.shape) for each in channels.layers if each.input is value]
        return sum((inputs - weight[1]) * math.prod(weight[2:] + output) for weight, output in readers) / rate

    def _options(self, unit: _Unit) -> list[_Option]:
        ones, found = torch.ones(len(unit.variables), device="cpu"), []
        for shift in [None, *(self._shifts(unit) if unit.centred else ())]:
            self._set(unit, _Option(ones, shift))
            found += [_Option(each, shift) for each in torch.stack([ones, *self._scales(unit)]).unique(dim=0)]
        return found

    def _shifts(self, unit: _Unit) -> Iterator[Tensor]:
        """Yield the means of the channels that vary less than those, by two standards."""
        found, fmt = self.estimate.statistics[unit.centred[-1]], self.estimate.target.activation_format
        # On a level, so that a ReLU's zeros stay exact in a logarithmic format.
        means = fmt.round(found.mean, fmt.qparams(found.mean.min(), found.mean.max()))
        if len(unit.centred) > 1:  # a gated activation is linear only above zero
            means = means.clamp(min=0)
        for deviations in (0.5, 1.5):
            if (shift := means * (means.square() > deviations**2 * found.variance)).any():
                yield shift

    def _scales(self, unit: _Unit) -> Iterator[Tensor]:
        """Yield scales that even out the tensors' maxima, or the rows of weights that share one range, or both."""
        estimate = self.estimate
        peaks = {each: estimate.samples(each)[:, :2].abs().amax(1) for each in unit.values if each in estimate.formats}
        narrow = (
            each for each in unit.layers if each.tunable.spec.format.per != "channel" and each in estimate.weights
        )
        rows = {layer.output: estimate.weight(layer)[0].abs().flatten(1).amax(1) for layer in narrow}
        by_peaks, by_rows = self._room(unit, peaks), self._room(unit, rows)
        for first, second in [(0.5, 0), (1, 0), *([(0, 0.5), (0, 1), (0.5, 0.5)] if rows else [])]:
            steps = ((first * by_peaks + second * by_rows) * estimate.target.scale_steps).floor()
            yield (steps / estimate.target.scale_steps).clamp(0, MAX_OCTAVES).exp2()

    def _room(self, unit: _Unit, peaks: dict[Value, Tensor]) -> Tensor:
        """Return by how many octaves each variable can grow before it widens one of these tensors."""
        shares = torch.zeros_like(self.estimate.scales)
        for value, own in peaks.items():
            shares.scatter_reduce_(0, self.estimate.channels.variables[value], own / own.max().clamp(min=1e-30), "amax")
        return -shares[unit.variables].where(shares[unit.variables] > 0, 1.0).log2()


def _units(channels: ChannelMap, estimate: Estimate, sources: list[ErrorSource]) -> Iterator[_Unit]:
    sets = {value: set(own.tolist()) - {FIXED} for value, own in channels.variables.items()}
    groups: list[set[int]] = []
    for own in (sets[layer.output] for layer in channels.layers if layer.output in sets):
        groups = [
            *(each for each in groups if each.isdisjoint(own)),
            own.union(*(each for each in groups if each & own)),
        ]
    for group in sorted(groups, key=min):
        values = [value for value, own in sets.items() if not own.isdisjoint(group)]
        layers = [layer for layer in channels.layers if layer.output in values]
        readers = [layer for layer in channels.layers if layer.input in values]
        activations = [channels.activations[each] for each in values if each in channels.activations]
        reached = [each for each in sources if each in values or each in layers or each in readers]
        centred = _centred(layers, activations, readers, values, estimate)
        yield _Unit(torch.tensor(sorted(group), device="cpu"), layers, values, activations, reached, centred)


def _centred(
    layers: list[ScalableLayer],
    activations: list[Activation],
    readers: list[ScalableLayer],
    values: list[Value],
    estimate: Estimate,
) -> list[Value]:
    """A shift is exact between one layer, or its activation, and the layers that read that."""
    last = activations[0].output if activations else layers[0].output
    direct = [each for each in readers if each.input is last]
    is_chain = len(values) == 1 + len(activations) and len(layers) == 1 and len(direct) == len(last.consumers)
    if not (is_chain and layers[0].can_shift and last in estimate.statistics and not last.escapes):
        return []
    takes_constant = layers[0].tunable.spec.channels.groups == 1 and all(
        each.takes_constant for each in layers + direct
    )
    if estimate.channels.needs_constant(last) and not takes_constant:
        return []
    return [last] if not activations or activations[0].function not in GATED else [activations[0].input, last]
