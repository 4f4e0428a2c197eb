"""Adaptive bits: shares a budget among tensors and their samples, as ActNN does (Chen et al., 2021).

Coding at b bits adds cost / (2^b - 1)² to the gradient's variance. That is convex in b, so the best use of a budget is
to hand out each bit where it removes the most variance.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ..kernels.packing import GROUP, Scheme, group_bounds, group_count
from ..torch_internals import node_number

MAX_BITS = 8
_MOMENTUM = 0.8  # of the moving average of a tensor's cost
_SAMPLE_SIZE = 1 << 20  # elements that estimate a variance
_NORM_FAN = (
    1000.0  # a rough figure, far above its effect on gamma alone, since a norm's error reaches every earlier layer
)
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
class NoiseStats:
    """One step's measurements of one tensor. Its cost is `noise * sensitivity`."""

    size: int
    noise: Tensor  # the mean squared range of its groups
    sensitivity: Tensor  # how strongly that noise reaches the gradients; known after backward
    is_norm: bool
    bits: float  # the average width that it got
    readers: list[Layer] = field(default_factory=list)


class Allocator:
    """Picks each tensor's bit width from earlier steps' costs, which reach the host without a synchronization."""

    def __init__(self, bits: float) -> None:
        self.bits = bits
        self.noise_stats: dict[Hashable, NoiseStats] = {}
        self.input_variances: dict[
            int, Tensor
        ] = {}  # by node number: the summed variance of the inputs behind an output
        self.backward_ran = False
        self.costs: dict[Hashable, float] = {}
        self.widths: dict[Hashable, float] = {}
        self.in_flight: tuple[dict[Hashable, NoiseStats], Tensor, Any] | None = None
        self.measured: dict[Hashable, NoiseStats] = {}  # the step that `costs` last took in
        self.layers: Mapping[int, Layer] = {}  # by the id of the weight
        self.shares_between_tensors = True  # if not, the widths change only in `allocate_now`

    def layer_of(self, node: Any) -> Layer | None:
        """Return the layer whose weight the node reads, perhaps transposed or cast."""
        for source, _ in node.next_functions[1:] if self.layers else ():
            while type(source).__name__ in ("TBackward0", "ToCopyBackward0"):
                source = source.next_functions[0][0]
            if hasattr(source, "variable") and (layer := self.layers.get(id(source.variable))) is not None:
                return layer
        return None

    def allocate_now(self) -> None:
        """Wait for the costs of all finished steps, and share the bits by them."""
        self._receive_costs(wait=True)
        self._end_step_if_due()
        self._receive_costs(wait=True)
        if self.measured:
            self._update_widths()

    def _end_step_if_due(self) -> None:
        """Start a new step if backward has run. A step may hold several blocks, and a block several steps."""
        if self.backward_ran or len(self.noise_stats) > _MAX_TRACKED:
            self._begin_step()

    def _begin_step(self) -> None:
        """Start copying the last step's costs to the host, and use any that have arrived."""
        noise_stats, self.noise_stats, self.input_variances = self.noise_stats, {}, {}
        self.backward_ran = False
        if noise_stats and self.in_flight is None:
            device = next(iter(noise_stats.values())).noise.device
            costs = torch.stack([(each.noise * each.sensitivity).to(device) for each in noise_stats.values()])
            copy, arrived = costs.to("cpu", non_blocking=costs.is_cuda), None
            if costs.is_cuda:
                arrived = torch.cuda.current_stream(device).record_event()
            self.in_flight = (noise_stats, copy, arrived)
        self._receive_costs(wait=False)

    def _receive_costs(self, wait: bool) -> None:
        if self.in_flight is None:
            return
        noise_stats, costs, arrived = self.in_flight
        if arrived is not None and not arrived.query():
            if not wait:
                return
            arrived.synchronize()
        self.in_flight = None
        shares = costs / costs.sum()  # normalized, so that a loss scale has no effect
        if not shares.isfinite().all():  # an overflow, or a forward with no backward
            return
        self.costs = {
            key: _MOMENTUM * self.costs.get(key, share) + (1 - _MOMENTUM) * share
            for key, share in zip(noise_stats, shares.tolist(), strict=True)
        }
        self.measured = noise_stats
        if self.shares_between_tensors:
            self._update_widths()

    def _update_widths(self) -> None:
        sizes = [(each.size, each.is_norm) for each in self.measured.values()]
        with torch.device("cpu"):
            smoothed = torch.tensor(list(self.costs.values()), dtype=torch.float64)
            counts, are_norms = torch.tensor(sizes, dtype=torch.float64).unbind(1)
            # Noise in norms compounds from layer to layer, which the costs do not show. So norms are served first.
            widths = allocate(smoothed, counts, self.bits * float(counts.sum()), are_norms * math.ceil(self.bits))
        self.widths = dict(zip(self.measured, widths.tolist(), strict=True))
        for key, stats in self.measured.items():
            for layer in stats.readers:
                layer.given_bits = self.widths[key]

    def track(
        self, node: Any, stats: NoiseStats | None, flat: Tensor, scheme: Scheme, fan: float | None, layer: Layer | None
    ) -> None:
        """Register backward hooks that measure how strongly a tensor's noise reaches the gradients.

        A squared error of 1 in the tensor adds `fan` times the squared gradient of the node's output. A norm passes
        None for `fan`.
        """
        if fan is not None:
            self.input_variances[node_number(node)] = fan * flat[:_SAMPLE_SIZE].float().var()
        if layer is not None:
            layer.given_bits = scheme.bits if stats is None else stats.bits
        if stats is None:
            if layer is not None:
                node.register_prehook(partial(self._take_gradient, None, 0.0, layer))
            return
        if layer is not None:
            stats.readers.append(layer)
        if fan is not None:
            affected: list[tuple[Any, float | Tensor]] = [
                (node, fan if scheme.factors is None else fan * scheme.factors.pow(-2).mean())
            ]
        else:
            affected = [(node, _NORM_FAN)]
            # A norm's error also reaches the previous layer's weights, since their input correlates with its own.
            if (before := node.next_functions[0][0]) is not None and node_number(before) in self.input_variances:
                affected.append((before, self.input_variances[node_number(before)]))
        for each, factor in affected:
            each.register_prehook(partial(self._take_gradient, stats, factor, layer if each is node else None))

    def _take_gradient(
        self, stats: NoiseStats | None, fan: float | Tensor, layer: Layer | None, grads: tuple[Tensor | None, ...]
    ) -> None:
        self.backward_ran = True
        if (grad := grads[0]) is not None and grad.numel():
            sample = grad.detach()[: -(-len(grad) // 8)]
            energy = torch.linalg.vector_norm(sample, dtype=torch.float32).double().square()
            if stats is not None:
                stats.sensitivity = stats.sensitivity + energy * fan * (len(grad) / len(sample))
            if layer is not None:
                layer.note_gradient(grad, energy, len(sample))

    def plan(
        self, name: Hashable, flat: Tensor, samples: int, scheme: Scheme, is_norm: bool, layer: Layer | None
    ) -> tuple[Scheme, int, NoiseStats]:
        """Return the scheme with a width for each sample, the sum of the groups' widths, and the tensor's stats."""
        self._end_step_if_due()
        key, groups = (len(self.noise_stats), name), group_count(len(flat))
        row_groups = -(-groups // max(samples, 8))
        rows = -(-groups // row_groups)
        squares = group_bounds(flat, scheme).float().diff().double().square().flatten()
        costs = torch.nn.functional.pad(squares, (0, rows * row_groups - groups)).view(rows, -1).sum(1)
        bits, weighted = (layer and layer.fixed_bits) or self.widths.get(key, self.bits), costs
        if layer is not None and (weights := layer.sample_weights(samples)) is not None:
            middles = ((torch.arange(rows, device="cpu") + 0.5) * (row_groups * GROUP / len(flat) * samples)).long()
            weighted = costs * weights[middles.clamp(max=samples - 1)].to(costs)
        total = int(bits * rows + 1e-6)
        widths = allocate(weighted, torch.ones_like(costs), total).round().int()
        stats = self.noise_stats[key] = NoiseStats(len(flat), costs.sum() / groups, costs.new_zeros(()), is_norm, bits)
        return (
            scheme._replace(widths=widths, starts=widths.cumsum(0) - widths, row_groups=row_groups),
            total * row_groups,
            stats,
        )
