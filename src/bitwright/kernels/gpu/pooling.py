"""Max pooling with byte indices. Memory is (planes, height, width, runs, V); in NCHW each plane has one channel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import INFINITY, cdiv, narrow, vector_width
from .launch import INTERPRETED, Kernel, Launch, launch_cache

BLOCK = 1 << 14 if INTERPRETED else 1024


@triton.jit
def _positions(total, height, width, runs, V: tl.constexpr, BLOCK: tl.constexpr):
    """Return each of this program's runs: its number, whether it exists, and its plane, row, column and channel run."""
    number = tl.program_id(0) * (BLOCK // V) + tl.arange(0, BLOCK // V)[:, None]
    pixel = number // runs.to(tl.int32)
    line = pixel // width.to(tl.int32)
    plane = line // height.to(tl.int32)
    row, column = line - plane * height.to(tl.int32), pixel - line * width.to(tl.int32)
    return number, number < total, plane, row, column, number - pixel * runs.to(tl.int32)


@triton.jit
def _offsets(plane, row, column, run, height, width, runs, V: tl.constexpr):
    number = ((plane * height.to(tl.int32) + row) * width.to(tl.int32) + column) * runs.to(tl.int32) + run
    return number.to(tl.int64) * V + tl.arange(0, V)[None, :]


@Kernel
def _forward(
    out,
    argmax,
    source,
    total: tl.int64,
    runs: tl.int64,
    height: tl.int64,
    width: tl.int64,
    out_height: tl.int64,
    out_width: tl.int64,
    KH: tl.constexpr,
    KW: tl.constexpr,
    SH: tl.constexpr,
    SW: tl.constexpr,
    PH: tl.constexpr,
    PW: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    number, inside, plane, row, column, run = _positions(total, out_height, out_width, runs, V, BLOCK)
    top, left = row * SH - PH, column * SW - PW
    best = tl.full((BLOCK // V, V), -INFINITY, tl.float32)
    index = tl.zeros((BLOCK // V, V), tl.int32) + tl.maximum(-top, 0) * KW + tl.maximum(-left, 0)
    for i in range(KH):
        for j in tl.static_range(KW):
            real = inside & (top + i >= 0) & (top + i < height) & (left + j >= 0) & (left + j < width)
            offsets = _offsets(plane, top + i, left + j, run, height, width, runs, V)
            x = tl.load(source + offsets, real, other=0.0).to(tl.float32)
            wins = real & ((x > best) | (x != x))
            best, index = tl.where(wins, x, best), tl.where(wins, i * KW + j, index)
    offsets = number.to(tl.int64) * V + tl.arange(0, V)[None, :]
    tl.store(out + offsets, narrow(best, out.dtype.element_ty), inside)
    tl.store(argmax + offsets, index, inside)


@Kernel
def _backward(
    out,
    grad,
    argmax,
    total: tl.int64,
    runs: tl.int64,
    height: tl.int64,
    width: tl.int64,
    out_height: tl.int64,
    out_width: tl.int64,
    KH: tl.constexpr,
    KW: tl.constexpr,
    SH: tl.constexpr,
    SW: tl.constexpr,
    PH: tl.constexpr,
    PW: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Gather each input's gradient from the windows that hold it, which needs no atomics."""
    number, inside, plane, row, column, run = _positions(total, height, width, runs, V, BLOCK)
    summed = tl.zeros((BLOCK // V, V), tl.float32)
    for up in range((KH + SH - 1) // SH):
        for back in tl.static_range((KW + SW - 1) // SW):
            r, c = (row + PH) // SH - up, (column + PW) // SW - back
            i, j = row + PH - r * SH, column + PW - c * SW
            real = inside & (r >= 0) & (r < out_height) & (c >= 0) & (c < out_width) & (i < KH) & (j < KW)
            offsets = _offsets(plane, r, c, run, out_height, out_width, runs, V)
            chosen = tl.load(argmax + offsets, real, other=0).to(tl.int32) == i * KW + j
            summed += tl.where(chosen, tl.load(grad + offsets, real, other=0.0).to(tl.float32), 0.0)
    tl.store(out + number.to(tl.int64) * V + tl.arange(0, V)[None, :], narrow(summed, out.dtype.element_ty), inside)


@launch_cache
def _launch(
    kernel: Kernel,
    large: torch.Size,
    small: torch.Size,
    last: bool,
    dtype: torch.dtype,
    device: torch.device,
    *window: int,
) -> Launch:
    channels, count = large[1] if last else 1, (small if kernel is _forward else large).numel()
    v = vector_width(channels, 16 // dtype.itemsize)
    return Launch(kernel, cdiv(count, BLOCK), count // v, channels // v, *large[2:], *small[2:], *window, v, BLOCK)


def max_pool_into(out: Tensor, argmax: Tensor, x: Tensor, window: list[int], channels_last: bool) -> None:
    _launch(_forward, x.shape, out.shape, channels_last, x.dtype, x.device, *window)(out, argmax, x)


def spread_gradient_into(out: Tensor, grad: Tensor, argmax: Tensor, window: list[int], channels_last: bool) -> None:
    _launch(_backward, out.shape, grad.shape, channels_last, out.dtype, out.device, *window)(out, grad, argmax)
