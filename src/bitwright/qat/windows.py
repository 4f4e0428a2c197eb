"""The windows that one forward rounds with, and the ranges that it sees.

A forward uses the ranges from before it, and they move only when it ends. So a tensor is measured and rounded in one
pass, and a checkpointed segment replays exactly.
"""

import copy

import torch
from torch import Tensor

from ..formats.base import reach_window
from ..formats.straight_through import rounded_through
from ..kernels.rounding import observe
from .plan import Plan, Quantizer, Site
from .ranges import Ranges


class Windows:
    def __init__(self, plan: Plan, ranges: Ranges, measure: bool, fills: bool, drops: bool = True) -> None:
        """With `fills`, a tensor with no range yet is rounded in its own. `drops` allows for dropout."""
        self.gains = [(each.row, each.training_gain()) for each in plan.dropped if drops and each.training_gain() != 1]
        reach = ranges.reach(self.gains)
        self.z = {bits: reach_window(fmt, reach) for bits, fmt in plan.formats.items()}
        self.from_data, self.stretch, self.is_frozen = fills, ranges.stretch, ranges.frozen
        self.has_range = reach.any(1) if fills else None
        self.seen = torch.zeros_like(reach) if measure or self.from_data else None
        # The BatchNorm factors that checkpointed layers rounded with. The statistics move before they run again.
        self.live_scales: dict[Site, Tensor] = {}

    def measured(self) -> Tensor | None:
        """What was seen, as it would be without dropout."""
        if self.seen is None or not self.gains:
            return self.seen
        seen = self.seen.clone()
        for row, gain in self.gains:
            seen[row] /= gain
        return seen

    def replaying(self) -> "Windows":
        """The same windows, for a second run that moves no range."""
        if self.from_data:  # the segment can hold later calls of the model's parts, whose windows are not in here
            return self
        twin = copy.copy(self)
        twin.seen = None
        return twin

    def of(self, quantizer: Quantizer) -> Tensor:
        return self.z[quantizer.format.bits][quantizer.row : quantizer.row + 1]

    def measure(self, x: Tensor, quantizer: Quantizer) -> None:
        if self.seen is not None:
            observe(self.seen, quantizer.row, x)
            if self.has_range is not None:
                z, own = self.of(quantizer), reach_window(quantizer.format, self.seen[quantizer.row])
                z.copy_(z.where(self.has_range[quantizer.row], own))

    def round(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        """Measure x and round it. The result has no gradient."""
        self.measure(x, quantizer)
        return quantizer.format.round(x, self.of(quantizer))

    def round_through(self, x: Tensor, quantizer: Quantizer, measures: bool = True) -> Tensor:
        """The same with a gradient."""
        if measures:
            self.measure(x, quantizer)
        stretch = None if self.stretch is None or quantizer.sources else self.stretch[quantizer.row]
        if stretch is not None and self.is_frozen:
            stretch = stretch * 0  # it still takes part, since DDP waits for every parameter
        return rounded_through(x, quantizer.format, self.of(quantizer), stretch)
