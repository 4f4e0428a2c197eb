"""Everything between two convolutions in one pass, forward and backward. Only for 8-bit GFPQ.

    t = source + bias
    t = round(t) + residual
    t = relu(t) or leaky_relu(t)
    code = encode(t);  t = round(t), or table[code]

Each step is optional, and each result is narrowed to the tensor's type, as it would be between separate ops.
"""

from typing import Any

import torch
from torch import Tensor

from . import rounding
from .backends import backend_for
from .ladder import BLOCKED, FLUSHED, PASSED
from .layout import channel_sums
from .tracing import opaque


@opaque(fake=lambda *args: None, mutates=("out", "codes", "gate", "seen"))
def epilogue_into(
    out: Tensor,
    codes: Tensor | None,
    gate: Tensor | None,
    seen: Tensor | None,
    source: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    z: Tensor,
    tables: Tensor | None,
    axis: int,
    sum_row: int,
    out_row: int,
    table_row: int,
    measure_out: bool,
    slope: float | None,
) -> None:
    """All the large tensors are dense and share a layout. `out` may be `source` or `residual`.

    The rows pick the z, and the row of `seen` to raise, for the two roundings; -1 leaves the last one out. A `slope`
    of 0 is a ReLU, whose codes then also hold its mask. `gate` takes a mask of its own, BLOCKED or PASSED.
    """
    if not source.numel():
        return
    kernel = getattr(backend_for(source), "epilogue_into", None)
    arguments = (out, codes, gate, seen, source, bias, residual, z, tables, axis, sum_row, out_row, table_row)
    if kernel is not None and kernel(*arguments, measure_out, slope):
        return
    t = source.detach()
    if bias is not None:
        t = (t + bias.detach().reshape(-1, *[1] * (t.dim() - 1 - axis))).to(t.dtype)
    if residual is not None:
        if seen is not None:
            rounding.observe(seen, sum_row, t)
        t = rounding.round_to_ladder(t, z[sum_row], 8) + residual.detach()
    blocked = None if slope is None else t <= 0
    if blocked is not None:
        t = torch.nn.functional.leaky_relu(t, slope) if slope else t.relu()
        if gate is not None:
            gate.copy_(torch.where(blocked, BLOCKED, PASSED))
    if out_row >= 0:
        if seen is not None and measure_out:
            rounding.observe(seen, out_row, t)
        if codes is not None or tables is not None:
            made = rounding.encode(t, z[out_row], 8)
            if blocked is not None and not slope:
                made = made.masked_fill((made == BLOCKED) & ~blocked, FLUSHED)
            if codes is not None:
                codes.copy_(made)
        if tables is None:
            t = rounding.round_to_ladder(t, z[out_row], 8)
        else:
            t = lookup(made, tables, table_row, t.dtype).where(t.isfinite(), t)
    out.data.copy_(t)  # like a kernel, unseen by autograd


@opaque(fake=lambda codes, tables, row, dtype: torch.empty_like(codes, dtype=dtype))
def lookup(codes: Tensor, tables: Tensor, row: int, dtype: torch.dtype) -> Tensor:
    """tables[row][codes], for dense byte codes and contiguous float32 tables of 256 entries."""
    out = torch.empty_like(codes, dtype=dtype)
    if codes.numel():
        backend_for(codes).lookup_into(out, codes, tables, row)
    return out


def gate_gradient(
    grad: Tensor, twin: Tensor | None, codes: Tensor, slopes: Tensor | None, row: int, slope: float, axis: int
) -> tuple[Tensor, Tensor]:
    """The gradient through an activation, and (parts, channels) whose columns add up to its sums on `axis`, if not -1.

    `twin` is a second gradient to add first. The factor is `slopes[row][code]`, or else `slope` for a BLOCKED code.
    """
    if torch.compiler.is_compiling():
        return summed_gate_gradient(grad, twin, codes, slopes, row, slope, axis)
    kernel = getattr(backend_for(grad), "gate_gradient", None)
    if kernel is not None and grad.numel() and (result := kernel(grad, twin, codes, slopes, row, slope, axis)):
        return result
    out = torch.empty_like(codes, dtype=grad.dtype)
    grad = grad if twin is None else grad + twin
    if slopes is not None:
        torch.mul(grad, lookup(codes, slopes, row, grad.dtype), out=out)
    else:
        torch.where(codes == BLOCKED, grad * slope if slope else grad.new_zeros(()), grad, out=out)
    return out, channel_sums(out, axis)


def _gated_fake(
    grad: Tensor, twin: Any, codes: Tensor, slopes: Any, row: int, slope: float, axis: int
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(codes, dtype=grad.dtype), channel_sums(grad, axis)


@opaque(fake=_gated_fake)
def summed_gate_gradient(
    grad: Tensor, twin: Tensor | None, codes: Tensor, slopes: Tensor | None, row: int, slope: float, axis: int
) -> tuple[Tensor, Tensor]:
    """The compiler must know the result's shape, so for it the sums come in one part."""
    out, sums = gate_gradient(grad, twin, codes, slopes, row, slope, axis)
    return out, sums.sum(0, keepdim=True)


def partial_sums(grad: Tensor, axis: int) -> Tensor:
    """The sums of `gate_gradient`, for a layer with no activation."""
    if torch.compiler.is_compiling() or not grad.numel():
        return channel_sums(grad, axis)
    return getattr(backend_for(grad), "partial_sums", channel_sums)(grad, axis)
