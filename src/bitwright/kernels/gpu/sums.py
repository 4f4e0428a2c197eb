"""Add up the partial sums that other kernels leave. Without atomics, each run gives the same result."""

import triton.language as tl
from torch import Tensor

from .common import cdiv
from .launch import Kernel, Launch, launch_cache

PROGRAMS = 264  # that share one long sum: two for each multiprocessor of an H100


@Kernel
def _sum_parts(out, parts, count: tl.int64, width: tl.int64, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total, start = tl.zeros((ROWS, COLUMNS), tl.float32), 0
    while start < count:
        row = start + tl.arange(0, ROWS)[:, None]
        total += tl.load(parts + row * width + column[None, :], (row < count) & (column[None, :] < width), other=0.0)
        start += ROWS
    tl.store(out + column, tl.sum(total, 0), column < width)


@launch_cache
def _launch(count: int, width: int, device: int) -> Launch:
    rows, columns = (8, 256) if count <= 32 else (64, 64) if width > 2048 else (1024, 8)
    return Launch(_sum_parts, cdiv(width, columns), count, width, rows, columns, warps=8)


def sum_parts(parts: Tensor) -> Tensor:
    count, width = parts.shape
    out = parts.new_empty(width)
    _launch(count, width, parts.get_device())(out, parts)
    return out
