"""Rounding, coding and measuring on the GPU.

A length is passed as a count of V-element runs, which tells the compiler that wide loads are safe.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ladder import Ladder
from .launch import INTERPRETED, Kernel, Launch, blocks, octave_on, remembered, vector
from .scalar import (
    FLOOR,
    LEVEL,
    any_of,
    narrow,
    nearest,
    nearest_double,
    passes_reach,
    raise_reach,
    rough_log2,
    rung_value,
    signed_code,
    signed_level,
)

# Elements and warps of a program, by element size. The interpreter pays for each program, not each element.
TILES = {2: (4096, 8), 4: (1024, 4), 8: (512, 4)} if not INTERPRETED else dict.fromkeys((2, 4, 8), (1 << 14, 4))


@triton.jit
def _row_block(runs, per_row, ROWS: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr):
    """This program's row, its offsets, and which of them are inside the row."""
    row = tl.program_id(0) // per_row.to(tl.int32) if ROWS else 0
    first = (tl.program_id(0) - row * per_row).to(tl.int64) * BLOCK
    left = tl.minimum(runs - first // V, BLOCK // V).to(tl.int32) * V
    return row, row * runs * V + first + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < left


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
    ROWS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes levels to a floating `out`, and codes to an integer one."""
    row, offsets, inside = _row_block(runs, per_row, ROWS, V, BLOCK)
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
    ROWS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, offsets, inside = _row_block(runs, per_row, ROWS, V, BLOCK)
    code = tl.load(source + offsets, inside, other=0).to(tl.int32)
    level = rung_value(octave, LEVEL, (code & (SIGN - 1)) + tl.load(windows + row), STEPS)
    level = tl.where(code == SIGN, 0.0, tl.where(code > SIGN, -level, level))
    tl.store(out + offsets, narrow(level, out.dtype.element_ty), inside)


@remembered
def _row_launch(
    kernel: Kernel, count: int, rows: int, ladder: Ladder, device: torch.device, *types: torch.dtype
) -> Launch:
    width = count // rows
    block, warps = TILES[max(2, *(each.itemsize for each in types))]
    v, per_row = vector(width), blocks(width, block)
    return Launch(
        kernel,
        per_row * rows,
        width // v,
        per_row,
        ladder.steps,
        ladder.top,
        ladder.sign,
        rows > 1,
        v,
        block,
        warps=warps,
    )


def _by_rows(kernel: Kernel, out: Tensor, source: Tensor, z: Tensor, ladder: Ladder) -> None:
    launch = _row_launch(kernel, source.numel(), z.numel(), ladder, source.device, source.dtype, out.dtype)
    launch(out, source, z.contiguous(), octave_on(source.device, ladder.steps))


def round_into(out: Tensor, x: Tensor, z: Tensor, ladder: Ladder) -> None:
    _by_rows(_quantize, out, x, z, ladder)


encode_into = round_into


def decode_into(out: Tensor, codes: Tensor, z: Tensor, ladder: Ladder) -> None:
    _by_rows(_decode, out, codes, z, ladder)


@Kernel
def _observe(source, reach, row: tl.int64, runs: tl.int64, V: tl.constexpr, BLOCK: tl.constexpr):
    _, offsets, inside = _row_block(runs, 0, False, V, BLOCK)
    x = tl.load(source + offsets, inside, other=0.0).to(tl.float32)
    if any_of(passes_reach(reach + 2 * row, x, True)):
        raise_reach(reach + 2 * row, x)


@remembered
def _observe_launch(count: int, row: int, device: torch.device, dtype: torch.dtype) -> Launch:
    v, block = vector(count), 4 * TILES[4][0]
    return Launch(_observe, blocks(count, block), row, count // v, v, block)


def observe(reach: Tensor, row: int, x: Tensor) -> None:
    _observe_launch(x.numel(), row, x.device, x.dtype)(x, reach)


@Kernel
def _window(out, peaks, octave, count: tl.int64, STEPS: tl.constexpr, TOP: tl.constexpr, LIMIT: tl.constexpr):
    offsets = tl.program_id(0) * 128 + tl.arange(0, 128)
    peak = tl.load(peaks + offsets, offsets < count, other=1.0)
    peak = tl.minimum(tl.maximum(tl.where(peak == 0, 1e-6, peak), 2.0**-60), 2.0**60)  # z is at its limit long before
    near = tl.floor(STEPS * rough_log2(peak) + 0.5).to(tl.int32)
    under = rung_value(octave, FLOOR, near, STEPS)  # only a power of two is a float32 itself
    rung = near - tl.where(near & (STEPS - 1) == 0, peak < under, peak <= under).to(tl.int32)
    tl.store(out + offsets, tl.minimum(tl.maximum(rung - TOP, -LIMIT), LIMIT), offsets < count)


@remembered
def _window_launch(count: int, ladder: Ladder, device: torch.device) -> Launch:
    return Launch(_window, blocks(count, 128), count, ladder.steps, ladder.top, ladder.limit)


def window(peak: Tensor, ladder: Ladder) -> Tensor:
    out = torch.empty_like(peak, dtype=torch.int32)
    _window_launch(peak.numel(), ladder, peak.device)(out, peak, octave_on(peak.device, ladder.steps))
    return out
