"""A network's first convolution, whose few input channels cuDNN pads to many, or runs without tensor cores.

The image is copied to (batch, height, width, 4), with its padding. One row of a window is then one aligned run of
memory, and the convolution is a matrix product whose rows overlap. A run can be wider than the window, with weights of
zero, so a pixel that is not finite spoils a few more outputs than it would in cuDNN.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .common import cdiv, dot, narrow
from .launch import INTERPRETED, Kernel, Launch, launch_cache
from .sums import PROGRAMS, sum_parts

_PAD_BLOCK = 1 << 12 if INTERPRETED else 512
_ROWS, _DEPTH = 256, 64  # pixels of a tile in the forward, and of a step in backward


class Window(NamedTuple):
    """Each field is (height, width)."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    @property
    def span(self) -> int:
        """The pixels that are read for one row of the kernel. Those beyond it have weights of zero."""
        return 4 if self.kernel[1] <= 4 else 8

    def output(self, shape: torch.Size) -> tuple[int, ...]:
        return tuple((n + 2 * p - k) // s + 1 for n, k, s, p in zip(shape[2:], *self, strict=True))

    def padded(self, shape: torch.Size) -> tuple[int, int]:
        height, width = self.output(shape)
        return (height - 1) * self.stride[0] + self.kernel[0], cdiv((width - 1) * self.stride[1] + self.span, 2) * 2


@Kernel
def _pad(
    out,
    source,
    tables,
    table_row: tl.int64,
    total: tl.int64,
    padded_height: tl.int64,
    padded_width: tl.int64,
    top: tl.int64,
    left: tl.int64,
    channels: tl.int64,
    height: tl.int64,
    width: tl.int64,
    batch_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    BLOCK: tl.constexpr,
):
    """Copy floats, or decode codes if there are `tables`."""
    pixel, channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 4)[None, :]
    line = pixel.to(tl.uint32) // padded_width.to(tl.uint32)
    image = line // padded_height.to(tl.uint32)
    row = (line - image * padded_height.to(tl.uint32)).to(tl.int32) - top.to(tl.int32)
    column = pixel - (line * padded_width.to(tl.uint32)).to(tl.int32) - left.to(tl.int32)
    real = (pixel < total) & (row >= 0) & (row < height) & (column >= 0) & (column < width) & (channel < channels)
    start = image.to(tl.int64) * batch_stride + row * row_stride + column * column_stride
    x = tl.load(source + start + channel * channel_stride, real, other=0)
    if tables is not None:
        x = tl.load(tables + table_row * 256 + x.to(tl.int32), real, other=0.0)
    tl.store(out + pixel.to(tl.int64) * 4 + channel, narrow(x.to(tl.float32), out.dtype.element_ty), pixel < total)


@launch_cache
def _pad_launch(shape: torch.Size, strides: tuple[int, ...], window: Window, row: int, *variant: object) -> Launch:
    total = shape[0] * window.padded(shape)[0] * window.padded(shape)[1]
    sizes = row, total, *window.padded(shape), *window.padding, *shape[1:], *strides
    return Launch(_pad, cdiv(total, _PAD_BLOCK), *sizes, _PAD_BLOCK)


def _padded(x: Tensor, tables: Tensor | None, row: int, window: Window, dtype: torch.dtype) -> Tensor:
    out = x.new_empty((len(x), *window.padded(x.shape), 4), dtype=dtype)
    _pad_launch(x.shape, x.stride(), window, row, x.device, x.dtype, dtype)(out, x, tables)
    return out


