"""Tensors of any rank, as the maps in which the chip holds them. The order of the elements is the same."""

import math
from collections.abc import Sequence

from torch import Tensor

from ...graph.ops import Arguments
from .builder import Builder, Unsupported


def map_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    """Return the channels, height and width for a shape. All axes before the last two count as channels."""
    if len(shape) < 4:
        return shape[1], math.prod(shape[2:]), 1
    return math.prod(shape[1:-2]), shape[-2], shape[-1]


def as_map(net: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    """`shape` is the tensor's own. x may be held in another."""
    return net.reshape(x, *map_shape(shape))


def channel_axes(rank: int) -> range:
    return range(1, max(rank - 2, 2))


def input_shape(op: Arguments, x: Tensor) -> tuple[int, ...]:
    """A rewrite gets the tensor itself, and no shapes."""
    return op["input_shapes"][0] if "input_shapes" in op else tuple(x.shape)


def axis_of(dim: int, rank: int) -> int:
    if dim % rank == 0:
        raise Unsupported("nothing on NNIE may touch the batch axis. Use another axis")
    return int(dim % rank)


def squarish(count: int) -> tuple[int, int]:
    """Return the sides of the most nearly square map with so many pixels."""
    height = max(each for each in range(1, math.isqrt(count) + 1) if count % each == 0)
    return height, count // height
