"""The epilogue's backward: masks or scales the gradient, and sums it for the bias, in one pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import backend_for, opaque
from .epilogue import STOPPED, SUMMAND_CLIPPED, lookup, unpack_gate
from .gfpq import BLOCKED
from .strides import channel_sums


class BackwardPass(NamedTuple):
    """The arguments of `gate_gradient`. At least one of `codes` and `gate` is set."""

    grad: Tensor
    twin: Tensor | None  # a second gradient, to add first
    codes: Tensor | None
    gate: Tensor | None
    slopes: Tensor | None  # the gradient is multiplied by `slopes[row][code]`; if None, BLOCKED codes flag it
    order: list[int]  # the forward's axes in memory order
    row: int
    slope: float  # the factor where the gradient is flagged
    axis: int  # the bias's axis, or -1 for no sums
    splits: bool  # whether the residual's gradient differs from the source's

    def empty(self) -> Tensor:
        """Allocate a gradient with the forward's strides."""
        if self.codes is not None:
            return torch.empty_like(self.codes, dtype=self.grad.dtype)
        return torch.empty_permuted(self.grad.shape, self.order, dtype=self.grad.dtype, device=self.grad.device)


def gate_gradient(back: BackwardPass) -> list[Tensor]:
    """Return the bias gradient's partial sums, the source's gradient and, if `splits`, the residual's.

    The partial sums are (parts, channels), and add up over the parts.
    """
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
    """Run `gate_gradient` with the sums in one part, since the compiler must know the results' shapes."""
    sums, *grads = gate_gradient(BackwardPass(*fields))
    return [sums.sum(0, keepdim=True), *grads]


def partial_sums(grad: Tensor, axis: int) -> Tensor:
    """Return the partial sums of `gate_gradient` for a gradient that needs no mask."""
    if torch.compiler.is_compiling() or not grad.numel():
        return channel_sums(grad, axis)
    return getattr(backend_for(grad), "partial_sums", channel_sums)(grad, axis)
