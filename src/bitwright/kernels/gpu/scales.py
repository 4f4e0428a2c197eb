"""`kernels.scales` on the GPU, in one launch."""

import triton.language as tl
from torch import Tensor

from .. import scales as spec
from .launch import Kernel, Launch, blocks, remembered, vector

ROWS, NEIGHBOURS = tl.constexpr(spec.ROWS), tl.constexpr(spec.NEIGHBOURS)
DAMPING, LEAST_RANGE = tl.constexpr(spec.DAMPING), tl.constexpr(spec.LEAST_RANGE)


@Kernel
def _scales(centres, factors, x, rows: tl.int64, pitch: tl.int64, units: tl.int64, V: tl.constexpr):
    """There are `units` times V channels, and `pitch` counts in V too."""
    channel = tl.program_id(0) * NEIGHBOURS + tl.arange(0, NEIGHBOURS)
    exists = channel < units * V
    starts = tl.minimum(tl.arange(0, ROWS), rows - 1) * pitch * V
    values = tl.load(x + starts[:, None] + channel[None, :], exists[None, :], other=0).to(tl.float32)
    low = tl.min(values, 0)
    widths = tl.max(values, 0) - low
    mean = tl.sum(widths) / tl.sum(exists.to(tl.float32))
    tl.store(centres + channel, low, exists)
    tl.store(factors + channel, 1 / (widths + mean * DAMPING + LEAST_RANGE), exists)


@remembered
def _launch(rows: int, pitch: int, channels: int, *variant: object) -> Launch:
    v = vector(channels)
    return Launch(_scales, blocks(channels, spec.NEIGHBOURS), rows, pitch // v, channels // v, v, warps=16)


def scales_into(centres: Tensor, factors: Tensor, x: Tensor, rows: int, pitch: int) -> None:
    _launch(rows, pitch, centres.numel(), x.dtype, x.device)(centres, factors, x)
