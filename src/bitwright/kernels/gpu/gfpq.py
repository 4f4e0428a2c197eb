"""GFPQ on the GPU.

A length is passed as a count of V-element runs, which tells the compiler that wide loads are safe.
"""

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import gfpq
from ..constants import on_device
from ..gfpq import GFPQSpec
from .common import HAS_PTX, INFINITY, ROUNDER, ROUNDER_BITS, cdiv, narrow, row_block, vector_width
from .launch import INTERPRETED, Kernel, Launch, launch_cache

THRESHOLD, LEVEL, FLOOR = (tl.constexpr(row) for row in (gfpq.THRESHOLD, gfpq.LEVEL, gfpq.FLOOR))
BLOCKED, FLUSHED = tl.constexpr(gfpq.BLOCKED), tl.constexpr(gfpq.FLUSHED)
# Elements and warps of a program, by element size. The interpreter pays for each program, not each element.
TILES = {2: (4096, 8), 4: (1024, 4), 8: (512, 4)} if not INTERPRETED else dict.fromkeys((2, 4, 8), (1 << 14, 4))


@cache
def octave_on(device: torch.device, steps: int) -> Tensor:
    """Return `gfpq.octave` on a device, lowered so that entry + exponent * 2^23 / steps holds for any exponent."""
    lowered = gfpq.octave(steps) - np.arange(steps, dtype=np.int32) * ((1 << 23) // steps)
    return on_device(torch.from_numpy(lowered), device)


@triton.jit
def exponent_bits(octave, ROW: tl.constexpr, exponent, STEPS: tl.constexpr):
    """Return the entry of `octave[ROW]` for any exponent, as a float32 bit pattern."""
    return tl.load(octave + ROW * STEPS + (exponent & (STEPS - 1))) + exponent * (0x800000 // STEPS)


@triton.jit
def exponent_value(octave, ROW: tl.constexpr, exponent, STEPS: tl.constexpr):
    return exponent_bits(octave, ROW, exponent, STEPS).to(tl.float32, bitcast=True)


@triton.jit
def rough_log2(x):
    if HAS_PTX:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return tl.log2(x)


@triton.jit
def nearest(x, z, octave, STEPS: tl.constexpr, TOP: tl.constexpr, COARSE: tl.constexpr, SIGNED: tl.constexpr):
    """Round float32 x. Return its level's magnitude, the level's exponent, and whether x is not flushed to zero.

    COARSE promises 8-bit GFPQ, with x and the level both in a 16-bit type. No such value is close enough to a
    threshold for the hardware's approximate log2 and exp2 to misplace it, so no table is read. Without SIGNED, x is
    never negative.
    """
    bottom = exponent_value(octave, LEVEL, z, STEPS)
    kept = x > exponent_value(octave, FLOOR, z - STEPS, STEPS)
    if SIGNED:
        bottom = tl.where(x < 0, exponent_value(octave, LEVEL, z + 1, STEPS), bottom)
        kept |= x < -exponent_value(octave, FLOOR, z + 1 - STEPS, STEPS)
    size = tl.minimum(tl.maximum(tl.abs(x), bottom), exponent_value(octave, LEVEL, z + TOP, STEPS))
    if COARSE:
        shifted = tl.fma(rough_log2(size), STEPS * 1.0, ROUNDER)
        exponent = shifted.to(tl.int32, bitcast=True) - ROUNDER_BITS
        level = tl.exp2(tl.fma(shifted, 1.0 / STEPS, -ROUNDER / STEPS))
    else:
        # The exponent is `below` or the next one, and one exact comparison tells which.
        below = (tl.fma(rough_log2(size), STEPS * 1.0, -0.5) + ROUNDER).to(tl.int32, bitcast=True) - ROUNDER_BITS
        exponent = below + (size.to(tl.int32, bitcast=True) >= exponent_bits(octave, THRESHOLD, below, STEPS)).to(
            tl.int32
        )
        level = exponent_value(octave, LEVEL, exponent, STEPS)
    return level, exponent, kept


@triton.jit
def nearest_double(x, z, octave, STEPS: tl.constexpr, TOP: tl.constexpr):
    """Do what `nearest` does for float64, by the specification's formula."""
    negative = (x < 0).to(tl.int32)
    t = STEPS * tl.log2(tl.abs(x)) - z
    kept = tl.abs(x) > tl.exp2((z + negative - STEPS).to(tl.float64) / STEPS)  # log2 is not exact for powers of two
    exponent = z + tl.maximum(tl.floor(tl.where(kept, tl.minimum(t, TOP), 0.0) + 0.5).to(tl.int32), negative)
    return exponent_value(octave, LEVEL, exponent, STEPS), exponent, kept


@triton.jit
def signed_level(x, level, kept):
    """Give the level x's sign, or flush it to zero. NaN and infinity pass through."""
    sign = x.to(tl.float32).to(tl.uint32, bitcast=True) & 0x80000000
    signed = (level.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(x) < INFINITY, tl.where(kept, signed, 0.0), x)


@triton.jit
def signed_code(x, code, kept, SIGN: tl.constexpr):
    return tl.where(kept, tl.where(x < 0, code + SIGN, code), SIGN)


@Kernel
def _quantize(
    out,
    source,
    zs,
    octave,
    runs: tl.int64,
    per_row: tl.int64,
    STEPS: tl.constexpr,
    TOP: tl.constexpr,
    SIGN: tl.constexpr,
    ROWS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write levels to a floating `out`, and codes to an integer one."""
    row, offsets, inside = row_block(runs, per_row, ROWS, V, BLOCK)
    x = tl.load(source + offsets, inside, other=0.0)
    z = tl.load(zs + row)
    if x.dtype == tl.float64:
        level, exponent, kept = nearest_double(x, z, octave, STEPS, TOP)
    else:
        coarse: tl.constexpr = STEPS == 16 and x.dtype != tl.float32
        x = x.to(tl.float32)
        level, exponent, kept = nearest(x, z, octave, STEPS, TOP, coarse, True)
    if out.dtype.element_ty.is_floating():
        tl.store(out + offsets, narrow(signed_level(x, level, kept), out.dtype.element_ty), inside)
    else:
        tl.store(out + offsets, signed_code(x, exponent - z, kept, SIGN), inside)


@Kernel
def _decode(
    out,
    source,
    zs,
    octave,
    runs: tl.int64,
    per_row: tl.int64,
    STEPS: tl.constexpr,
    TOP: tl.constexpr,
    SIGN: tl.constexpr,
    ROWS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, offsets, inside = row_block(runs, per_row, ROWS, V, BLOCK)
    code = tl.load(source + offsets, inside, other=0).to(tl.int32)
    level = exponent_value(octave, LEVEL, (code & (SIGN - 1)) + tl.load(zs + row), STEPS)
    level = tl.where(code == SIGN, 0.0, tl.where(code > SIGN, -level, level))
    tl.store(out + offsets, narrow(level, out.dtype.element_ty), inside)


@launch_cache
def _row_launch(
    kernel: Kernel, count: int, rows: int, spec: GFPQSpec, device: torch.device, *types: torch.dtype
) -> Launch:
    width = count // rows
    block, warps = TILES[max(2, *(each.itemsize for each in types))]
    v, per_row = vector_width(width), cdiv(width, block)
    return Launch(
        kernel,
        per_row * rows,
        width // v,
        per_row,
        spec.steps,
        spec.top,
        spec.sign,
        rows > 1,
        v,
        block,
        warps=warps,
    )


def _by_rows(kernel: Kernel, out: Tensor, source: Tensor, z: Tensor, spec: GFPQSpec) -> None:
    launch = _row_launch(kernel, source.numel(), z.numel(), spec, source.device, source.dtype, out.dtype)
    launch(out, source, z.contiguous(), octave_on(source.device, spec.steps))


def gfpq_round_into(out: Tensor, x: Tensor, z: Tensor, spec: GFPQSpec) -> None:
    _by_rows(_quantize, out, x, z, spec)


gfpq_encode_into = gfpq_round_into


def gfpq_decode_into(out: Tensor, codes: Tensor, z: Tensor, spec: GFPQSpec) -> None:
    _by_rows(_decode, out, codes, z, spec)


@Kernel
def _z(out, peaks, octave, count: tl.int64, STEPS: tl.constexpr, TOP: tl.constexpr, LIMIT: tl.constexpr):
    offsets = tl.program_id(0) * 128 + tl.arange(0, 128)
    peak = tl.load(peaks + offsets, offsets < count, other=1.0)
    peak = tl.minimum(tl.maximum(tl.where(peak == 0, 1e-6, peak), 2.0**-60), 2.0**60)  # z is at its limit long before
    near = tl.floor(STEPS * rough_log2(peak) + 0.5).to(tl.int32)
    under = exponent_value(octave, FLOOR, near, STEPS)  # only powers of two are exact in float32
    exponent = near - tl.where(near & (STEPS - 1) == 0, peak < under, peak <= under).to(tl.int32)
    tl.store(out + offsets, tl.minimum(tl.maximum(exponent - TOP, -LIMIT), LIMIT), offsets < count)


@launch_cache
def _z_launch(count: int, spec: GFPQSpec, device: torch.device) -> Launch:
    return Launch(_z, cdiv(count, 128), count, spec.steps, spec.top, spec.limit)


def gfpq_z(peak: Tensor, spec: GFPQSpec) -> Tensor:
    out = torch.empty_like(peak, dtype=torch.int32)
    _z_launch(peak.numel(), spec, peak.device)(out, peak, octave_on(peak.device, spec.steps))
    return out
