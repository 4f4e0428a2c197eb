"""The helpers that the Triton kernels share."""

import torch
import triton
import triton.language as tl

from .launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
HAS_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)
INFINITY = tl.constexpr(float("inf"))
# Adding this leaves a float's nearest integer in the low bits of the sum, at the cost of one addition.
ROUNDER, ROUNDER_BITS = tl.constexpr(12582912.0), tl.constexpr(0x4B400000)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def vector_width(count: int, limit: int = 8) -> int:
    """Return the largest power of two, up to `limit`, that divides `count`."""
    return min(count & -count, limit)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """Convert float32 to DTYPE, rounding to nearest even."""
    if _INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter's own conversion truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def as_stored(x, DTYPE: tl.constexpr):
    """Return the float32 that x would be after a store as DTYPE and a load."""
    return narrow(x, DTYPE).to(tl.float32)


@triton.jit
def dot(a, b, total):
    """Return total + a @ b."""
    if _INTERPRETED:  # which would multiply bfloat16's bit patterns
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def gather(table, index):
    """Load `table[index]`, float32 or uint8. `tl.load` would pick its own layout, and go through shared memory."""
    if not HAS_PTX:
        values = tl.load(table + index)
    elif table.dtype.element_ty == tl.uint8:
        values = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=r,l", [table + index], tl.int32, True, 1)
    else:
        values = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=r,l", [table + index], tl.float32, True, 1)
    return values


@triton.jit
def where_flagged(flags, bits, value, other):
    """Return `tl.where(flags & bits != 0, value, other)` for int32 flags and float32 values.

    Triton 3.6's LLVM can gather such bit tests into one vector, and then mixes its elements up. Inline PTX hides them.
    """
    if HAS_PTX:
        text: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $1, 0; selp.f32 $0, $2, $3, p;}"
        result = tl.inline_asm_elementwise(text, "=r,r,r,r", [flags & bits, value, other], tl.float32, True, 1)
    else:
        result = tl.where(flags & bits != 0, value, other)
    return result


@triton.jit
def finite(x):
    return tl.where(tl.abs(x) < INFINITY, x, 0.0)


@triton.jit
def atomic_abs_max(pointer, size):
    """Raise the float32 at `pointer` to |size| atomically, by comparing bit patterns as integers."""
    tl.atomic_max(pointer.to(tl.pointer_type(tl.int32)), size.to(tl.int32, bitcast=True) & 0x7FFFFFFF, sem="relaxed")


@triton.jit
def row_block(runs, per_row, ROWS: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr):
    """Return this program's row, its offsets, and which of them are inside the row."""
    row = tl.program_id(0) // per_row.to(tl.int32) if ROWS else 0
    first = (tl.program_id(0) - row * per_row).to(tl.int64) * BLOCK
    left = tl.minimum(runs - first // V, BLOCK // V).to(tl.int32) * V
    return row, row * runs * V + first + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < left
