"""The channels-last convolutions of half types that a back end may run itself: a network's first, and the 1x1 ones.

Each function returns None where torch's own convolution is to be used, which is their specification.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .backends import backend_for, falls_back
from .epilogue import BackwardPass

_HALVES = (torch.bfloat16, torch.float16)
_LAST = torch.channels_last
# Below these, a launch takes longer than the work.
MIN_STEM_PIXELS, MIN_PRODUCT_PIXELS = 1 << 18, 1 << 12
MAX_WEIGHTS = {"weight": 1 << 18, "input": 1 << 18}


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` that follow the bias."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


POINTWISE = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)


def _is_stem(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    if weight.shape[1] > 4 or geometry.groups > 1 or geometry.dilation != (1, 1) or torch.compiler.is_compiling():
        return False
    fits = weight.shape[0] % 8 == 0 and 1 < min(weight.shape[2:]) <= max(weight.shape[2:]) <= min(8, *x.shape[2:])
    is_last = any(each.is_contiguous(memory_format=_LAST) and not each.is_contiguous() for each in (x, weight))
    is_large = MIN_STEM_PIXELS <= x.numel() // x.shape[1] < 1 << 28
    return fits and is_last and is_large and weight.dtype in _HALVES and x.shape[1] == weight.shape[1]


@falls_back
def stem(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
    """Convolve an image of up to four channels. The result has the weight's type."""
    kernel = getattr(backend_for(x), "stem", None) if _is_stem(x, weight, geometry) else None
    return None if kernel is None else kernel(x, weight, geometry.stride, geometry.padding)


def is_product(grad: Tensor, codes: Tensor, weight: Tensor, geometry: Geometry | None) -> bool:
    """Return whether this is a 1x1 convolution whose input and output are matrices, with a row for each pixel."""
    if geometry != POINTWISE or weight.shape[2:] != (1, 1) or grad.dtype not in _HALVES or not grad.numel():
        return False
    return grad.is_contiguous(memory_format=_LAST) and codes.is_contiguous(memory_format=_LAST)


def has_product_kernel(grad: Tensor, weight: Tensor, which: str) -> bool:
    """Return whether a back end has, and gains from, the gradient of a product's "weight" or "input"."""
    outputs, inputs = weight.shape[:2]
    fits = (outputs | inputs) % 8 == 0 and outputs * inputs <= MAX_WEIGHTS[which]
    return fits and grad.numel() >= MIN_PRODUCT_PIXELS * outputs and hasattr(backend_for(grad), "weight_gradient")


@falls_back
def weight_gradient(
    grad: Tensor, codes: Tensor, tables: Tensor, row: int, weight: Tensor, geometry: Geometry
) -> Tensor | None:
    """Return the weight's gradient, in float32, for the input `tables[row][codes]`."""
    if is_product(grad, codes, weight, geometry) and has_product_kernel(grad, weight, "weight"):
        return backend_for(grad).weight_gradient(grad, codes, tables, row)
    kernel = getattr(backend_for(grad), "stem_gradient", None) if _is_stem(codes, weight, geometry) else None
    if kernel is None:
        return None
    return kernel(grad.contiguous(memory_format=_LAST), codes, tables, row, weight, geometry.stride, geometry.padding)


@falls_back
def gated_input_gradient(grad: Tensor, weight: Tensor, back: BackwardPass) -> list[Tensor] | None:
    """Return `gate_gradient` of a product's input gradient, which takes the place of `back.grad`."""
    kernel = getattr(backend_for(grad), "gated_input_gradient", None)
    return None if kernel is None or back.axis not in (-1, 1) else kernel(grad, weight, back)
