"""Rounding, coding and measuring on the GPU.

A length is passed as a count of V-element runs, which tells the compiler that wide loads are safe.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..ladder import Ladder
from .launch import INTERPRETED, Kernel, blocks, octave_on, vector
from .scalar import LEVEL, finite, narrow, nearest, nearest_double, raise_reach, rung_value, signed_code, signed_level

BLOCK = 1 << 15 if INTERPRETED else 2048  # the interpreter pays for each block, not each element


@triton.jit
def _row_block(runs, per_row, V: tl.constexpr, BLOCK: tl.constexpr):
    """This program's row, its offsets, and which of them are inside the row."""
    row = tl.program_id(0) // per_row.to(tl.int32)
    columns = (tl.program_id(0) - row * per_row).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return row, row.to(tl.int64) * runs * V + columns, columns < runs * V


@Kernel
def _quantize(
    out,
    source,
    windows,
    octave,
    runs: tl.int64,
    per_row: tl.int64,
    STEPS: tl.constexpr,
    TOP: tl.constexpr,
    SIGN: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes levels to a floating `out`, and codes to an integer one."""
    row, offsets, inside = _row_block(runs, per_row, V, BLOCK)
    x = tl.load(source + offsets, inside, other=0.0)
    z = tl.load(windows + row)
    if x.dtype == tl.float64:
        level, rung, kept = nearest_double(x, z, octave, STEPS, TOP)
    else:
        coarse: tl.constexpr = STEPS == 16 and x.dtype != tl.float32
        x = x.to(tl.float32)
        level, rung, kept = nearest(x, z, octave, STEPS, TOP, coarse, True)
    if out.dtype.element_ty.is_floating():
        tl.store(out + offsets, narrow(signed_level(x, level, kept), out.dtype.element_ty), inside)
    else:
        tl.store(out + offsets, signed_code(x, rung - z, kept, SIGN), inside)


@Kernel
def _decode(
    out,
    source,
    windows,
    octave,
    runs: tl.int64,
    per_row: tl.int64,
    STEPS: tl.constexpr,
    TOP: tl.constexpr,
    SIGN: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, offsets, inside = _row_block(runs, per_row, V, BLOCK)
    code = tl.load(source + offsets, inside, other=0).to(tl.int32)
    level = rung_value(octave, LEVEL, (code & (SIGN - 1)) + tl.load(windows + row), STEPS)
    level = tl.where(code == SIGN, 0.0, tl.where(code > SIGN, -level, level))
    tl.store(out + offsets, narrow(level, out.dtype.element_ty), inside)


def _by_rows(kernel: Kernel, out: Tensor, source: Tensor, z: Tensor, ladder: Ladder) -> None:
    width = source.numel() // z.numel()
    v, per_row = vector(width), blocks(width, BLOCK)
    tensors = (out, source, z.contiguous(), octave_on(source.device, ladder.steps))
    kernel(per_row * z.numel(), tensors, (width // v, per_row), (ladder.steps, ladder.top, ladder.sign, v, BLOCK))


def round_into(out: Tensor, x: Tensor, z: Tensor, ladder: Ladder) -> None:
    _by_rows(_quantize, out, x, z, ladder)


encode_into = round_into


def decode_into(out: Tensor, codes: Tensor, z: Tensor, ladder: Ladder) -> None:
    _by_rows(_decode, out, codes, z, ladder)


@Kernel
def _observe(source, reach, row: tl.int64, runs: tl.int64, V: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = finite(tl.load(source + offsets, offsets < runs * V, other=0.0).to(tl.float32))
    raise_reach(reach, row, x, x)


def observe(reach: Tensor, row: int, x: Tensor) -> None:
    v = vector(x.numel())
    _observe(blocks(x.numel(), 4 * BLOCK), (x, reach), (row, x.numel() // v), (v, 4 * BLOCK))
