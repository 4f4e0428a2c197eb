"""`kernels.pooling` on the CPU. Half types pass through float32.

Memory is read as (planes, height, width, depth). The depth is the channels in channels-last, and else 1.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .common import flat, inline, parallel, run_parallel, serial


@inline
def _winner(best: Any, place: Any, value: Any, cell: int) -> Any:
    wins = (value > best) | (value != value)
    return value if wins else best, np.uint8(cell) if wins else place


@serial
def _pool_plane(out: Any, argmax: Any, x: Any, window: Any) -> None:
    tall, wide, row_step, column_step, above, before = window
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            top, left = row * row_step - above, column * column_step - before
            downs = range(max(-top, 0), min(tall, x.shape[0] - top))
            acrosses = range(max(-left, 0), min(wide, x.shape[1] - left))
            first = np.float32(-np.inf), np.uint8(downs.start * wide + acrosses.start)
            if x.shape[2] == 1:  # setting up a vector loop would take longer than this
                best, place = first
                for down in downs:
                    for across in acrosses:
                        best, place = _winner(best, place, x[top + down, left + across, 0], down * wide + across)
                out[row, column, 0], argmax[row, column, 0] = best, place
                continue
            maxima, places = out[row, column], argmax[row, column]
            for i in range(maxima.size):
                maxima[i], places[i] = first
            for down in downs:
                for across in acrosses:
                    values = x[top + down, left + across]
                    for i in range(maxima.size):
                        maxima[i], places[i] = _winner(maxima[i], places[i], values[i], down * wide + across)


@parallel
def _pool(parts: int, out: Any, argmax: Any, x: Any, window: Any) -> None:
    if parts == 1:
        for plane in range(len(x)):
            _pool_plane(out[plane], argmax[plane], x[plane], window)
    else:
        for plane in prange(len(x)):
            _pool_plane(out[plane], argmax[plane], x[plane], window)


@serial
def _spread_plane(out: Any, argmax: Any, grad: Any, window: Any) -> None:
    tall, wide, row_step, column_step, above, before = window
    _, width, depth = out.shape
    offsets, target = np.empty(tall * wide, np.int64), out.reshape(out.size)
    for cell in range(tall * wide):
        offsets[cell] = (cell // wide * width + cell % wide) * depth
    for i in range(target.size):
        target[i] = 0
    for row in range(grad.shape[0]):
        for column in range(grad.shape[1]):
            corner = ((row * row_step - above) * width + column * column_step - before) * depth
            for i in range(depth):
                target[np.uint64(corner + offsets[argmax[row, column, i]] + i)] += grad[row, column, i]


@parallel
def _spread(parts: int, out: Any, argmax: Any, grad: Any, window: Any) -> None:
    if parts == 1:
        for plane in range(len(out)):
            _spread_plane(out[plane], argmax[plane], grad[plane], window)
    else:
        for plane in prange(len(out)):
            _spread_plane(out[plane], argmax[plane], grad[plane], window)


def _run(kernel: Any, out: Tensor, argmax: Tensor, source: Tensor, window: list[int], channels_last: bool) -> None:
    wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    depth = out.shape[1] if channels_last else 1
    planes = (flat(x).reshape(-1, *x.shape[2:], depth) for x in (wide, argmax, source.float()))
    run_parallel(kernel, out.numel(), *planes, tuple(window))
    if wide is not out:
        out.copy_(wide)


def max_pool_into(out: Tensor, argmax: Tensor, x: Tensor, window: list[int], channels_last: bool) -> None:
    _run(_pool, out, argmax, x, window, channels_last)


def spread_gradient_into(out: Tensor, grad: Tensor, argmax: Tensor, window: list[int], channels_last: bool) -> None:
    _run(_spread, out, argmax, grad, window, channels_last)
