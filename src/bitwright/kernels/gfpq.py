"""GFPQ, NNIE's logarithmic format. Every level is ±2^(n / S) for an integer exponent n, and z is the lowest n in use.

    z = clamp(floor(S log2 m) - T, -L, L)       m is the largest magnitude, or 1e-6 if that is 0
    t = S log2|x| - z
    x > 0:  0 if t <= -S,     else  float32(2^((clamp(round(t), 0, T) + z) / S))
    x < 0:  0 if t <= 1 - S,  else -float32(2^((clamp(round(t), 1, T) + z) / S))

S, T and L are a `GFPQSpec`'s `steps`, `top` and `limit`. `z` is int32 with one entry per row; x is read as (rows, -1).
The float64 code in this file is the specification: the other back ends must equal it bit for bit. Nothing here is
differentiable, and nothing synchronizes with the GPU.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .backends import as_double, backend_for, opaque
from .strides import by_rows, pieces


class GFPQSpec(NamedTuple):
    """The constants of GFPQ at one bit width."""

    steps: int  # levels per octave
    top: int  # the highest code
    limit: int  # the largest |z|
    sign: int  # the bit that marks a negative code; alone, it stands for zero


GFPQ_SPECS = {8: GFPQSpec(16, 127, 511, 0x80), 16: GFPQSpec(128, 1407, 4095, 0x800)}

# A ReLU's output has no negative codes, so one of them is free to tell its two kinds of zero apart. An input that was
# not positive blocks the gradient. A small positive one that was flushed to zero lets it through.
BLOCKED, FLUSHED = 0x80, 0x81

# With a z for each channel, none has a range under this share of its group's. A bias counts in its channel's smallest
# level, and beside the tiny weights of a dead channel it would not fit in 32 bits.
MIN_CHANNEL_SHARE = 2.0**-8

# Rows of `octave`.
THRESHOLD, LEVEL, FLOOR = range(3)


@cache
def octave(steps: int) -> NDArray[np.int32]:
    """Return float32 bit patterns, (3, steps), for the levels in [1, 2). Other octaves differ only in the exponent.

    THRESHOLD[k] is the smallest float32 that rounds to level k + 1, LEVEL[k] the float32 nearest to level k, and
    FLOOR[k] the largest float32 not above it. Comparing bit patterns with these matches the float64 formula exactly.
    """
    exact = np.exp2(np.arange(steps) / steps)
    halfway = np.exp2((np.arange(steps) + 0.5) / steps)
    levels, thresholds = exact.astype(np.float32), halfway.astype(np.float32)
    return np.stack(
        [
            thresholds.view(np.int32) + (thresholds < halfway),
            levels.view(np.int32),
            levels.view(np.int32) - (levels > exact),
        ]
    )


def _code_dtype(bits: int) -> torch.dtype:
    return torch.uint8 if bits == 8 else torch.int16


def _by_rows(x: Tensor, z: Tensor) -> Tensor:
    return by_rows(x, z.numel())


@opaque(fake=lambda peak, bits: peak.new_empty(peak.shape, dtype=torch.int32))
def gfpq_z(peak: Tensor, bits: int) -> Tensor:
    """Return z for each largest magnitude in `peak`."""
    kernel = getattr(backend_for(peak), "gfpq_z", None) if peak.dtype == torch.float32 and peak.numel() else None
    return (kernel or _z)(peak.contiguous(), GFPQ_SPECS[bits])


def gfpq_channel_z(peaks: Tensor, widest: Tensor, min_share: Tensor | float, bits: int) -> Tensor:
    """Return z for channels with these largest magnitudes, in groups whose largest is `widest`.

    A tensor's top level lies under its largest value, which so always rounds down. A channel's is the nearest level.
    """
    half_a_step = 2 ** (0.5 / GFPQ_SPECS[bits].steps)
    return gfpq_z((peaks * half_a_step).maximum(widest * min_share).minimum(widest), bits)


@opaque(fake=lambda x, z, bits: torch.empty_like(_by_rows(x, z)))
def gfpq_round(x: Tensor, z: Tensor, bits: int) -> Tensor:
    """Round each value to its nearest level. NaN and infinity pass through."""
    x = _by_rows(x, z)
    out = torch.empty_like(x)
    if x.numel():
        getattr(backend_for(x), "gfpq_round_into", _round_into)(out, x, z, GFPQ_SPECS[bits])
    return out


@opaque(fake=lambda x, z, bits: torch.empty_like(_by_rows(x, z), dtype=_code_dtype(bits)))
def gfpq_encode(x: Tensor, z: Tensor, bits: int) -> Tensor:
    """Return each value's code. NaN takes zero's code and infinity the top one."""
    x = _by_rows(x, z)
    codes = torch.empty_like(x, dtype=_code_dtype(bits))
    if x.numel():
        getattr(backend_for(x), "gfpq_encode_into", _encode_into)(codes, x, z, GFPQ_SPECS[bits])
    return codes


@opaque(fake=lambda codes, z, bits, dtype: torch.empty_like(_by_rows(codes, z), dtype=dtype))
def gfpq_decode(codes: Tensor, z: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Return each code's level."""
    codes = _by_rows(codes, z)
    out = torch.empty_like(codes, dtype=dtype)
    if codes.numel():
        getattr(backend_for(codes), "gfpq_decode_into", reference_decode_into)(out, codes, z, GFPQ_SPECS[bits])
    return out


def _z(peak: Tensor, spec: GFPQSpec) -> Tensor:
    wide = as_double(peak)
    exponent = (_log2(wide.masked_fill(wide == 0, 1e-6)) * spec.steps).floor()
    return (exponent - spec.top).clamp(-spec.limit, spec.limit).to(peak.device, torch.int32)


def _round_into(out: Tensor, x: Tensor, z: Tensor, spec: GFPQSpec) -> None:
    for target, source in pieces(z.numel(), out, x):
        levels = _levels(_codes(source, z, spec), z, spec).to(x.device, x.dtype)
        target.copy_(levels.where(source.isfinite(), source))


def _encode_into(codes: Tensor, x: Tensor, z: Tensor, spec: GFPQSpec) -> None:
    for target, source in pieces(z.numel(), codes, x):
        target.copy_(_codes(source, z, spec))


def reference_decode_into(out: Tensor, codes: Tensor, z: Tensor, spec: GFPQSpec) -> None:
    """Decode in plain torch. The CPU back end builds its look-up tables with this."""
    for target, source in pieces(z.numel(), out, codes):
        target.copy_(_levels(source, z, spec))


def _log2(x: Tensor) -> Tensor:
    """Return log2(x), exactly for powers of two. CUDA's own log2 gives less than 3 for 8."""
    mantissa, exponent = x.frexp()
    return (2 * mantissa).log2() + (exponent - 1)


def _codes(x: Tensor, z: Tensor, spec: GFPQSpec) -> Tensor:
    wide = as_double(x)
    negative = (wide < 0).int()
    t = spec.steps * _log2(wide.abs()) - as_double(z).reshape(-1, 1)
    code = torch.maximum(t.round(), negative).clamp(max=spec.top) + negative * spec.sign
    return code.where(t > negative - spec.steps, spec.sign).int()  # NaN compares false, so it takes zero's code


def _levels(codes: Tensor, z: Tensor, spec: GFPQSpec) -> Tensor:
    wide = as_double(codes)
    size = torch.exp2((wide % spec.sign + as_double(z).reshape(-1, 1)) / spec.steps).float()
    return size.where(wide < spec.sign, -size).masked_fill(wide == spec.sign, 0.0)
