"""Adaptive bits: shares a budget among tensors and their samples, as ActNN does (Chen et al., 2021).

Coding at b bits adds cost / (2^b - 1)² to the gradient's variance. That is convex in b, so the best use of a budget is
to hand out each bit where it removes the most variance.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels.bundles import Scales, layout_for
from ..kernels.packing import GROUP, Scheme, group_count
from .codecs import Codes
from .offload import Keep
from .sensitivity import Measurement

MAX_BITS = 8
_INTERVAL, _SOON = 200, 20  # steps from one measurement to the next; the second after the model has changed
_MIN_SAMPLE_GAIN = 1.5  # for which it pays to read a tensor twice
_MAX_TRACKED = 1 << 13  # ends a step whose backward never comes


def allocate(costs: Tensor, sizes: Tensor, budget: float, minimums: Tensor | None = None) -> Tensor:
    """Return bit widths from 1 to 8 whose sum, weighted by `sizes`, is the budget. At most one is fractional.

    Each is first raised to its entry in `minimums`, as far as the budget goes.
    """
    variances = (2 ** torch.arange(1, MAX_BITS + 1, device=costs.device) - 1).double() ** -2
    benefits = (costs.double().nan_to_num(0.0, 0.0) + 1e-200)[:, None] / sizes[:, None] * -variances.diff()
    if minimums is not None:
        benefits = benefits.where(torch.arange(2, MAX_BITS + 1) > minimums[:, None], 1e100 * -variances.diff())
    order = benefits.flatten().argsort(descending=True, stable=True)
    prices = sizes[order // (MAX_BITS - 1)].double()
    bought = ((budget - sizes.sum() - prices.cumsum(0) + prices) / prices).clamp(0, 1)
    return 1 + torch.empty_like(bought).scatter_(0, order, bought).view_as(benefits).sum(1)


class Layer(Protocol):
    """Lets the owner of a layer follow and steer the coding of its input. ActNN's schemes are these."""

    fixed_bits: float | None  # taken in place of the allocated width
    given_bits: float | None  # written by the allocator

    def sample_weights(self, samples: int) -> Tensor | None:
        """Return how much each sample's noise matters, if that is known."""

    def note_gradient(self, grad: Tensor, energy: Tensor, samples: int) -> None:
        """Take the output's gradient. `energy` is the squared norm of its first `samples`."""


@dataclass(eq=False)
class Coded:
    """One tensor of one step."""

    key: Hashable
    size: int
    nominal: float  # the width that fixed bits would give it, and that it adds to the budget
    floor: int
    bits: float  # the average width that it got
    readers: list[Layer] = field(default_factory=list)
    sample_gain: Tensor | None = None  # how many times less noise it had for its samples' own widths


class _InFlight(NamedTuple):
    """A measurement on its way to the host."""

    measurement: Measurement
    tensors: list[Coded]
    numbers: Tensor
    arrived: Any


