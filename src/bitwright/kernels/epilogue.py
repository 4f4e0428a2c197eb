"""Everything between two convolutions in one pass, for formats of up to 8 bits.

    t = source + bias
    t = round(t) + residual
    t = min(relu(t), ceiling) or leaky_relu(t)
    code = encode(t);  t = round(t), or table[code]

Each step is optional, and each result is narrowed to the tensor's type, as it would be between separate ops.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import affine, rounding
from .backends import backend_for
from .gates import STOPPED, SUMMAND_CLIPPED, pack_gate
from .ladder import BLOCKED, FLUSHED
from .tracing import opaque


class Pass(NamedTuple):
    """All the large tensors are dense and share a layout."""

    out: Tensor  # may be `source` or `residual`
    codes: Tensor | None  # in GFPQ, after a ReLU, they also hold its mask
    gate: Tensor | None  # as in `kernels.gates`
    seen: Tensor | None
    source: Tensor
    bias: Tensor | None
    residual: Tensor | None
    z: Tensor  # GFPQ's windows, or affine grids
    tables: Tensor | None
    axis: int  # of the bias
    # The rows pick the z, and the row of `seen` to raise, for the two roundings. -1 leaves the last one out.
    sum_row: int
    out_row: int
    table_row: int
    measure_out: bool
    slope: float | None  # 0 is a ReLU
    ceiling: float | None  # of a ReLU


@opaque(fake=lambda *args: None, mutates=("out", "codes", "gate", "seen"), fields_of=Pass)
def epilogue_into(*fields: Any) -> None:
    """Takes the fields of a `Pass`."""
    step = Pass(*fields)
    if step.source.numel():
        kernel = getattr(backend_for(step.source), "epilogue_into", None)
        if kernel is None or not kernel(step):
            _in_steps(step)


def _in_steps(step: Pass) -> None:
    t, flags = step.source.detach(), torch.zeros_like(step.source, dtype=torch.uint8)
    if step.bias is not None:
        t = (t + step.bias.detach().reshape(-1, *[1] * (t.dim() - 1 - step.axis))).to(t.dtype)
    if step.residual is not None:
        if step.seen is not None:
            rounding.observe(step.seen, step.sum_row, t)
        t = _rounded(t, step.z[step.sum_row], flags, SUMMAND_CLIPPED) + step.residual.detach()
    if step.slope is not None:
        stopped = t <= 0 if step.ceiling is None else (t <= 0) | (t >= step.ceiling)
        flags |= stopped.to(torch.uint8) * STOPPED
        t = torch.nn.functional.leaky_relu(t, step.slope) if step.slope else t.clamp(0, step.ceiling)
    if step.out_row >= 0:
        z = step.z[step.out_row]
        if step.seen is not None and step.measure_out:
            rounding.observe(step.seen, step.out_row, t)
        if step.codes is not None or step.tables is not None:
            codes = affine.encode_on_grid(t, z) if z.is_floating_point() else rounding.encode(t, z, 8)
            if step.slope == 0 and not z.is_floating_point():
                codes = codes.masked_fill((codes == BLOCKED) & ~stopped, FLUSHED)
            if step.codes is not None:
                step.codes.copy_(codes)
        t = _rounded(t, z, flags, STOPPED)
        if step.tables is not None:
            t = lookup(codes, step.tables, step.table_row, t.dtype).where(t.isfinite(), t)
    if step.gate is not None:
        pack_gate(step.gate, flags)
    step.out.data.copy_(t)  # like a kernel, unseen by autograd


def _rounded(t: Tensor, z: Tensor, flags: Tensor, flag: int) -> Tensor:
    if not z.is_floating_point():
        return rounding.round_to_ladder(t, z, 8)
    levels, passes = affine.round_and_mask(t, z)
    flags |= (~passes).to(torch.uint8) * flag
    return levels


@opaque(fake=lambda codes, tables, row, dtype: torch.empty_like(codes, dtype=dtype))
def lookup(codes: Tensor, tables: Tensor, row: int, dtype: torch.dtype) -> Tensor:
    """tables[row][codes], for dense byte codes and contiguous float32 tables of 256 entries."""
    out = torch.empty_like(codes, dtype=dtype)
    if codes.numel():
        backend_for(codes).lookup_into(out, codes, tables, row)
    return out
