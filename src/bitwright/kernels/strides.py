"""Stride helpers. Kernels read storage from first element to last, whatever order the dimensions are in."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..torch_internals import is_jit_tracing

_PIECE = 1 << 22


def is_dense(x: Tensor) -> bool:
    """Return whether x fills one block of memory, without gaps or overlaps."""
    if x.is_contiguous():
        return True
    if type(x) is not Tensor or torch.compiler.is_compiling() or is_jit_tracing():  # its sizes may be symbols
        return x.is_contiguous(memory_format=torch.channels_last) or x.permute(_by_stride(x)).is_contiguous()
    return fills_block(x.shape, x.stride())


@lru_cache(maxsize=1024)
def fills_block(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Do as `is_dense` does, for sizes that are plain numbers."""
    filled = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != filled:
            return False
        filled *= size
    return True


def dense(x: Tensor) -> Tensor:
    """Return x if it is dense, or else a dense copy with the same dimension order."""
    return x if is_dense(x) else x.clone(memory_format=torch.preserve_format)


def flattened(x: Tensor) -> Tensor:
    """View a dense tensor's memory as one axis."""
    return x.as_strided((x.numel(),), (1,))


def dense_strides(x: Tensor) -> tuple[int, ...]:
    """Return the strides that `dense(x)` has."""
    return (x if is_dense(x) else torch.empty_like(x, device="meta")).stride()


def has_dense_rows(x: Tensor) -> bool:
    """Return whether x is dense, with its first axis outermost."""
    if x.is_contiguous():
        return True
    return x.is_contiguous(memory_format=torch.channels_last_3d if x.dim() == 5 else torch.channels_last)


def by_rows(x: Tensor, count: int) -> Tensor:
    """Return x, or a copy, whose memory holds the rows of `x.reshape(count, -1)` one after another.

    Within a row the elements may be in any order.
    """
    if count == 1:
        return dense(x)
    return x if x.dim() and x.shape[0] % count == 0 and has_dense_rows(x) else x.contiguous()


def memory_order(x: Tensor) -> list[int]:
    """Return a dense tensor's axes, outermost first."""
    if x.is_contiguous():
        return list(range(x.dim()))
    if x.is_contiguous(memory_format=torch.channels_last):
        return [0, 2, 3, 1]
    return _by_stride(x)


def _by_stride(x: Tensor) -> list[int]:
    """Return the axes, longest stride first. Dynamo can compare symbolic strides, but `sorted` cannot."""
    order: list[int] = []
    for axis in range(x.dim()):
        order.insert(len([other for other in order if x.stride(other) >= x.stride(axis)]), axis)
    return order


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    """Swap the input and output channels of a transposed convolution's weight. This is its own inverse."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])


def rows(x: Tensor, count: int = 1) -> Tensor:
    """View a dense tensor's memory as (count, -1), detached."""
    width = x.numel() // count
    return x.detach().as_strided((count, width), (width, 1))


def pieces(count: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split dense tensors into matching chunks of `count` rows each, so that wide temporaries stay small."""
    return zip(*(rows(x, count).split(_PIECE, dim=1) for x in tensors), strict=True)


def same_order(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors of one shape have equal strides, ignoring axes of length 1."""
    if a.stride() == b.stride():
        return True
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def laid_out_like(x: Tensor, like: Tensor) -> Tensor:
    """Return x, or a copy with the strides of the dense tensor `like`."""
    return x if same_order(x, like) else torch.empty_like(like, dtype=x.dtype).copy_(x)


def channel_stride(shape: Sequence[int], strides: Sequence[int], axis: int) -> int:
    """Return how many consecutive elements of a dense tensor's memory share a channel."""
    return strides[axis] if shape[axis] > 1 else math.prod(shape)


def channel_sums(x: Tensor, axis: int) -> Tensor:
    """Sum x over every axis but `axis`, to float32 (1, channels). An axis of -1 gives an empty (1, 0)."""
    if axis < 0:
        return x.new_empty((1, 0), dtype=torch.float32)
    return x[None].sum([each for each in range(x.dim() + 1) if each != axis + 1], dtype=torch.float32)[None]
