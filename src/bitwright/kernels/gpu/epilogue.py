"""The fused pass between two convolutions, on the GPU. `kernels.epilogue` states what it computes."""

import torch
import triton.language as tl
from torch import Tensor

from ..epilogue import Pass
from ..layout import channel_stride
from .affine import load_grid, on_grid
from .launch import INTERPRETED, Kernel, Launch, blocks, octave_on, remembered, vector
from .scalar import (
    BLOCKED,
    FLUSHED,
    INFINITY,
    STOPPED,
    SUMMAND_CLIPPED,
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
NO_ACTIVATION, RELU, CAPPED, LEAKY = (tl.constexpr(each) for each in range(4))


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
    ceiling,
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
    left = tl.minimum(runs - first, BLOCK // V).to(tl.int32)
    inside = local < left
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
    affine: tl.constexpr = windows.dtype.element_ty == tl.float32
    rectifies: tl.constexpr = ACTIVATION != NO_ACTIVATION and ACTIVATION != LEAKY
    flags = tl.zeros(t.shape, tl.int32)
    if residual is not None:
        summand = t
        if affine:
            t, _, clipped = on_grid(t, load_grid(windows + 4 * sum_row))
            flags = tl.where(clipped, SUMMAND_CLIPPED, 0)
        else:
            level, _, kept = nearest(t, tl.load(windows + sum_row), octave, 16, 127, coarse, True)
            t = signed_level(t, level, kept)
        t = as_stored(as_stored(t, dtype) + other, dtype)
    stopped = t <= 0 if ACTIVATION != NO_ACTIVATION else tl.zeros(t.shape, tl.int1)
    if ACTIVATION != NO_ACTIVATION:
        t = tl.where(stopped, 0.0 if rectifies else as_stored(t * slope, dtype), t)
    if ACTIVATION == CAPPED:
        stopped |= t >= ceiling
        t = tl.where(t >= ceiling, ceiling, t)
    result = t
    if ROUNDS:
        if affine:
            result, code, clipped = on_grid(t, load_grid(windows + 4 * out_row))
            stopped |= clipped
        else:
            z = tl.load(windows + out_row)
            level, rung, kept = nearest(t, z, octave, 16, 127, coarse, not rectifies)
            if rectifies:
                code = tl.where(kept, rung - z, tl.where(stopped, BLOCKED, FLUSHED))
                result = tl.where(t < INFINITY, tl.where(kept, level, 0.0), t)
            else:
                code = signed_code(t, rung - z, kept, 0x80)
                result = signed_level(t, level, kept)
        if tables is not None:
            result = tl.where(tl.abs(t) < INFINITY, tl.load(tables + table_row * 256 + code), t)
        if codes is not None:
            tl.store(codes + offsets, code, inside)
    tl.store(out + offsets, narrow(result, dtype), inside)
    if gate is not None:
        flags = tl.reshape(flags | tl.where(stopped, STOPPED, 0), (BLOCK // 4, 4))
        byte = tl.arange(0, BLOCK // 4)
        packed = tl.sum(flags << 2 * tl.arange(0, 4)[None, :], 1)
        tl.store(gate + tl.program_id(0).to(tl.int64) * (BLOCK // 4) + byte, packed, 4 * byte < left * V)
    if seen is not None:
        beyond = inside & False
        if residual is not None:
            beyond |= passes_reach(seen + 2 * sum_row, summand, True)
        if MEASURES_OUT:
            beyond |= passes_reach(seen + 2 * out_row, t, not rectifies)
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
    numbers: tuple[int, int, int, int, bool, float | None, float | None],
    *variant: object,
) -> tuple[Launch, Tensor] | None:
    axis, sum_row, out_row, table_row, measure_out, slope, ceiling = numbers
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
        float(torch.tensor(ceiling or 0.0, dtype=dtype, device="cpu")),
    )
    options = (
        (NO_ACTIVATION if slope is None else LEAKY if slope else RELU if ceiling is None else CAPPED).value,
        out_row >= 0,
        out_row >= 0 and measure_out,
        inner == 1,
        v,
        block,
    )
    return Launch(_forward, blocks(count, block), *sizes, *options), octave_on(device, 16)


def epilogue_into(step: Pass) -> bool:
    out, codes, gate, seen, source, bias, residual, z, tables, axis = step[:10]
    if residual is None and (step.out_row < 0 or not step.measure_out):
        seen = None
    numbers = (-1 if bias is None else axis, *step[10:])
    absent = (codes is None, gate is None, seen is None, residual is None, tables is None)
    found = _forward_launch(source.shape, source.stride(), source.dtype, source.device, numbers, z.dtype, *absent)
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
