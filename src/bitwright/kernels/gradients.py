"""The backward of `kernels.epilogue`: what stops or scales the gradient, and the bias's sums, in one pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import backend_for
from .epilogue import lookup
from .gates import STOPPED, SUMMAND_CLIPPED, unpack_gate
from .ladder import BLOCKED
from .layout import channel_sums
from .tracing import opaque


class BackwardPass(NamedTuple):
    """The way back through a pass. It has codes, a gate, or both."""

    grad: Tensor
    twin: Tensor | None  # a second gradient, to add first
    codes: Tensor | None
    gate: Tensor | None
    slopes: Tensor | None  # the gradient is multiplied by `slopes[row][code]`. Without them, a BLOCKED code is a flag
    order: list[int]  # of the axes in the pass's memory
    row: int
    slope: float  # the factor where the gradient is flagged
    axis: int  # of the sums, or -1 for none
    splits: bool  # whether the residual's gradient differs from the source's

    def empty(self) -> Tensor:
        if self.codes is not None:
            return torch.empty_like(self.codes, dtype=self.grad.dtype)
        return torch.empty_permuted(self.grad.shape, self.order, dtype=self.grad.dtype, device=self.grad.device)


def gate_gradient(back: BackwardPass) -> list[Tensor]:
    """(parts, channels) whose columns add up to the sums; the source's gradient; and if it `splits`, the residual's."""
    if torch.compiler.is_compiling():
        return summed_gate_gradient(*back)
    kernel = getattr(backend_for(back.grad), "gate_gradient", None)
    if kernel is not None and back.grad.numel() and (results := kernel(back)):
        return results
    grad, out = back.grad if back.twin is None else back.grad + back.twin, back.empty()
    flags = None if back.gate is None else unpack_gate(back.gate, out)
    stopped = None if flags is None else flags & STOPPED != 0
    if back.codes is not None and back.slopes is not None:
        grad = grad * lookup(back.codes, back.slopes, back.row, grad.dtype)
    elif back.codes is not None:
        stopped = back.codes == BLOCKED
    if stopped is not None:
        grad = torch.where(stopped, grad * back.slope if back.slope else grad.new_zeros(()), grad)
    out.copy_(grad)
    if flags is None or not back.splits:
        return [channel_sums(out, back.axis), out]
    own = out.clone().masked_fill_(flags & SUMMAND_CLIPPED != 0, 0)
    return [channel_sums(own, back.axis), own, out]


def _fake(*fields: Any) -> list[Tensor]:
    back = BackwardPass(*fields)
    return [channel_sums(back.grad, back.axis), *(back.empty() for _ in range(1 + back.splits))]


@opaque(fake=_fake, fields_of=BackwardPass)
def summed_gate_gradient(*fields: Any) -> list[Tensor]:
    """The compiler must know the results' shapes, so for it the sums come in one part."""
    sums, *grads = gate_gradient(BackwardPass(*fields))
    return [sums.sum(0, keepdim=True), *grads]


def partial_sums(grad: Tensor, axis: int) -> Tensor:
    """The sums of `gate_gradient`, where nothing stops the gradient."""
    if torch.compiler.is_compiling() or not grad.numel():
        return channel_sums(grad, axis)
    return getattr(backend_for(grad), "partial_sums", channel_sums)(grad, axis)
