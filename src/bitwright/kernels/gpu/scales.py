"""`kernels.scales` on the GPU, in two launches where torch would take nine."""

import triton.language as tl
from torch import Tensor

from .. import scales as spec
from .launch import Kernel, Launch, blocks, remembered, vector

ROWS, NEIGHBOURS = tl.constexpr(spec.ROWS), tl.constexpr(16)
DAMPING, LEAST_RANGE = tl.constexpr(spec.DAMPING), tl.constexpr(spec.LEAST_RANGE)


@Kernel
def _ranges(centres, widths, x, rows: tl.int64, pitch: tl.int64, units: tl.int64, V: tl.constexpr):
    """There are `units` times V channels, and `pitch` counts in V too."""
    channel = tl.program_id(0) * NEIGHBOURS + tl.arange(0, NEIGHBOURS)
    exists = channel < units * V
    starts = tl.minimum(tl.arange(0, ROWS), rows - 1) * pitch * V
    values = tl.load(x + starts[:, None] + channel[None, :], exists[None, :], other=0).to(tl.float32)
    low = tl.min(values, 0)
    tl.store(centres + channel, low, exists)
    tl.store(widths + channel, tl.max(values, 0) - low, exists)


@Kernel
def _factors(widths, channels: tl.int64, BLOCK: tl.constexpr):
    """In place."""
    total, start = tl.zeros((BLOCK,), tl.float32), 0
    while start < channels:
        channel = start + tl.arange(0, BLOCK)
        total += tl.load(widths + channel, channel < channels, other=0.0)
        start += BLOCK
    mean, start = tl.sum(total) / channels, 0
    while start < channels:
        channel = start + tl.arange(0, BLOCK)
        factors = 1 / (tl.load(widths + channel, channel < channels, other=1.0) + mean * DAMPING)
        tl.store(widths + channel, tl.where(mean > LEAST_RANGE, factors, 1.0), channel < channels)
        start += BLOCK


@remembered
def _launches(rows: int, pitch: int, channels: int, *variant: object) -> tuple[Launch, Launch]:
    v, programs = vector(channels), blocks(channels, NEIGHBOURS.value)
    return Launch(_ranges, programs, rows, pitch // v, channels // v, v, warps=16), Launch(_factors, 1, channels, 1024)


def scales_into(centres: Tensor, factors: Tensor, x: Tensor, rows: int, pitch: int) -> None:
    measure, invert = _launches(rows, pitch, centres.numel(), x.dtype, x.device)
    measure(centres, factors, x)
    invert(factors)
