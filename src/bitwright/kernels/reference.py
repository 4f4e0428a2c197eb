"""GFPQ in plain torch and float64. This is the specification: the other back ends must equal it bit for bit.

z = clamp(floor(S log2 m) - T, -L, L)       m is the largest magnitude, or 1e-6 if that is 0
t = S log2|x| - z
x > 0:  0 if t <= -S,     else  float32(2^((clamp(round(t), 0, T) + z) / S))
x < 0:  0 if t <= 1 - S,  else -float32(2^((clamp(round(t), 1, T) + z) / S))
"""

import torch
from torch import Tensor

from .ladder import Ladder
from .layout import pieces


def window(peak: Tensor, ladder: Ladder) -> Tensor:
    """z for each largest magnitude in `peak`."""
    wide = as_double(peak)
    rung = (_log2(wide.masked_fill(wide == 0, 1e-6)) * ladder.steps).floor()
    return (rung - ladder.top).clamp(-ladder.limit, ladder.limit).to(peak.device, torch.int32)


def round_into(out: Tensor, x: Tensor, z: Tensor, ladder: Ladder) -> None:
    for target, source in pieces(z.numel(), out, x):
        levels = _levels(_codes(source, z, ladder), z, ladder).to(x.device, x.dtype)
        target.copy_(levels.where(source.isfinite(), source))


def encode_into(codes: Tensor, x: Tensor, z: Tensor, ladder: Ladder) -> None:
    for target, source in pieces(z.numel(), codes, x):
        target.copy_(_codes(source, z, ladder))


def decode_into(out: Tensor, codes: Tensor, z: Tensor, ladder: Ladder) -> None:
    for target, source in pieces(z.numel(), out, codes):
        target.copy_(_levels(source, z, ladder))


def lookup_into(out: Tensor, codes: Tensor, tables: Tensor, row: int) -> None:
    for target, source in pieces(1, out, codes):
        target.copy_(tables[row][source.int()])


def observe(reach: Tensor, row: int, x: Tensor) -> None:
    for (piece,) in pieces(1, x):
        low, high = piece.nan_to_num(0.0, 0.0, 0.0).aminmax()
        seen = torch.stack([-low, high]).to(reach.dtype).clamp(0, torch.finfo(reach.dtype).max)
        reach[row] = torch.maximum(reach[row], seen)


def as_double(x: Tensor) -> Tensor:
    return (x.cpu() if x.device.type == "mps" else x).double()  # Apple's GPUs have no float64


def _log2(x: Tensor) -> Tensor:
    """Exact for powers of two, which CUDA's own is not: it gives less than 3 for 8."""
    mantissa, exponent = x.frexp()
    return (2 * mantissa).log2() + (exponent - 1)


def _codes(x: Tensor, z: Tensor, ladder: Ladder) -> Tensor:
    wide = as_double(x)
    negative = (wide < 0).int()
    t = ladder.steps * _log2(wide.abs()) - as_double(z).reshape(-1, 1)
    code = torch.maximum(t.round(), negative).clamp(max=ladder.top) + negative * ladder.sign
    return code.where(t > negative - ladder.steps, ladder.sign).int()  # NaN compares false, so it takes zero's code


def _levels(codes: Tensor, z: Tensor, ladder: Ladder) -> Tensor:
    wide = as_double(codes)
    size = torch.exp2((wide % ladder.sign + as_double(z).reshape(-1, 1)) / ladder.steps).float()
    return size.where(wide < ladder.sign, -size).masked_fill(wide == ladder.sign, 0.0)
