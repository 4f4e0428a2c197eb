"""Round bfloat16 values two at a time, as the halves of an int32.

With one value in each register, rounding takes longer than reading and writing the tensor. A *mask* has all 16 bits of
a half set or clear. A *size* is a pair without its signs, and sizes compare as integers.
"""

import triton
import triton.language as tl

from .affine import load_qparams
from .common import HAS_PTX, ROUNDER, narrow
from .gfpq import FLOOR, LEVEL, exponent_bits, rough_log2

BOTH, SIZE = tl.constexpr(0x10001), tl.constexpr(0x7FFF7FFF)
_INFINITY = tl.constexpr(0x7F80)


@triton.jit
def unpack(pair):
    return (pair << 16).to(tl.float32, bitcast=True), (pair & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _bits(x):
    return narrow(x, tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def pack(low, high):
    """Round two float32 to a pair."""
    if HAS_PTX:
        pair = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], tl.int32, True, 1)
    else:
        pair = _bits(low) | _bits(high) << 16
    return pair


@triton.jit
def add(a, b):
    if HAS_PTX:
        text: tl.constexpr = "{.reg .b32 one; mov.b32 one, 0x3F803F80; fma.rn.bf16x2 $0, $1, one, $2;}"
        total = tl.inline_asm_elementwise(text, "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        total = pack(unpack(a)[0] + unpack(b)[0], unpack(a)[1] + unpack(b)[1])
    return total


@triton.jit
def at_least(pair, size):
    """Return the larger of a pair and a size. NaN stays, and the result has no sign."""
    if HAS_PTX:
        pair = tl.inline_asm_elementwise("max.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [pair, size], tl.int32, True, 1)
    else:
        pair = select(is_negative(pair) & ~is_nan(pair & SIZE), 0, pair & SIZE)
        pair = select(is_above(pair, size), pair, size)
    return pair


@triton.jit
def at_most(size, limit):
    """Return the smaller of two sizes. NaN stays."""
    if HAS_PTX:
        size = tl.inline_asm_elementwise("min.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [size, limit], tl.int32, True, 1)
    else:
        size = select(is_above(size, limit) & ~is_nan(size), limit, size)
    return size


@triton.jit
def is_negative(pair):
    """Return the mask of each half's top bit."""
    if HAS_PTX:
        mask = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0xBB99;", "=r,r", [pair], tl.int32, True, 1)
    else:
        mask = (pair >> 15 & BOTH) * 0xFFFF
    return mask


@triton.jit
def carries(size, limit):
    """Return a word whose halves have their top bit set where size > limit."""
    return size + (SIZE - limit)


@triton.jit
def is_above(size, limit):
    return is_negative(carries(size, limit))


@triton.jit
def is_nan(size):
    return is_above(size, _INFINITY * BOTH)


@triton.jit
def is_not_finite(size):
    return is_above(size, (_INFINITY - 1) * BOTH)


@triton.jit
def select(mask, a, b):
    if HAS_PTX:  # LLVM would turn it into several instructions
        zeros = tl.zeros_like(mask)
        text: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xCA;"
        chosen = tl.inline_asm_elementwise(text, "=r,r,r,r", [mask, zeros + a, zeros + b], tl.int32, True, 1)
    else:
        chosen = mask & a | ~mask & b
    return chosen


@triton.jit
def truncated(bits):
    """Return a size from a float32's bit pattern. A bfloat16 is above the one exactly if it is above the other."""
    return (bits >> 16) * BOTH


@triton.jit
def _low_halves(low, high):
    low, high = low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True)
    if HAS_PTX:
        pair = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", [low, high], tl.int32, True, 1)
    else:
        pair = low & 0xFFFF | high << 16
    return pair


@triton.jit
def as_bytes(codes):
    """Return the low byte of each half, as int16."""
    if HAS_PTX:
        codes = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x4420;", "=r,r", [codes], tl.int32, True, 1)
    else:
        codes = codes & 0xFF | codes >> 8 & 0xFF00
    return codes.to(tl.int16)


@triton.jit
def _level(shifted, offset):
    exponent = tl.fma(shifted, 1 / 16, offset / -16)
    if HAS_PTX:
        level = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [exponent], tl.float32, True, 1)
    else:
        level = tl.exp2(exponent)
    return level


@triton.jit
def round_gfpq(pair, z, octave, zero_code, SIGNED: tl.constexpr):
    """Return the levels, and the codes in the halves' low bytes. It is `gfpq.nearest` with COARSE."""
    size = pair & SIZE if SIGNED else pair
    floor, bottom = truncated(exponent_bits(octave, FLOOR, z - 16, 16)), truncated(exponent_bits(octave, LEVEL, z, 16))
    if SIGNED:
        negative = is_negative(pair)
        floor = select(negative, truncated(exponent_bits(octave, FLOOR, z - 15, 16)), floor)
        bottom = select(negative, truncated(exponent_bits(octave, LEVEL, z + 1, 16)), bottom)
    kept = is_negative(carries(size, floor) & ~carries(size, _INFINITY * BOTH))
    low, high = unpack(at_most(at_least(size, bottom), truncated(exponent_bits(octave, LEVEL, z + 127, 16))))
    offset = ROUNDER - z.to(tl.float32)  # leaves the code in the sum's low bits
    low, high = tl.fma(rough_log2(low), 16.0, offset), tl.fma(rough_log2(high), 16.0, offset)
    levels, codes = pack(_level(low, offset), _level(high, offset)), _low_halves(low, high)
    if SIGNED:
        levels, codes = levels | pair & ~SIZE, codes | negative & 0x80 * BOTH
    return select(is_not_finite(size), pair, levels & kept), select(kept, codes, zero_code)


@triton.jit
def _affine_steps(x, inverse, qmin, qmax):
    """Return the steps plus ROUNDER, and by how much they were clipped."""
    nearest = x * inverse + ROUNDER
    steps = tl.minimum(tl.maximum(nearest, qmin + ROUNDER), qmax + ROUNDER)
    return steps, nearest - steps


@triton.jit
def round_affine(pair, qparams):
    """Return the levels, the codes in the halves' low bytes, and the mask of what was clipped."""
    scale, inverse, qmin, qmax = load_qparams(qparams)
    low, high = unpack(pair & ~is_nan(pair & SIZE))
    low, low_excess = _affine_steps(low, inverse, qmin, qmax)
    high, high_excess = _affine_steps(high, inverse, qmin, qmax)
    passes, levels = is_not_finite(pair & SIZE), pack((low - ROUNDER) * scale, (high - ROUNDER) * scale)
    clipped = is_above(pack(low_excess, high_excess) & SIZE, 0) & ~passes
    return select(passes, pair, levels), _low_halves(low - qmin, high - qmin), clipped
