"""Join the outputs of files that take one image at a time, as the model joins a batch's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..graph.inputs import call_on_copy, tensors_in
from ..graph.trace import evaluating
from .batches import explaining_bad_batches
from .prepared import runtime_of


class OutputJoiner:
    """The batch may be on any axis, as in a text reader's (T, N, C), or on none, as in a detector's priors."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.axes = model, list[int | None]()

    @torch.no_grad()
    def __call__(self, rows: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """`rows` has the outputs for each example of `inputs`, which are several."""
        if not self.axes:
            runtime = runtime_of(self.model)
            with evaluating(self.model), runtime.quantization(False), explaining_bad_batches():
                whole = tensors_in(call_on_copy(self.model, tuple(inputs), runtime.device))
            self.axes = [_batch_axis(*pair) for pair in zip(rows[0], whole, strict=False)]
        return [
            parts[0] if axis is None else torch.cat([torch.atleast_1d(y) for y in parts], axis)
            for parts, axis in zip(zip(*rows, strict=True), self.axes, strict=False)
        ]


def _batch_axis(one: Tensor, whole: Tensor) -> int | None:
    longer = (axis for axis, (a, b) in enumerate(zip(one.shape, whole.shape, strict=False)) if a != b)
    return None if one.shape == whole.shape else next(longer, 0)
