"""Helpers on a block of values, GFPQ's among them, inlined into the kernels."""

import torch
import triton
import triton.language as tl

from .. import gates, ladder
from .launch import INTERPRETED

THRESHOLD, LEVEL, FLOOR = (tl.constexpr(row) for row in (ladder.THRESHOLD, ladder.LEVEL, ladder.FLOOR))
BLOCKED, FLUSHED = tl.constexpr(ladder.BLOCKED), tl.constexpr(ladder.FLUSHED)
STOPPED, SUMMAND_CLIPPED = tl.constexpr(gates.STOPPED), tl.constexpr(gates.SUMMAND_CLIPPED)
INFINITY = tl.constexpr(float("inf"))
_INTERPRETED = tl.constexpr(INTERPRETED)
HAS_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)
# Adding this leaves a float's nearest integer in the low bits of the sum, at the cost of one addition.
ROUNDER, _ROUNDER_BITS = tl.constexpr(12582912.0), tl.constexpr(0x4B400000)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """Float32 to DTYPE, rounding to nearest even."""
    if _INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter's own conversion truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def as_stored(x, DTYPE: tl.constexpr):
    """What a float32 would be after a trip through memory."""
    return narrow(x, DTYPE).to(tl.float32)


@triton.jit
def gather(table, index):
    """Float32 or uint8. `tl.load` would pick a layout of its own, and send the values through shared memory."""
    if not HAS_PTX:
        values = tl.load(table + index)
    elif table.dtype.element_ty == tl.uint8:
        values = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=r,l", [table + index], tl.int32, True, 1)
    else:
        values = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=r,l", [table + index], tl.float32, True, 1)
    return values


@triton.jit
def where_flagged(flags, bits, value, other):
    """`tl.where(flags & bits != 0, value, other)` for int32 flags and float32 values.

    Triton 3.6's LLVM can gather such bit tests into one vector, and then mixes its elements up. It cannot see in here.
    """
    if HAS_PTX:
        text: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $1, 0; selp.f32 $0, $2, $3, p;}"
        result = tl.inline_asm_elementwise(text, "=r,r,r,r", [flags & bits, value, other], tl.float32, True, 1)
    else:
        result = tl.where(flags & bits != 0, value, other)
    return result


@triton.jit
def rung_bits(octave, ROW: tl.constexpr, rung, STEPS: tl.constexpr):
    """The entry of `octave[ROW]` for any rung, as a float32 bit pattern."""
    return tl.load(octave + ROW * STEPS + (rung & (STEPS - 1))) + rung * (0x800000 // STEPS)


@triton.jit
def rung_value(octave, ROW: tl.constexpr, rung, STEPS: tl.constexpr):
    return rung_bits(octave, ROW, rung, STEPS).to(tl.float32, bitcast=True)


@triton.jit
def rough_log2(x):
    if HAS_PTX:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return tl.log2(x)


@triton.jit
def nearest(x, z, octave, STEPS: tl.constexpr, TOP: tl.constexpr, COARSE: tl.constexpr, SIGNED: tl.constexpr):
    """For float32 x: the size of its level, the level's rung, and whether it escapes the flush to zero.

    COARSE promises 8-bit GFPQ, with x and the level both in a 16-bit type. No such value is close enough to a
    threshold for the hardware's approximate log2 and exp2 to misplace it, so no table is read. Without SIGNED, x is
    never negative.
    """
    bottom = rung_value(octave, LEVEL, z, STEPS)
    kept = x > rung_value(octave, FLOOR, z - STEPS, STEPS)
    if SIGNED:
        bottom = tl.where(x < 0, rung_value(octave, LEVEL, z + 1, STEPS), bottom)
        kept |= x < -rung_value(octave, FLOOR, z + 1 - STEPS, STEPS)
    size = tl.minimum(tl.maximum(tl.abs(x), bottom), rung_value(octave, LEVEL, z + TOP, STEPS))
    if COARSE:
        shifted = tl.fma(rough_log2(size), STEPS * 1.0, ROUNDER)
        rung = shifted.to(tl.int32, bitcast=True) - _ROUNDER_BITS
        level = tl.exp2(tl.fma(shifted, 1.0 / STEPS, -ROUNDER / STEPS))
    else:
        # The rung is `below` or the next one, and one exact comparison tells which.
        below = (tl.fma(rough_log2(size), STEPS * 1.0, -0.5) + ROUNDER).to(tl.int32, bitcast=True) - _ROUNDER_BITS
        rung = below + (size.to(tl.int32, bitcast=True) >= rung_bits(octave, THRESHOLD, below, STEPS)).to(tl.int32)
        level = rung_value(octave, LEVEL, rung, STEPS)
    return level, rung, kept


@triton.jit
def nearest_double(x, z, octave, STEPS: tl.constexpr, TOP: tl.constexpr):
    """`nearest` for float64, by the specification's formula."""
    negative = (x < 0).to(tl.int32)
    t = STEPS * tl.log2(tl.abs(x)) - z
    kept = tl.abs(x) > tl.exp2((z + negative - STEPS).to(tl.float64) / STEPS)  # log2 is not exact for powers of two
    rung = z + tl.maximum(tl.floor(tl.where(kept, tl.minimum(t, TOP), 0.0) + 0.5).to(tl.int32), negative)
    return rung_value(octave, LEVEL, rung, STEPS), rung, kept


@triton.jit
def signed_level(x, level, kept):
    """NaN and infinity pass through."""
    sign = x.to(tl.float32).to(tl.uint32, bitcast=True) & 0x80000000
    signed = (level.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(x) < INFINITY, tl.where(kept, signed, 0.0), x)


@triton.jit
def signed_code(x, code, kept, SIGN: tl.constexpr):
    return tl.where(kept, tl.where(x < 0, code + SIGN, code), SIGN)


@triton.jit
def finite(x):
    return tl.where(tl.abs(x) < INFINITY, x, 0.0)


@triton.jit
def raise_to(pointer, size):
    """Atomic maximum of a magnitude, as an integer."""
    tl.atomic_max(pointer.to(tl.pointer_type(tl.int32)), size.to(tl.int32, bitcast=True) & 0x7FFFFFFF, sem="relaxed")


@triton.jit
def passes_reach(reach, x, SIGNED: tl.constexpr):
    """Which values go beyond the pair at `reach`. Few blocks have any, so asking first spares the rest the atomics."""
    beyond = x > tl.load(reach + 1)
    if SIGNED:
        beyond |= x < -tl.load(reach)
    return beyond


@triton.jit
def any_of(flags):
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def raise_reach(reach, x):
    raise_to(reach, tl.minimum(tl.min(finite(x)), 0.0))
    raise_to(reach + 1, tl.maximum(tl.max(finite(x)), 0.0))
