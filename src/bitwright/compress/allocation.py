"""Shares a budget of bits among tensors and their samples, as ActNN does (Chen et al., 2021).

Coding at b bits adds cost / (2^b - 1)² to the gradient's variance. That is convex in b, so the best use of a budget is
to hand out bits in the order of their gain.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.packing import Scheme, group_bounds, group_count

MOST_BITS = 8
_MEMORY = 0.8  # of a tensor's cost, from step to step


def allocate(costs: Tensor, sizes: Tensor, budget: float) -> Tensor:
    """Widths from 1 to 8 whose sum, weighted by `sizes`, is the budget. At most one is not whole."""
    variances = (2 ** torch.arange(1, MOST_BITS + 1, device=costs.device) - 1).double() ** -2
    gains = (costs.double().nan_to_num(0.0, 0.0) + 1e-200)[:, None] / sizes[:, None] * -variances.diff()
    order = gains.flatten().argsort(descending=True, stable=True)
    prices = sizes[order // (MOST_BITS - 1)].double()
    bought = ((budget - sizes.sum() - prices.cumsum(0) + prices) / prices).clamp(0, 1)
    return 1 + torch.empty_like(bought).scatter_(0, order, bought).view_as(gains).sum(1)


@dataclass(eq=False)
class Account:
    """What one step learns of one tensor."""

    size: int
    noise: Tensor  # the mean squared range of its groups
    exposure: Tensor  # how strongly that noise reaches the gradients; known after backward
    is_settled: bool = False

    def watch(self, node: Any, fan: float | Tensor) -> None:
        """A squared error of 1 in the tensor adds `fan` times the squared gradient of the node's output."""
        node.register_prehook(partial(self._note, fan))

    def _note(self, fan: float | Tensor, grads: tuple[Tensor | None, ...]) -> None:
        self.is_settled = True
        if (grad := grads[0]) is not None and grad.numel():
            some = grad.detach()[: -(-len(grad) // 8)]
            energy = torch.linalg.vector_norm(some, dtype=torch.float32).double().square()
            self.exposure = self.exposure + energy * fan * (len(grad) / len(some))


class Allocator:
    """Tensors get their widths from earlier steps, whose costs reach the host without being waited for."""

    def __init__(self, bits: float) -> None:
        self.bits = bits
        self.accounts: dict[Hashable, Account] = {}
        self.strengths: dict[int, Tensor] = {}  # by node number: the summed variance of the inputs behind an output
        self.costs: dict[Hashable, float] = {}
        self.widths: dict[Hashable, float] = {}
        self.in_flight: tuple[dict[Hashable, int], Tensor, Any] | None = None

    def begin_step(self) -> None:
        accounts, self.accounts, self.strengths = self.accounts, {}, {}
        if accounts and self.in_flight is None:
            device = next(iter(accounts.values())).noise.device
            costs = torch.stack([(each.noise * each.exposure).to(device) for each in accounts.values()])
            copy, arrived = costs.to("cpu", non_blocking=costs.is_cuda), None
            if costs.is_cuda:
                arrived = torch.cuda.current_stream(device).record_event()
            self.in_flight = ({key: each.size for key, each in accounts.items()}, copy, arrived)
        if self.in_flight is not None and (self.in_flight[2] is None or self.in_flight[2].query()):
            (sizes, costs, _), self.in_flight = self.in_flight, None
            self._learn(sizes, costs)

    def _learn(self, sizes: dict[Hashable, int], costs: Tensor) -> None:
        shares = costs / costs.sum()  # which a loss scale cannot change
        if not shares.isfinite().all():  # an overflow, or a forward with no backward
            return
        self.costs = {
            key: _MEMORY * self.costs.get(key, share) + (1 - _MEMORY) * share
            for key, share in zip(sizes, shares.tolist(), strict=True)
        }
        smoothed, counts = (
            torch.tensor(list(each.values()), dtype=torch.float64, device="cpu") for each in (self.costs, sizes)
        )
        self.widths = dict(
            zip(sizes, allocate(smoothed, counts, self.bits * float(counts.sum())).tolist(), strict=True)
        )

    def plan(self, name: Hashable, flat: Tensor, samples: int, scheme: Scheme) -> tuple[Scheme, int, Account]:
        """The scheme with a width for each sample, and the sum of the groups' widths."""
        if self.accounts and next(reversed(self.accounts.values())).is_settled:  # one block holds several steps
            self.begin_step()
        key, groups = (len(self.accounts), name), group_count(len(flat))
        row_groups = -(-groups // max(samples, 8))
        rows = -(-groups // row_groups)
        squares = group_bounds(flat, scheme).float().diff().double().square().flatten()
        costs = torch.nn.functional.pad(squares, (0, rows * row_groups - groups)).view(rows, -1).sum(1)
        total = int(self.widths.get(key, self.bits) * rows + 1e-6)
        widths = allocate(costs, torch.ones_like(costs), total).round().int()
        account = self.accounts[key] = Account(len(flat), costs.sum() / groups, costs.new_zeros(()))
        return (
            scheme._replace(widths=widths, starts=widths.cumsum(0) - widths, row_groups=row_groups),
            total * row_groups,
            account,
        )
