"""The fused pass between two convolutions, on the GPU. `kernels.epilogue` states what it computes."""

import torch
import triton.language as tl
from torch import Tensor

from ..layout import channel_stride
from .launch import INTERPRETED, Kernel, Launch, blocks, octave_on, remembered, vector
from .scalar import (
    BLOCKED,
    FLUSHED,
    INFINITY,
    PASSED,
    any_of,
    as_stored,
    narrow,
    nearest,
    passes_reach,
    raise_reach,
    signed_code,
    signed_level,
)

# Elements that a program takes, by their size. The interpreter pays for each program, not each element.
BLOCKS = {2: 1 << 15, 4: 1 << 14} if INTERPRETED else {2: 2048, 4: 512}
LOOKUP_BLOCK = 1 << 15 if INTERPRETED else 1024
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
        summand = t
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
        beyond = inside & False
        if residual is not None:
            beyond |= passes_reach(seen + 2 * sum_row, summand, True)
        if MEASURES_OUT:
            beyond |= passes_reach(seen + 2 * out_row, t, ACTIVATION != RELU)
        if any_of(beyond):
            if residual is not None:
                raise_reach(seen + 2 * sum_row, summand)
            if MEASURES_OUT:
                raise_reach(seen + 2 * out_row, t)


@remembered
def _forward_launch(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    numbers: tuple[int, int, int, int, bool, float | None],
    *absent: bool,
) -> tuple[Launch, Tensor] | None:
    axis, sum_row, out_row, table_row, measure_out, slope = numbers
    count, block = shape.numel(), BLOCKS[dtype.itemsize]
    channels, inner = (1, count) if axis < 0 else (shape[axis], channel_stride(shape, strides, axis))
    v = vector(channels if inner == 1 else inner, 16 // dtype.itemsize)
    if count // v >= 1 << 32:
        return None
    sizes = (
        count // v,
        channels // v if inner == 1 else channels,
        inner // v,
        sum_row,
        out_row,
        table_row,
        slope or 0.0,
    )
    options = (
        0 if slope is None else 2 if slope else 1,
        out_row >= 0,
        out_row >= 0 and measure_out,
        inner == 1,
        v,
        block,
    )
    return Launch(_forward, blocks(count, block), *sizes, *options), octave_on(device, 16)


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
    if residual is None and (out_row < 0 or not measure_out):
        seen = None
    numbers = (-1 if bias is None else axis, sum_row, out_row, table_row, measure_out, slope)
    absent = (codes is None, gate is None, seen is None, residual is None, tables is None)
    found = _forward_launch(source.shape, source.stride(), source.dtype, source.device, numbers, *absent)
    if found is not None:
        found[0](out, codes, gate, seen, source, bias, residual, z, tables, found[1])
    return found is not None


@Kernel
def _lookup(out, codes, tables, row: tl.int64, runs: tl.int64, V: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * (BLOCK // V)
    local = tl.arange(0, BLOCK // V)[:, None]
    offsets = first * V + (local * V + tl.arange(0, V)[None, :])
    inside = local < tl.minimum(runs - first, BLOCK // V).to(tl.int32)
    code = tl.load(codes + offsets, inside, other=0).to(tl.int32)
    tl.store(out + offsets, narrow(tl.load(tables + row * 256 + code), out.dtype.element_ty), inside)


@remembered
def _lookup_launch(count: int, row: int, dtype: torch.dtype, device: int) -> Launch:
    v = vector(count, 16 // dtype.itemsize)
    return Launch(_lookup, blocks(count, LOOKUP_BLOCK), row, count // v, v, LOOKUP_BLOCK, warps=2)


def lookup_into(out: Tensor, codes: Tensor, tables: Tensor, row: int) -> None:
    _lookup_launch(out.numel(), row, out.dtype, out.get_device())(out, codes, tables)
