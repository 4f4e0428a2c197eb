"""`kernels.affine` on the CPU. Half types pass through float32."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .spans import NO_BYTES, NO_FLOATS, flat
from .threads import inline, parallel, serial, spread


@inline
def on_grid(x: Any, grid: Any) -> Any:
    """The level, the code, and whether x was clipped."""
    scale, inverse, lowest, highest = grid
    nearest = np.rint(x * inverse)
    steps = nearest if nearest == nearest else np.float32(0)
    steps = lowest if steps < lowest else highest if steps > highest else steps
    is_finite = abs(x) < np.float32(np.inf)
    return steps * scale if is_finite else x, np.uint8(np.int32(steps - lowest)), is_finite & (steps != nearest)


@serial
def _row(x: Any, levels: Any, codes: Any, passes: Any, numbers: Any) -> None:
    """Without x it decodes. Each case has a loop of its own, which can be vectorized."""
    grid = (numbers[0], numbers[1], numbers[2], numbers[3])
    if not x.size:
        for i in range(codes.size):
            levels[i] = (np.float32(codes[i]) + grid[2]) * grid[0]
    elif codes.size:
        for i in range(x.size):
            codes[i] = on_grid(x[i], grid)[1]
    elif passes.size:
        for i in range(x.size):
            levels[i], _, clipped = on_grid(x[i], grid)
            passes[i] = not clipped
    else:
        for i in range(x.size):
            levels[i] = on_grid(x[i], grid)[0]


@serial
def _span(start: int, stop: int, width: int, x: Any, levels: Any, codes: Any, passes: Any, grids: Any) -> None:
    while start < stop:
        row = start // width
        end = min(stop, (row + 1) * width)
        _row(x[start:end], levels[start:end], codes[start:end], passes[start:end], grids[row])
        start = end


@parallel
def _affine(parts: int, count: int, x: Any, levels: Any, codes: Any, passes: Any, grids: Any) -> None:
    width = count // len(grids)
    if parts == 1:
        _span(0, count, width, x, levels, codes, passes, grids)
    else:
        for part in prange(parts):
            _span(count * part // parts, count * (part + 1) // parts, width, x, levels, codes, passes, grids)


def affine_into(out: Tensor, passes: Tensor | None, x: Tensor, grid: Tensor) -> None:
    wide = torch.empty_like(out, dtype=torch.float32) if out.element_size() == 2 else out
    source, target = flat(x.float() if x.is_floating_point() else x), flat(wide)
    if not x.is_floating_point():
        arrays = NO_FLOATS, target, source
    else:
        arrays = (source, target, NO_BYTES) if out.is_floating_point() else (source, NO_FLOATS, target)
    mask = NO_BYTES if passes is None else flat(passes).view(np.uint8)
    spread(_affine, x.numel(), x.numel(), *arrays, mask, grid.detach().view(-1, 4).numpy())
    if wide is not out:
        out.copy_(wide)
