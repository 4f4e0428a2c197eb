"""Memory layout. Kernels walk storage from first element to last, whatever order the dimensions are in."""

from collections.abc import Iterator

import torch
from torch import Tensor

_PIECE = 1 << 22


def is_dense(x: Tensor) -> bool:
    """Whether x fills one stretch of memory, without gaps or repeats."""
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return True
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()


def dense(x: Tensor) -> Tensor:
    """x, or a copy without gaps that keeps the order of its dimensions."""
    return x if is_dense(x) else x.clone(memory_format=torch.preserve_format)


def rows(x: Tensor, count: int = 1) -> Tensor:
    """A dense tensor's memory as (count, -1)."""
    width = x.numel() // count
    return x.detach().as_strided((count, width), (width, 1))


def pieces(count: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching stretches of dense tensors, as `count` rows each, so that wide temporaries stay small."""
    return zip(*(rows(x, count).split(_PIECE, dim=1) for x in tensors), strict=True)
