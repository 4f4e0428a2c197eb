"""GFPQ rounding and coding, and measuring, on any device.

Nothing here is differentiable, and nothing waits for a GPU. `z` is int32 with one entry a row. x is read as (rows, -1).
"""

import torch
from torch import Tensor

from . import reference
from .backends import backend_for
from .ladder import LADDERS
from .layout import by_rows, dense
from .tracing import opaque


def _code_type(bits: int) -> torch.dtype:
    return torch.uint8 if bits == 8 else torch.int16


def _laid_out(x: Tensor, z: Tensor) -> Tensor:
    return by_rows(x, z.numel())


@opaque(fake=lambda peak, bits: peak.new_empty(peak.shape, dtype=torch.int32))
def window(peak: Tensor, bits: int) -> Tensor:
    """z for each largest magnitude in `peak`."""
    kernel = getattr(backend_for(peak), "window", None) if peak.dtype == torch.float32 and peak.numel() else None
    return (kernel or reference.window)(peak.contiguous(), LADDERS[bits])


@opaque(fake=lambda x, z, bits: torch.empty_like(_laid_out(x, z)))
def round_to_ladder(x: Tensor, z: Tensor, bits: int) -> Tensor:
    """Each value's nearest level. NaN and infinity pass through."""
    x = _laid_out(x, z)
    out = torch.empty_like(x)
    if x.numel():
        backend_for(x).round_into(out, x, z, LADDERS[bits])
    return out


@opaque(fake=lambda x, z, bits: torch.empty_like(_laid_out(x, z), dtype=_code_type(bits)))
def encode(x: Tensor, z: Tensor, bits: int) -> Tensor:
    """Each value's code. NaN takes zero's code and infinity the top one."""
    x = _laid_out(x, z)
    codes = torch.empty_like(x, dtype=_code_type(bits))
    if x.numel():
        backend_for(x).encode_into(codes, x, z, LADDERS[bits])
    return codes


@opaque(fake=lambda codes, z, bits, dtype: torch.empty_like(_laid_out(codes, z), dtype=dtype))
def decode(codes: Tensor, z: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Each code's level."""
    codes = _laid_out(codes, z)
    out = torch.empty_like(codes, dtype=dtype)
    if codes.numel():
        backend_for(codes).decode_into(out, codes, z, LADDERS[bits])
    return out


@opaque(fake=lambda reach, row, x: None, mutates=("reach",))
def observe(reach: Tensor, row: int, x: Tensor) -> None:
    """Raise `reach[row]` to how far the finite values of x go below and above zero. `reach` is float32 (n, 2)."""
    if x.numel():
        backend_for(x).observe(reach, row, dense(x))
