"""The fused pass between two convolutions, on the GPU. `kernels.epilogue` states what it computes."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import channel_stride
from .launch import INTERPRETED, Kernel, blocks, octave_on, vector
from .scalar import (
    BLOCKED,
    FLUSHED,
    INFINITY,
    PASSED,
    as_stored,
    finite,
    narrow,
    nearest,
    raise_reach,
    raise_to,
    signed_code,
    signed_level,
)

BLOCK, WARPS = (1 << 15, 4) if INTERPRETED else (2048, 4)
LOOKUP_BLOCK = 1 << 15 if INTERPRETED else 2048
GATE_BLOCK, GATE_PROGRAMS = (1 << 13, 2) if INTERPRETED else (2048, 2048)
NO_ACTIVATION, RELU, LEAKY = (tl.constexpr(each) for each in range(3))


@Kernel
def _forward(
    out,
    codes,
    gate,
    seen,
    source,
    bias,
    residual,
    windows,
    tables,
    octave,
    runs: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    sum_row: tl.int64,
    out_row: tl.int64,
    table_row: tl.int64,
    slope,
    ACTIVATION: tl.constexpr,
    ROUNDS: tl.constexpr,
    MEASURES_OUT: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Works on runs of V elements, which have V channels in a row or else one, so it divides once a run."""
    dtype: tl.constexpr = source.dtype.element_ty
    coarse: tl.constexpr = dtype != tl.float32
    first = tl.program_id(0).to(tl.int64) * (BLOCK // V)
    local = tl.arange(0, BLOCK // V)[:, None]
    lane = tl.arange(0, V)[None, :]
    offsets = first * V + (local * V + lane)
    inside = local < tl.minimum(runs - first, BLOCK // V).to(tl.int32)
    t = tl.load(source + offsets, inside, other=0.0).to(tl.float32)
    if residual is not None:
        other = tl.load(residual + offsets, inside, other=0.0).to(tl.float32)
    if bias is not None:
        run = first.to(tl.uint32) + local.to(tl.uint32)
        if CHANNELS_LAST:
            channel = (run % channels.to(tl.uint32)).to(tl.int32) * V + lane
        else:
            channel = (run // inner.to(tl.uint32) % channels.to(tl.uint32)).to(tl.int32)
        t = as_stored(t + tl.load(bias + channel, inside, other=0.0), dtype)
    if residual is not None:
        summand = finite(t)
        level, _, kept = nearest(t, tl.load(windows + sum_row), octave, 16, 127, coarse, True)
        t = as_stored(as_stored(signed_level(t, level, kept), dtype) + other, dtype)
    if ACTIVATION != NO_ACTIVATION:
        blocked = t <= 0
        t = tl.where(blocked, 0.0 if ACTIVATION == RELU else as_stored(t * slope, dtype), t)
        if gate is not None:
            tl.store(gate + offsets, tl.where(blocked, BLOCKED, PASSED), inside)
    result = t
    if ROUNDS:
        z = tl.load(windows + out_row)
        level, rung, kept = nearest(t, z, octave, 16, 127, coarse, ACTIVATION != RELU)
        if ACTIVATION == RELU:
            code = tl.where(kept, rung - z, tl.where(blocked, BLOCKED, FLUSHED))
            result = tl.where(t < INFINITY, tl.where(kept, level, 0.0), t)
        else:
            code = signed_code(t, rung - z, kept, 0x80)
            result = signed_level(t, level, kept)
        if tables is not None:
            result = tl.where(tl.abs(t) < INFINITY, tl.load(tables + table_row * 256 + code), t)
        if codes is not None:
            tl.store(codes + offsets, code, inside)
    tl.store(out + offsets, narrow(result, dtype), inside)
    if seen is not None:
        if residual is not None:
            raise_reach(seen, sum_row, summand, summand)
        if MEASURES_OUT:
            if ACTIVATION == RELU:
                raise_to(seen + 2 * out_row + 1, tl.max(finite(t)))
            else:
                raise_reach(seen, out_row, finite(t), finite(t))


def epilogue_into(
    out: Tensor,
    codes: Tensor | None,
    gate: Tensor | None,
    seen: Tensor | None,
    source: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    z: Tensor,
    tables: Tensor | None,
    axis: int,
    sum_row: int,
    out_row: int,
    table_row: int,
    measure_out: bool,
    slope: float | None,
) -> bool:
    count, widest = source.numel(), 16 // source.element_size()
    channels, inner = (1, count) if bias is None else (source.shape[axis], channel_stride(source, axis))
    v = vector(channels if inner == 1 else inner, widest)
    if count // v >= 1 << 32:
        return False
    activation = 0 if slope is None else 2 if slope else 1
    _forward(
        blocks(count, BLOCK),
        (out, codes, gate, seen, source, bias, residual, z, tables, octave_on(source.device, 16)),
        (count // v, channels // v if inner == 1 else channels, inner // v, sum_row, out_row, table_row, slope or 0.0),
        (activation, out_row >= 0, out_row >= 0 and measure_out, inner == 1, v, BLOCK),
        WARPS,
    )
    return True


@Kernel
def _lookup(out, codes, tables, row: tl.int64, runs: tl.int64, V: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * (BLOCK // V)
    local = tl.arange(0, BLOCK // V)[:, None]
    offsets = first * V + (local * V + tl.arange(0, V)[None, :])
    inside = local < tl.minimum(runs - first, BLOCK // V).to(tl.int32)
    code = tl.load(codes + offsets, inside, other=0).to(tl.int32)
    tl.store(out + offsets, narrow(tl.load(tables + row * 256 + code), out.dtype.element_ty), inside)


def lookup_into(out: Tensor, codes: Tensor, tables: Tensor, row: int) -> None:
    count = codes.numel()
    v = vector(count, 16 // out.element_size())
    _lookup(blocks(count, LOOKUP_BLOCK), (out, codes, tables), (row, count // v), (v, LOOKUP_BLOCK))


@Kernel
def _backward(
    out,
    sums,
    grad,
    twin,
    codes,
    slopes,
    rows: tl.int64,
    width: tl.int64,
    steps: tl.int64,
    across: tl.int64,
    slope_row: tl.int64,
    slope,
    LEAKS: tl.constexpr,
    DOWN: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Memory is (rows, width * V). A program takes `steps` tiles, DOWN the rows or else along them, and sums that way.

    Programs write their sums apart, with no atomics, so the result is the same on every run.
    """
    dtype: tl.constexpr = grad.dtype.element_ty
    band = tl.program_id(0) // across.to(tl.int32)
    part = tl.program_id(0) - band * across.to(tl.int32)
    row = band.to(tl.int64) * (steps if DOWN else 1) * ROWS + tl.arange(0, ROWS)
    column = part.to(tl.int64) * (1 if DOWN else steps) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    step = 0
    while step < steps:
        r = (row + step * ROWS if DOWN else row)[:, None]
        c = (column if DOWN else column + step * COLUMNS)[None, :]
        offsets, inside = r * (width * V) + c, (r < rows) & (c < width * V)
        g = tl.load(grad + offsets, inside, other=0.0).to(tl.float32)
        code = tl.load(codes + offsets, inside, other=0).to(tl.int32)
        if twin is not None:
            g = as_stored(g + tl.load(twin + offsets, inside, other=0.0).to(tl.float32), dtype)
        if slopes is not None:
            g = g * tl.load(slopes + slope_row * 256 + code)
        else:
            g = tl.where(code == BLOCKED, g * slope if LEAKS else 0.0, g)
        stored = narrow(g, dtype)
        tl.store(out + offsets, stored, inside)
        total += stored.to(tl.float32)
        step += 1
    if sums is not None:
        if DOWN:
            tl.store(sums + band * (width * V) + column, tl.sum(total, 0), column < width * V)
        else:
            tl.store(sums + part * rows + row, tl.sum(total, 1), row < rows)


@cache
def _tiling(rows: int, width: int, down: bool) -> tuple[int, int, int, int, int]:
    """Rows and columns of a tile, tiles a program, programs across the width, and programs down the rows."""
    if down:
        columns = min((128, 64, 32, 16), key=lambda size: blocks(width, size) * size * (1 + 4 / size))
        tall, across = GATE_BLOCK // columns, blocks(width, columns)
        steps = blocks(blocks(rows, tall) * across, GATE_PROGRAMS)
        return tall, columns, steps, across, blocks(rows, tall * steps)
    columns = min(triton.next_power_of_2(width), GATE_BLOCK)
    tall, steps = GATE_BLOCK // columns, min(blocks(width, columns), 8)
    return tall, columns, steps, blocks(width, columns * steps), blocks(rows, tall)


def gate_gradient(
    grad: Tensor, twin: Tensor | None, codes: Tensor, slopes: Tensor | None, row: int, slope: float, axis: int
) -> tuple[Tensor, Tensor]:
    count = codes.numel()
    channels, inner = (codes.shape[axis], channel_stride(codes, axis)) if axis >= 0 else (1, count)
    down = inner == 1
    width = channels if down else inner
    tall, columns, steps, across, bands = _tiling(count // width, width, down)
    out = torch.empty_like(codes, dtype=grad.dtype)
    partial = (bands if down else across * (count // width // channels), channels)
    sums = torch.empty(partial if axis >= 0 else 0, dtype=torch.float32, device=grad.device)
    v = vector(width, 16 // grad.element_size())
    _backward(
        bands * across,
        (out, sums if axis >= 0 else None, grad, twin, codes, slopes),
        (count // width, width // v, steps, across, row, slope),
        (slope != 0, down, v, tall, columns),
    )
    return out, sums.sum(0) if axis >= 0 else sums