class Allocator:
    """Picks each tensor's width from a measurement that is made now and then. It never makes the host wait."""

    def __init__(self, bits: float, is_wanted: Callable[[], bool]) -> None:
        self.bits, self._is_wanted = bits, is_wanted
        self.tensors: list[Coded] = []  # of this step
        self.measured: list[Coded] = []  # of the step that `costs` last took in
        self.costs: dict[Hashable, float] = {}
        self.widths: dict[Hashable, float] = {}
        self.uneven: set[Hashable] = set()  # the tensors whose samples gain from widths of their own
        self.layers: Mapping[int, Layer] = {}  # by the id of the weight
        self.shares_between_tensors = True  # if not, the widths change only in `allocate_now`
        self._measurement: Measurement | None = Measurement(is_wanted)
        self._in_flight: _InFlight | None = None
        self._backward_ran = False
        self._probe: Callable[[], Any] | None = None  # a weak reference to what all this step's codes hold
        self._steps_to_wait = 0

    def measurement(self) -> Measurement | None:
        """Return this step's measurement, if it has one.

        A step ends with its backward, or when its graph is dropped. It may hold several blocks, or share one.
        """
        if self._backward_ran or (self._probe and self._probe() is None) or len(self.tensors) > _MAX_TRACKED:
            self._begin_step()
        return self._measurement

    def layer_of(self, node: Any) -> Layer | None:
        """Return the layer whose weight the node reads, perhaps transposed or cast."""
        for source, _ in node.next_functions[1:] if self.layers else ():
            while type(source).__name__ in ("TBackward0", "ToCopyBackward0"):
                source = source.next_functions[0][0]
            if hasattr(source, "variable") and (layer := self.layers.get(id(source.variable))) is not None:
                return layer
        return None

    def allocate_now(self) -> None:
        """Wait for the last measurement, and share the bits by it."""
        self.measurement()
        self._receive(wait=True)
        if self.measured:
            self._update_widths()

    def _begin_step(self) -> None:
        tensors, self.tensors, self._probe = self.tensors, [], None
        if self._measurement is not None and (norms := self._measurement.close()):
            self._send(self._measurement, tensors, norms)
        elif self._backward_ran:
            self._steps_to_wait -= 1
            if [each.key for each in tensors] != [each.key for each in self.measured]:  # the model has changed
                self._steps_to_wait = min(self._steps_to_wait, _SOON)
        self._backward_ran = False
        self._receive(wait=False)
        is_due = self._steps_to_wait <= 0 and self._in_flight is None
        self._measurement = Measurement(self._is_wanted) if is_due else None

    def _send(self, measurement: Measurement, tensors: list[Coded], norms: list[Tensor]) -> None:
        device = norms[0].device
        gains = [norms[0].new_ones(()) if each.sample_gain is None else each.sample_gain for each in tensors]
        numbers = torch.stack([each.to(device, torch.float32) for each in (*gains, *norms)])
        copy = numbers.to("cpu", non_blocking=numbers.is_cuda)
        arrived = torch.cuda.current_stream(device).record_event() if numbers.is_cuda else None
        self._in_flight, self._steps_to_wait = _InFlight(measurement, tensors, copy, arrived), _INTERVAL

    def _receive(self, wait: bool) -> None:
        if self._in_flight is None:
            return
        measurement, tensors, copy, arrived = self._in_flight
        if arrived is not None and not arrived.query():
            if not wait:
                return
            arrived.synchronize()
        self._in_flight, numbers = None, copy.tolist()
        gains, variances = numbers[: len(tensors)], measurement.variances(numbers[len(tensors) :])
        if not 0 < sum(variances.values()) < math.inf:  # as when a loss scale overflows
            self._steps_to_wait = 1
            return
        self.measured, self.uneven, earlier, self.costs = tensors, set(), self.costs, {}
        for each, gain in zip(tensors, gains, strict=True):
            if gain > _MIN_SAMPLE_GAIN:
                self.uneven.add(each.key)
            if each.key in variances:  # the others keep their nominal widths
                self.costs[each.key] = variances[each.key] / _variance_at(each.bits)
        scale = sum(self.costs.values())  # as shares, so that a loss scale has no effect
        self.costs = {key: (cost / scale + earlier.get(key, cost / scale)) / 2 for key, cost in self.costs.items()}
        if self.shares_between_tensors:
            self._update_widths()

    def _update_widths(self) -> None:
        tensors = [each for each in self.measured if each.key in self.costs]
        with torch.device("cpu"):
            rows = [(self.costs[each.key], each.size, each.nominal, each.floor) for each in tensors]
            costs, sizes, nominals, floors = torch.tensor(rows, dtype=torch.float64).unbind(1)
            widths = allocate(costs, sizes, float(sizes @ nominals), floors)
        self.widths = {each.key: width for each, width in zip(tensors, widths.tolist(), strict=True)}
        for each in tensors:
            for layer in each.readers:
                layer.given_bits = self.widths[each.key]

    def encode(
        self,
        name: str,
        x: Tensor,
        scheme: Scheme,
        scales: Scales,
        keep: Keep,
        bits: float,
        floor: int,
        layer: Layer | None,
    ) -> Codes:
        """Code a dense tensor at its allocated width, which is `bits` until a measurement says otherwise."""
        measurement = self.measurement()
        key = (len(self.tensors), name)
        width = (layer and layer.fixed_bits) or self.widths.get(key, bits)
        coded = Coded(key, x.numel(), bits, floor, width)
        weights = None if layer is None else layer.sample_weights(len(x))
        if measurement is None and key not in self.uneven and weights is None and width % 1 == 0:
            codes = Codes(x, Scheme(int(width), scheme.seed), keep, scales)
        else:
            scheme, planes, coded.sample_gain = _by_sample(x, scheme, scales, width, weights)
            codes = Codes(x, scheme, keep, scales, planes)
        probe = (self._probe and self._probe()) or partial(self._restoring, measurement)
        codes.coded, codes.probe, self._probe = coded, probe, weakref.ref(probe)
        self.tensors.append(coded)
        return codes

    def _restoring(self, measurement: Measurement | None, codes: Codes) -> Scheme:
        self._backward_ran = True
        return codes.scheme if measurement is None else measurement.restoring(codes.coded.key, codes.scheme)


def follow(node: Any, layer: Layer, coded: Coded | None, bits: float) -> None:
    """Tell a layer's owner the width of its input, and later the gradient at its output."""
    layer.given_bits = bits if coded is None else coded.bits
    if coded is not None:
        coded.readers.append(layer)
    node.register_prehook(partial(_note_gradient, layer))


def _note_gradient(layer: Layer, grads: tuple[Tensor | None, ...]) -> None:
    if (grad := grads[0]) is not None and grad.numel():
        sample = grad.detach()[: -(-len(grad) // 8)]
        layer.note_gradient(grad, torch.linalg.vector_norm(sample, dtype=torch.float32).double().square(), len(sample))


def _variance_at(bits: float) -> float:
    """Return the noise of an average width, if its rows have the two nearest whole ones."""
    whole, share = divmod(bits, 1)
    return (1 - share) / (2**whole - 1) ** 2 + share / (2 ** (whole + 1) - 1) ** 2


def _by_sample(
    x: Tensor, scheme: Scheme, scales: Scales, bits: float, weights: Tensor | None
) -> tuple[Scheme, int, Tensor]:
    """Return the scheme with a width for each sample, the sum of the groups' widths, and the gain from that.

    This measures the tensor's scales and bounds, which packing then does again.
    """
    samples, groups, layout = len(x), group_count(x.numel()), layout_for(x, scheme, scales, planes=0)
    row_groups = -(-groups // max(samples, 8))
    rows = -(-groups // row_groups)
    squares = layout.bounds(layout.pack(x, scheme, scales)).float().diff().double().square().flatten()
    costs = torch.nn.functional.pad(squares, (0, rows * row_groups - groups)).view(rows, -1).sum(1)
    if weights is not None:
        middles = ((torch.arange(rows, device="cpu") + 0.5) * (row_groups * GROUP / x.numel() * samples)).long()
        costs = costs * weights[middles.clamp(max=samples - 1)].to(costs)
    total = int(bits * rows + 1e-6)
    widths = allocate(costs, torch.ones_like(costs), total).round().int()
    gain = costs.sum() * _variance_at(total / rows) / (costs / (2**widths - 1) ** 2).sum()
    return (
        scheme._replace(widths=widths, starts=widths.cumsum(0) - widths, row_groups=row_groups),
        total * row_groups,
        gain,
    )
