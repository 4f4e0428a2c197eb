"""Affine rounding on any device. Nothing here is differentiable, and nothing waits for a GPU.

A grid is four float32 numbers: the scale, its reciprocal, and the lowest and highest multiple of it that a code holds.

    n = clamp(round_half_even(x * reciprocal), lowest, highest)      level = n * scale      code = n - lowest

With several grids, x is read as (rows, -1). The plain-torch forms in this file are the specification.
"""

import torch
from torch import Tensor

from .backends import backend_for
from .layout import by_rows, pieces
from .reference import as_double
from .tracing import opaque

SCALE, INVERSE, LOWEST, HIGHEST = range(4)
LEAST_SCALE, SCALE_OF_NOTHING = 6.1e-5, 0.1  # FBGEMM's
LEAST_SYMMETRIC_SCALE = 2.0**-23  # PyTorch's. Small weights on large inputs would have few levels above FBGEMM's
MOST_BIAS = 2.0**30  # which leaves the other half of an int32 to the products


@opaque(fake=lambda low, high, bits, symmetric: low.new_empty((*low.shape, 4), dtype=torch.float32))
def grid_between(low: Tensor, high: Tensor, bits: int, symmetric: bool) -> Tensor:
    """A grid for each pair of bounds, which have one shape and type. A bound that is not finite counts as 0."""
    out, top = low.new_empty((*low.shape, 4), dtype=torch.float32), 2 ** (bits - symmetric) - 1
    if low.numel():
        getattr(backend_for(low), "grid_into", _grid_into)(out, low.contiguous(), high.contiguous(), top, symmetric)
    return out


def _grid_into(out: Tensor, low: Tensor, high: Tensor, top: int, symmetric: bool) -> None:
    below, above = (as_double(each).nan_to_num(0.0, 0.0, 0.0).clamp(min=0) for each in (-low, high))
    steps = torch.full_like(below, top)  # a tensor, since CUDA divides by a number through its reciprocal
    scale = ((below.maximum(above) if symmetric else below + above) / steps).float()
    lowest = -(steps if symmetric else (below / scale).where(scale > 0, 0.0).round().clamp(0, top)).float()
    scale = scale.clamp(min=LEAST_SYMMETRIC_SCALE if symmetric else LEAST_SCALE).where(scale > 0, SCALE_OF_NOTHING)
    out.copy_(torch.stack([scale, scale.reciprocal(), lowest, -lowest if symmetric else lowest + top], -1))


def weight_grid(peaks: Tensor, biases: Tensor | None, bits: int) -> Tensor:
    """Symmetric grids that hold the weights' largest magnitudes, and the biases too, given in units of the input.

    Weights of zero get the finest scale, since their bias counts in it.
    """
    top = 2 ** (bits - 1) - 1
    peaks = peaks.float().clamp(min=LEAST_SYMMETRIC_SCALE)
    if biases is not None:
        peaks = peaks.maximum(biases.float().nan_to_num(0.0, 0.0) * (top / MOST_BIAS))
    return grid_between(peaks, peaks, bits, True)


def _like(x: Tensor, grid: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(by_rows(x, grid.numel() // 4), dtype=dtype)


def _run(x: Tensor, grid: Tensor, dtype: torch.dtype, masks: bool = False) -> tuple[Tensor, Tensor | None]:
    x = by_rows(x, grid.numel() // 4)
    out, passes = torch.empty_like(x, dtype=dtype), torch.empty_like(x, dtype=torch.bool) if masks else None
    if x.numel():
        backend = None if torch.float64 in (x.dtype, dtype) else backend_for(x)
        getattr(backend, "affine_into", _affine_into)(out, passes, x, grid.contiguous())
    return out, passes


@opaque(fake=lambda x, grid: _like(x, grid, x.dtype))
def round_to_grid(x: Tensor, grid: Tensor) -> Tensor:
    """Each value's nearest level. NaN and infinity pass through."""
    return _run(x, grid, x.dtype)[0]


@opaque(fake=lambda x, grid: (_like(x, grid, x.dtype), _like(x, grid, torch.bool)))
def round_and_mask(x: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """The levels, and which values were not clipped."""
    levels, passes = _run(x, grid, x.dtype, masks=True)
    assert passes is not None
    return levels, passes


@opaque(fake=lambda x, grid: _like(x, grid, torch.uint8))
def encode_on_grid(x: Tensor, grid: Tensor) -> Tensor:
    """NaN takes zero's code."""
    return _run(x, grid, torch.uint8)[0]


@opaque(fake=_like)
def decode_from_grid(codes: Tensor, grid: Tensor, dtype: torch.dtype) -> Tensor:
    return _run(codes, grid, dtype)[0]


def _affine_into(out: Tensor, passes: Tensor | None, x: Tensor, grid: Tensor) -> None:
    """A uint8 tensor holds codes, and a floating one values."""
    scale, inverse, lowest, highest = grid.view(-1, 4).split(1, 1)
    for source, target, *mask in pieces(len(scale), x, out, *([] if passes is None else [passes])):
        if not x.is_floating_point():
            target.copy_((source + lowest) * scale)
            continue
        nearest = (source * inverse).round().nan_to_num(0.0)
        steps = nearest.clamp(lowest, highest)
        levels = (steps.float() * scale).to(x.dtype).where(source.isfinite(), source)
        target.copy_(levels if out.is_floating_point() else steps - lowest)
        if mask:
            mask[0].copy_((steps == nearest) | ~source.isfinite())
