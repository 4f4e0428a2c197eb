"""How ranges follow the batches of training."""

from typing import Literal

import torch
from torch import Tensor

from ..kernels.tracing import opaque

Policy = Literal["minmax", "average", "learned"]

# A batch can at most double a range, so that one outlier cannot wreck it. A range closes a share of the gap to each
# batch; under "minmax" it goes up at once, and so stays near the recent maximum, which is what NNIE's mapper measures.
MOST_GROWTH = 2.0
DECAY = 0.1
# An outlier can still set the first range. While that is so wide that most values round to zero, each batch halves it.
MOST_SLACK = 16.0


@opaque(fake=lambda bounds, seen, policy: torch.empty_like(bounds))
def followed_ranges(bounds: Tensor, seen: Tensor, policy: str) -> Tensor:
    """A row that saw only zeros, or nothing, stays. One without a range takes the batch's."""
    reach = bounds.abs()
    ceiling = reach.amax(1, keepdim=True) * MOST_GROWTH
    if policy == "learned":
        return reach.where(ceiling > 0, seen)
    goal = torch.where(ceiling > 0, seen.minimum(ceiling), seen)
    peak = seen.amax(1, keepdim=True)
    moved = reach.lerp(goal, DECAY)
    if policy == "average":  # which would take long to reach a much wider range
        goal = goal.where(peak > ceiling, moved.minimum(goal))
    shrunk = moved.minimum((reach / MOST_GROWTH).maximum(peak * MOST_SLACK))
    return torch.where(peak > 0, goal.maximum(shrunk), reach)
