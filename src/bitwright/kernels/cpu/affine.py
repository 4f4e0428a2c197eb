"""`kernels.affine` on the CPU. Half types pass through float32."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .common import NO_BYTES, NO_FLOATS, flat, inline, parallel, run_parallel, serial


@inline
def affine_quantize(x: Any, qparams: Any) -> Any:
    """Return the level, the code, and whether x was clipped."""
    scale, inverse, qmin, qmax = qparams
    nearest = np.rint(x * inverse)
    steps = nearest if nearest == nearest else np.float32(0)
    steps = qmin if steps < qmin else qmax if steps > qmax else steps
    is_finite = abs(x) < np.float32(np.inf)
    return steps * scale if is_finite else x, np.uint8(np.int32(steps - qmin)), is_finite & (steps != nearest)


@serial
def _row(x: Any, levels: Any, codes: Any, passes: Any, numbers: Any) -> None:
    """Round or encode a row, or decode it if x is empty. Each case has its own loop, so that it vectorizes."""
    qparams = (numbers[0], numbers[1], numbers[2], numbers[3])
    if not x.size:
        for i in range(codes.size):
            levels[i] = (np.float32(codes[i]) + qparams[2]) * qparams[0]
    elif codes.size:
        for i in range(x.size):
            codes[i] = affine_quantize(x[i], qparams)[1]
    elif passes.size:
        for i in range(x.size):
            levels[i], _, clipped = affine_quantize(x[i], qparams)
            passes[i] = not clipped
    else:
        for i in range(x.size):
            levels[i] = affine_quantize(x[i], qparams)[0]


@serial
def _span(start: int, stop: int, width: int, x: Any, levels: Any, codes: Any, passes: Any, qparams: Any) -> None:
    while start < stop:
        row = start // width
        end = min(stop, (row + 1) * width)
        _row(x[start:end], levels[start:end], codes[start:end], passes[start:end], qparams[row])
        start = end


@parallel
def _affine(parts: int, count: int, x: Any, levels: Any, codes: Any, passes: Any, qparams: Any) -> None:
    width = count // len(qparams)
    if parts == 1:
        _span(0, count, width, x, levels, codes, passes, qparams)
    else:
        for part in prange(parts):
            _span(count * part // parts, count * (part + 1) // parts, width, x, levels, codes, passes, qparams)


def affine_into(out: Tensor, passes: Tensor | None, x: Tensor, qparams: Tensor) -> None:
    wide = torch.empty_like(out, dtype=torch.float32) if out.element_size() == 2 else out
    source, target = flat(x.float() if x.is_floating_point() else x), flat(wide)
    if not x.is_floating_point():
        arrays = NO_FLOATS, target, source
    else:
        arrays = (source, target, NO_BYTES) if out.is_floating_point() else (source, NO_FLOATS, target)
    mask = NO_BYTES if passes is None else flat(passes).view(np.uint8)
    run_parallel(_affine, x.numel(), x.numel(), *arrays, mask, qparams.detach().view(-1, 4).numpy())
    if wide is not out:
        out.copy_(wide)
