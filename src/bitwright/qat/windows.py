"""The windows that one forward rounds with, and the ranges that it sees.

A forward uses the ranges from before it, and they move only when it ends. So a tensor is measured and rounded in one
pass, and a checkpointed segment replays exactly.
"""

import copy

import torch
from torch import Tensor

from ..kernels.rounding import observe
from .plan import Plan, Quantizer
from .ranges import Ranges


class Windows:
    def __init__(self, plan: Plan, ranges: Ranges, measure: bool) -> None:
        reach = ranges.reach()
        self.z = {bits: fmt.window(reach[:, 0], reach[:, 1]) for bits, fmt in plan.formats.items()}
        self.from_data = not ranges.known()  # with no ranges yet, each tensor is rounded in its own
        self.seen = torch.zeros_like(reach) if measure or self.from_data else None

    def replaying(self) -> "Windows":
        """The same windows, with nothing measured a second time."""
        twin = copy.copy(self)
        twin.from_data, twin.seen = False, None
        return twin

    def of(self, quantizer: Quantizer) -> Tensor:
        return self.z[quantizer.format.bits][quantizer.row : quantizer.row + 1]

    def measure(self, x: Tensor, quantizer: Quantizer) -> None:
        if self.seen is not None:
            observe(self.seen, quantizer.row, x)
            if self.from_data:
                self.of(quantizer).copy_(quantizer.format.window(*self.seen[quantizer.row].unbind()))

    def round(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        """Measure x and round it. The result has no gradient."""
        self.measure(x, quantizer)
        return quantizer.format.round(x, self.of(quantizer))
