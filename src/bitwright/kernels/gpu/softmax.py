"""`kernels.softmax` on the GPU.

A vocabulary's size is often odd, so rows start anywhere. Each program reads whole aligned blocks and masks the ends.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import narrow
from .launch import Kernel, Launch, launch_cache

_BLOCK = 4096
ALIGNMENT = tl.constexpr(8)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # in place of -inf, whose differences are NaN


@triton.jit
def _load_block(x, start, count, BLOCK: tl.constexpr):
    """Load a block that starts on a multiple of 8. Only the tensor's last one needs a mask, which is slow."""
    offsets = start + tl.arange(0, BLOCK)
    if start + BLOCK <= count:
        values = tl.load(x + offsets)
        values = values.to(tl.float32)
    else:
        values = tl.load(x + offsets, offsets < count, other=0.0)
        values = values.to(tl.float32)
    return values


@Kernel
def _logsumexp(totals, x, classes: tl.int64, count: tl.int64, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * classes
    run, top, total = first // ALIGNMENT, tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    while run * ALIGNMENT < first + classes:
        column = (run * ALIGNMENT - first).to(tl.int32) + tl.arange(0, BLOCK)
        values = _load_block(x, run * ALIGNMENT, count, BLOCK)
        values = tl.where((column >= 0) & (column < classes.to(tl.int32)), values, LOWEST)
        higher = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))
        top = higher
        run += BLOCK // ALIGNMENT
    tl.store(totals + tl.program_id(0), top + tl.log(total))


@Kernel
def _gradient(out, x, totals, labels, grad, classes: tl.int64, count: tl.int64, BLOCK: tl.constexpr):
    """A block is no longer than a row, so it holds the end of one and the start of the next."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    row = start // classes
    after = tl.minimum(row + 1, count // classes - 1)
    column = (start - row * classes).to(tl.int32) + tl.arange(0, BLOCK)
    stays = column < classes.to(tl.int32)
    label = tl.where(stays, tl.load(labels + row), tl.load(labels + after) + classes).to(tl.int32)
    total = tl.where(stays, tl.load(totals + row), tl.load(totals + after))
    factor = tl.where(stays, tl.load(grad + row), tl.load(grad + after))
    softmax = tl.exp(_load_block(x, start, count, BLOCK) - total)
    result = narrow(tl.where(column == label, softmax - 1, softmax) * factor, out.dtype.element_ty)
    offsets = start + tl.arange(0, BLOCK)
    if start + BLOCK <= count:
        tl.store(out + offsets, result)
    else:
        tl.store(out + offsets, result, offsets < count)


@launch_cache
def _launch(kernel: Kernel, rows: int, classes: int, *variant: object) -> Launch:
    block = min(_BLOCK, 1 << classes.bit_length() - 1)
    if kernel is _logsumexp:
        return Launch(kernel, rows, classes, rows * classes, max(block, ALIGNMENT.value))
    return Launch(kernel, -(-rows * classes // block), classes, rows * classes, block)


def logsumexp_into(totals: Tensor, x: Tensor) -> None:
    _launch(_logsumexp, *x.shape, x.dtype, x.device)(totals, x)


def softmax_gradient_into(out: Tensor, x: Tensor, totals: Tensor, labels: Tensor, grad: Tensor) -> None:
    _launch(_gradient, *x.shape, out.dtype, x.dtype, x.device)(out, x, totals, labels, grad)