@Kernel
def _stem(
    out,
    image,
    weight,
    total: tl.int64,
    outputs: tl.int64,
    height: tl.int64,
    width: tl.int64,
    padded_height: tl.int64,
    half_width: tl.int64,
    KH: tl.constexpr,
    SH: tl.constexpr,
    SW: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    channels = outputs.to(tl.int32) * 8
    across = tl.cdiv(channels, COLUMNS)
    pixel = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    read = tl.minimum(pixel, total.to(tl.int32) - 1).to(tl.uint32)
    line = read // width.to(tl.uint32)
    number = line // height.to(tl.uint32)
    top = number * padded_height.to(tl.uint32) + (line - number * height.to(tl.uint32)) * SH
    step, left = tl.arange(0, RUN), (read - line * width.to(tl.uint32)).to(tl.int64)
    image += top.to(tl.int64) * half_width * 8 + left * (SW * 4) + step[None, :]
    weight += column * (KH * RUN) + step[:, None]
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    for row in range(KH):
        y = dot(tl.load(image + row * half_width * 8), tl.load(weight + row * RUN, column < channels, other=0.0), y)
    inside = (pixel < total) & (column < channels)
    tl.store(out + pixel.to(tl.int64) * channels + column, narrow(y, out.dtype.element_ty), inside)


def _columns(outputs: int) -> int:
    return min(max(triton.next_power_of_2(outputs), 16), 64)


def _sizes(shape: torch.Size, outputs: int, window: Window) -> tuple[int, ...]:
    (height, width), options = window.padded(shape), (window.kernel[0], *window.stride, 4 * window.span)
    return outputs // 8, *window.output(shape), height, width // 2, *options


@launch_cache
def _launch(shape: torch.Size, outputs: int, window: Window, *variant: object) -> Launch:
    total, columns = shape[0] * window.output(shape)[0] * window.output(shape)[1], _columns(outputs)
    programs, sizes = cdiv(total, _ROWS) * cdiv(outputs, columns), _sizes(shape, outputs, window)
    return Launch(_stem, programs, total, *sizes, _ROWS, columns, warps=8, stages=4)


def stem(x: Tensor, weight: Tensor, stride: tuple[int, ...], padding: tuple[int, ...]) -> Tensor:
    window, (outputs, inputs, _, width) = Window(tuple(weight.shape[2:]), stride, padding), weight.shape
    rows = F.pad(weight.permute(0, 2, 3, 1), (0, 4 - inputs, 0, window.span - width)).contiguous()
    shape = len(x), outputs, *window.output(x.shape)
    out = torch.empty(shape, dtype=weight.dtype, device=x.device, memory_format=torch.channels_last)
    _launch(x.shape, outputs, window, x.device, weight.dtype)(out, _padded(x, None, 0, window, weight.dtype), rows)
    return out


@Kernel
def _stem_gradient(
    parts,
    image,
    grad,
    steps: tl.int64,
    share: tl.int64,
    outputs: tl.int64,
    height: tl.int64,
    width: tl.int64,
    padded_height: tl.int64,
    half_width: tl.int64,
    KH: tl.constexpr,
    SH: tl.constexpr,
    SW: tl.constexpr,
    RUN: tl.constexpr,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Sum windows.T @ grad over a `share` of the steps. A step is DEPTH pixels of one row of the output."""
    channels, per_line = outputs.to(tl.int32) * 8, tl.cdiv(width.to(tl.int32), DEPTH)
    across = tl.cdiv(channels, COLUMNS)
    part = tl.program_id(0) // across
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tap, pixel = tl.arange(0, TAPS), tl.arange(0, DEPTH)[:, None]
    image += pixel * (SW * 4) + (tap // RUN * half_width.to(tl.int32) * 8 + tap % RUN)[None, :]
    grad += pixel * channels + column
    total = tl.zeros((TAPS, COLUMNS), tl.float32)
    first = part * share.to(tl.int32)
    for step in range(first, tl.minimum(first + share, steps).to(tl.int32)):
        line = step // per_line
        left, number = (step - line * per_line) * DEPTH, line // height.to(tl.int32)
        top = number * padded_height + (line - number * height) * SH
        inside = pixel < width.to(tl.int32) - left
        x = tl.load(image + top * half_width * 8 + left * (SW * 4), inside & (tap[None, :] < KH * RUN), other=0.0)
        g = tl.load(grad + (line * width + left) * channels, inside & (column < channels), other=0.0)
        total = dot(tl.trans(x), g, total)
    tl.store(parts + (part.to(tl.int64) * TAPS + tap[:, None]) * channels + column, total, column < channels)


@launch_cache
def _gradient_launch(shape: torch.Size, outputs: int, window: Window, *variant: object) -> tuple[Launch, int, int]:
    (height, width), columns = window.output(shape), _columns(outputs)
    steps, taps = shape[0] * height * cdiv(width, _DEPTH), triton.next_power_of_2(window.kernel[0]) * 4 * window.span
    share = cdiv(steps, PROGRAMS)
    parts, sizes = cdiv(steps, share), (steps, share, *_sizes(shape, outputs, window), taps, columns, _DEPTH)
    return Launch(_stem_gradient, parts * cdiv(outputs, columns), *sizes), parts, taps


def stem_gradient(
    grad: Tensor,
    codes: Tensor,
    tables: Tensor,
    row: int,
    like: Tensor,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
) -> Tensor:
    window, (outputs, inputs, height, width) = Window(tuple(like.shape[2:]), stride, padding), like.shape
    launch, count, taps = _gradient_launch(codes.shape, outputs, window, grad.device, grad.dtype)
    parts = grad.new_empty((count, taps * outputs), dtype=torch.float32)
    launch(parts, _padded(codes, tables, row, window, grad.dtype), grad)
    return sum_parts(parts).view(-1, window.span, 4, outputs)[:height, :width, :inputs].permute(3, 2, 0, 1)
