"""The channels-last convolutions of half types that a back end may run itself: a network's first, and the 1x1 ones.

Each function returns None where torch's own convolution is to be used, which is their specification.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import backend_for, falls_back
from .epilogue import BackwardPass

_HALVES = (torch.bfloat16, torch.float16)
_LAST = torch.channels_last
STEM_CHANNELS = 4
# Below these, a launch takes longer than the work.
MIN_STEM_PIXELS, MIN_PRODUCT_PIXELS = 1 << 18, 1 << 16
_MIN_GATED_CHANNELS = 32


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` that follow the bias."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


POINTWISE = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)


@cache
def _is_hopper(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9


def _kernels(x: Tensor) -> Any:
    """Return x's back end if it has these kernels. Their tiles suit an H100 or H200, and need its shared memory."""
    backend = backend_for(x)
    return backend if hasattr(backend, "stem") and (x.is_cpu or _is_hopper(x.device)) else None


def _is_stem(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    is_plain = geometry.groups == 1 and geometry.dilation == (1, 1)
    if weight.shape[1] > STEM_CHANNELS or not is_plain or torch.compiler.is_compiling():
        return False
    fits = weight.shape[0] % 8 == 0 and 1 < min(weight.shape[2:]) <= max(weight.shape[2:]) <= min(8, *x.shape[2:])
    is_last = any(each.is_contiguous(memory_format=_LAST) and not each.is_contiguous() for each in (x, weight))
    is_large = MIN_STEM_PIXELS <= x.numel() // x.shape[1] < 1 << 28
    return fits and is_last and is_large and weight.dtype in _HALVES and x.shape[1] == weight.shape[1]


@falls_back
def stem(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
    """Convolve an image of up to four channels. The result has the weight's type."""
    kernels = _kernels(x) if _is_stem(x, weight, geometry) else None
    return None if kernels is None else kernels.stem(x, weight, geometry.stride, geometry.padding)


def is_product(grad: Tensor, codes: Tensor, weight: Tensor, geometry: Geometry | None) -> bool:
    """Return whether this is a 1x1 convolution whose input and output are matrices, with a row for each pixel."""
    if geometry != POINTWISE or weight.shape[2:] != (1, 1) or grad.dtype not in _HALVES or not grad.numel():
        return False
    is_last = grad.is_contiguous(memory_format=_LAST) and codes.is_contiguous(memory_format=_LAST)
    return is_last and weight.is_contiguous()


def may_gate_product(x: Tensor) -> bool:
    """Return whether x is large enough for `gated_input_gradient`, if a product reads it."""
    return x.numel() >= _MIN_GATED_CHANNELS * MIN_PRODUCT_PIXELS and x.dtype in _HALVES


def product_kernels(grad: Tensor, weight: Tensor) -> tuple[bool, bool]:
    """Return whether our kernels gain on a product's two gradients. cuBLAS wins once memory is not the limit."""
    outputs, inputs, _, _ = weight.shape
    if grad.numel() < MIN_PRODUCT_PIXELS * outputs or (outputs | inputs) % 8 or _kernels(grad) is None:
        return False, False
    return inputs >= _MIN_GATED_CHANNELS and inputs * outputs <= 1 << 14, outputs <= (256 if inputs <= 64 else 128)


@falls_back
def product_weight_gradient(grad: Tensor, codes: Tensor, tables: Tensor, row: int) -> Tensor | None:
    """Return the gradient of a product's weight, in float32, for the input `tables[row][codes]`."""
    kernels = _kernels(grad)
    return None if kernels is None else kernels.weight_gradient(grad, codes, tables, row)


@falls_back
def stem_weight_gradient(
    grad: Tensor, codes: Tensor, tables: Tensor, row: int, weight: Tensor, geometry: Geometry
) -> Tensor | None:
    """Do the same for a convolution that `stem` would run."""
    kernels = _kernels(grad) if _is_stem(codes, weight, geometry) else None
    if kernels is None:
        return None
    grad = grad.contiguous(memory_format=_LAST)
    return kernels.stem_gradient(grad, codes, tables, row, weight, geometry.stride, geometry.padding)


@falls_back
def gated_input_gradient(grad: Tensor, weight: Tensor, back: BackwardPass) -> list[Tensor] | None:
    """Return `gate_gradient` of a product's input gradient, which takes the place of `back.grad`."""
    kernels = _kernels(grad)
    return None if kernels is None or back.axis not in (-1, 1) else kernels.gated_input_gradient(grad, weight, back)
