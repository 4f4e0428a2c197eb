"""The scales of `kernels.packing` on the GPU, which bring channels and rows to a similar range."""

import triton.language as tl
from torch import Tensor

from .. import packing
from .common import cdiv, vector_width
from .launch import Kernel, Launch, launch_cache

SAMPLE_ROWS, NEIGHBOURS = tl.constexpr(packing.SAMPLE_ROWS), tl.constexpr(16)
DAMPING, MIN_RANGE = tl.constexpr(packing.DAMPING), tl.constexpr(packing.MIN_RANGE)
MIN_VARIANCE = tl.constexpr(packing.MIN_VARIANCE)
_ROW_BLOCK = 2048  # elements for each program


@Kernel
def _ranges(
    centres, widths, x, row_centres, row_factors, rows: tl.int64, step: tl.int64, runs: tl.int64, V: tl.constexpr
):
    """Store each channel's min and range. There are `runs` times V channels."""
    channel = tl.program_id(0) * NEIGHBOURS + tl.arange(0, NEIGHBOURS)
    exists = channel < runs * V
    row = tl.minimum(tl.arange(0, SAMPLE_ROWS), rows - 1)[:, None] * step
    values = tl.load(x + row * runs * V + channel[None, :], exists[None, :], other=0).to(tl.float32)
    if row_centres is not None:
        values = (values - tl.load(row_centres + row)) * tl.load(row_factors + row)
    low = tl.min(values, 0)
    tl.store(centres + channel, low, exists)
    tl.store(widths + channel, tl.max(values, 0) - low, exists)


@Kernel
def _factors(widths, channels: tl.int64, BLOCK: tl.constexpr):
    """Turn the channels' ranges into factors, in place."""
    total, start = tl.zeros((BLOCK,), tl.float32), 0
    while start < channels:
        channel = start + tl.arange(0, BLOCK)
        total += tl.load(widths + channel, channel < channels, other=0.0)
        start += BLOCK
    mean, start = tl.sum(total) / channels, 0
    while start < channels:
        channel = start + tl.arange(0, BLOCK)
        factors = 1 / (tl.load(widths + channel, channel < channels, other=1.0) + mean * DAMPING)
        tl.store(widths + channel, tl.where(mean > MIN_RANGE, factors, 1.0), channel < channels)
        start += BLOCK


@launch_cache
def _scale_launches(rows: int, step: int, channels: int, *variant: object) -> tuple[Launch, Launch]:
    v, programs = vector_width(channels), cdiv(channels, NEIGHBOURS.value)
    return Launch(_ranges, programs, rows, step, channels // v, v, warps=16), Launch(_factors, 1, channels, 1024)


def channel_scales_into(
    centres: Tensor,
    factors: Tensor,
    x: Tensor,
    rows: int,
    step: int,
    row_centres: Tensor | None,
    row_factors: Tensor | None,
) -> None:
    """Compute the centres and factors in two launches, where torch would take nine."""
    measure, invert = _scale_launches(rows, step, centres.numel(), x.dtype, x.device, row_centres is None)
    measure(centres, factors, x, row_centres, row_factors)
    invert(factors)


@Kernel
def _rows(
    centres, factors, x, rows: tl.int64, runs: tl.int64, V: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Store each row's mean and inverse deviation. A row has `runs` times V channels."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts, channels = tl.minimum(row, rows - 1)[:, None] * runs * V, runs * V
    shift = tl.load(x + starts).to(tl.float32)  # so that a large mean does not cancel the variance
    sums, squares, start = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32), 0
    while start < channels:
        channel = (start // BLOCK * BLOCK + tl.arange(0, BLOCK))[None, :]
        values = tl.load(x + starts + channel, channel < channels, other=0).to(tl.float32)
        values = tl.where(channel < channels, values - shift, 0.0)
        sums, squares = sums + values, squares + values * values
        start += BLOCK
    mean = tl.sum(sums, 1) / channels
    variance = tl.maximum(tl.sum(squares, 1) / channels - mean * mean, 0.0)
    tl.store(centres + row, mean + tl.reshape(shift, (ROWS,)), row < rows)
    tl.store(factors + row, tl.rsqrt(variance + MIN_VARIANCE), row < rows)


@launch_cache
def _row_launch(rows: int, channels: int, *variant: object) -> Launch:
    v, block = vector_width(channels), min(1 << (channels - 1).bit_length(), 512 if channels % 512 == 0 else 256)
    return Launch(_rows, cdiv(rows, _ROW_BLOCK // block), rows, channels // v, v, _ROW_BLOCK // block, block)


def row_scales_into(centres: Tensor, factors: Tensor, x: Tensor) -> None:
    _row_launch(len(centres), x.numel() // len(centres), x.dtype, x.device)(centres, factors, x)
