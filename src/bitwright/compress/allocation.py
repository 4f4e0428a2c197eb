"""Shares a budget of bits among tensors and their samples, as ActNN does (Chen et al., 2021).

Coding at b bits adds cost / (2^b - 1)² to the gradient's variance. That is convex in b, so the best use of a budget is
to hand out bits in the order of their gain.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.packing import Scheme, group_bounds, group_count
from ..torch_internals import node_number

MOST_BITS = 8
_MEMORY = 0.8  # of a tensor's cost, from step to step
_SAMPLE = 1 << 20
_NORM_FAN = 1000.0  # a rough figure, far more than for its gain alone, since its error reaches every earlier layer
_MOST_ACCOUNTS = 1 << 13  # ends a step whose backward never comes


def allocate(costs: Tensor, sizes: Tensor, budget: float, favoured: Tensor | None = None) -> Tensor:
    """Widths from 1 to 8 whose sum, weighted by `sizes`, is the budget. At most one is not whole.

    Each is first brought up to its entry in `favoured`, as far as the budget goes.
    """
    variances = (2 ** torch.arange(1, MOST_BITS + 1, device=costs.device) - 1).double() ** -2
    gains = (costs.double().nan_to_num(0.0, 0.0) + 1e-200)[:, None] / sizes[:, None] * -variances.diff()
    if favoured is not None:
        gains = gains.where(torch.arange(2, MOST_BITS + 1) > favoured[:, None], 1e100 * -variances.diff())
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
    is_norm: bool


class Allocator:
    """Tensors get their widths from earlier steps, whose costs reach the host without being waited for."""

    def __init__(self, bits: float) -> None:
        self.bits = bits
        self.accounts: dict[Hashable, Account] = {}
        self.strengths: dict[int, Tensor] = {}  # by node number: the summed variance of the inputs behind an output
        self.has_met_backward = False
        self.costs: dict[Hashable, float] = {}
        self.widths: dict[Hashable, float] = {}
        self.in_flight: tuple[dict[Hashable, tuple[int, bool]], Tensor, Any] | None = None

    def _catch_up(self) -> None:
        """A step may hold several blocks, and a block several steps. It is over once backward has been through it."""
        if self.has_met_backward or len(self.accounts) > _MOST_ACCOUNTS:
            self._begin_step()

    def _begin_step(self) -> None:
        accounts, self.accounts, self.strengths = self.accounts, {}, {}
        self.has_met_backward = False
        if accounts and self.in_flight is None:
            device = next(iter(accounts.values())).noise.device
            costs = torch.stack([(each.noise * each.exposure).to(device) for each in accounts.values()])
            copy, arrived = costs.to("cpu", non_blocking=costs.is_cuda), None
            if costs.is_cuda:
                arrived = torch.cuda.current_stream(device).record_event()
            self.in_flight = ({key: (each.size, each.is_norm) for key, each in accounts.items()}, copy, arrived)
        if self.in_flight is not None and (self.in_flight[2] is None or self.in_flight[2].query()):
            (sizes, costs, _), self.in_flight = self.in_flight, None
            self._learn(sizes, costs)

    def _learn(self, sizes: dict[Hashable, tuple[int, bool]], costs: Tensor) -> None:
        shares = costs / costs.sum()  # which a loss scale cannot change
        if not shares.isfinite().all():  # an overflow, or a forward with no backward
            return
        self.costs = {
            key: _MEMORY * self.costs.get(key, share) + (1 - _MEMORY) * share
            for key, share in zip(sizes, shares.tolist(), strict=True)
        }
        with torch.device("cpu"):
            smoothed = torch.tensor(list(self.costs.values()), dtype=torch.float64)
            counts, are_norms = torch.tensor(list(sizes.values()), dtype=torch.float64).unbind(1)
            # Noise in norms compounds from layer to layer, which the costs do not show. So they never fall short.
            widths = allocate(smoothed, counts, self.bits * float(counts.sum()), are_norms * math.ceil(self.bits))
        self.widths = dict(zip(sizes, widths.tolist(), strict=True))

    def watch(self, node: Any, account: Account | None, flat: Tensor, scheme: Scheme, fan: float | None) -> None:
        """A squared error of 1 in the tensor adds `fan` times the squared gradient of the node's output.

        A norm has no `fan`.
        """
        if fan is not None:
            self.strengths[node_number(node)] = fan * flat[:_SAMPLE].float().var()
        if account is None:
            return
        if fan is not None:
            exposed: list[tuple[Any, float | Tensor]] = [
                (node, fan if scheme.factors is None else fan * scheme.factors.pow(-2).mean())
            ]
        else:
            exposed = [(node, _NORM_FAN)]
            # Its error also goes into the weights before it, through what their input shares with its own.
            if (layer := node.next_functions[0][0]) is not None and node_number(layer) in self.strengths:
                exposed.append((layer, self.strengths[node_number(layer)]))
        for each, factor in exposed:
            each.register_prehook(partial(self._note, account, factor))

    def _note(self, account: Account, fan: float | Tensor, grads: tuple[Tensor | None, ...]) -> None:
        self.has_met_backward = True
        if (grad := grads[0]) is not None and grad.numel():
            some = grad.detach()[: -(-len(grad) // 8)]
            energy = torch.linalg.vector_norm(some, dtype=torch.float32).double().square()
            account.exposure = account.exposure + energy * fan * (len(grad) / len(some))

    def plan(
        self, name: Hashable, flat: Tensor, samples: int, scheme: Scheme, is_norm: bool
    ) -> tuple[Scheme, int, Account]:
        """The scheme with a width for each sample, and the sum of the groups' widths."""
        self._catch_up()
        key, groups = (len(self.accounts), name), group_count(len(flat))
        row_groups = -(-groups // max(samples, 8))
        rows = -(-groups // row_groups)
        squares = group_bounds(flat, scheme).float().diff().double().square().flatten()
        costs = torch.nn.functional.pad(squares, (0, rows * row_groups - groups)).view(rows, -1).sum(1)
        total = int(self.widths.get(key, self.bits) * rows + 1e-6)
        widths = allocate(costs, torch.ones_like(costs), total).round().int()
        account = self.accounts[key] = Account(len(flat), costs.sum() / groups, costs.new_zeros(()), is_norm)
        return (
            scheme._replace(widths=widths, starts=widths.cumsum(0) - widths, row_groups=row_groups),
            total * row_groups,
            account,
        )
