"""Pooling, as torch's own call wherever that has the same windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.ops import pooled_length, resample
from ...kernels.constants import on_device
from .layers import Sides, last_first, sides_of, spans_of
from .table import Ints, RefusedError, operator


@dataclass(frozen=True)
class _Windows:
    size: Sequence[int]
    kernel: Ints
    strides: Ints
    dilations: Ints
    sides: Sides
    ceil_mode: bool

    @staticmethod
    def of(
        x: Tensor,
        kernel: Ints,
        strides: Ints | None,
        dilations: Ints | None,
        auto_pad: str,
        pads: Ints | None,
        ceil: int,
    ) -> "_Windows":
        ones = [1] * len(kernel)
        sides = sides_of(auto_pad, pads, x.shape[2:], spans_of(kernel, dilations), strides or ones)
        rounds_up = bool(ceil) and auto_pad == "NOTSET"
        return _Windows(x.shape[2:], kernel, strides or ones, dilations or ones, sides, rounds_up)

    def axes(self) -> list[tuple[int, int, int, int, int]]:
        """Return each axis's length, span, stride and padding before and after."""
        spans = spans_of(self.kernel, self.dilations)
        return [(n, k, s, *pair) for n, k, s, pair in zip(self.size, spans, self.strides, self.sides, strict=True)]

    def counts(self) -> Ints:
        counts = [(n + a + b - k + self.ceil_mode * (s - 1)) // s + 1 for n, k, s, a, b in self.axes()]
        if not self.ceil_mode:
            return counts
        return [c - ((c - 1) * s >= n + a) for c, (n, _, s, a, _) in zip(counts, self.axes(), strict=True)]

    def torch_arguments(self) -> tuple[Ints, Ints, Ints, bool] | None:
        """Return the kernel, stride, padding and ceil_mode that give torch these windows, if any do."""
        for ceil_mode in (self.ceil_mode, not self.ceil_mode):
            counts = [pooled_length(n, k, s, a, ceil_mode) for n, k, s, a, _ in self.axes()]
            if counts == self.counts() and all(2 * a <= k for k, (a, _) in zip(self.kernel, self.sides, strict=True)):
                return self.kernel, self.strides, [a for a, _ in self.sides], ceil_mode
        return None

    def matrices(self, averages: bool, counts_padding: bool = False) -> list[np.ndarray]:
        """Return for each axis the weight of each input in each window."""
        found = []
        for (n, span, s, a, b), count, gap in zip(self.axes(), self.counts(), self.dilations, strict=True):
            places = np.arange(count)[:, None] * s - a + np.arange(0, span, gap)
            weights = (places[..., None] == np.arange(n)).sum(1)
            terms = (places < n + b).sum(1, keepdims=True) if counts_padding else weights.sum(1, keepdims=True)
            found.append(weights / np.maximum(terms, 1) if averages else weights)
        return found


def resampled(x: Tensor, matrices: Sequence[np.ndarray | None]) -> Tensor:
    """Apply an (outputs, inputs) matrix to each of x's last axes."""
    dtype = x.dtype if x.is_floating_point() else torch.float32
    given = [None if each is None else on_device(torch.tensor(each, dtype=dtype), x.device) for each in matrices]
    return resample(x, given) if dtype == x.dtype else resample(x.to(dtype), given).to(x.dtype)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    outputs: int = 1,
) -> list[Tensor]:
    windows = _Windows.of(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    pool, arguments = getattr(F, f"max_pool{len(kernel_shape)}d"), windows.torch_arguments()
    if outputs > 1 and (arguments is None or storage_order):
        raise RefusedError("gives indices by column, or with uneven padding. Export it without the indices")
    if arguments is None:
        axes = zip(windows.axes(), windows.counts(), strict=True)
        sides = [(a, max((count - 1) * s + k - n - a, 0)) for (n, k, s, a, _), count in axes]
        x = F.pad(x, last_first(sides), value=-math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
        arguments = kernel_shape, windows.strides, [0] * len(sides), False
    if outputs == 1:
        return [pool(x, *arguments[:3], windows.dilations, arguments[3])]
    y, indices = pool(x, *arguments[:3], windows.dilations, arguments[3], return_indices=True)
    planes = torch.arange(x.shape[0] * x.shape[1], device=x.device).reshape(*x.shape[:2], *[1] * len(kernel_shape))
    return [y, indices + planes * math.prod(x.shape[2:])]


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    windows = _Windows.of(x, kernel_shape, strides, None, "NOTSET", pads, False)
    size = [(n - 1) * s + k - a - b for n, k, s, a, b in windows.axes()]
    if output_shape and output_shape[2:] != size:
        raise RefusedError("has an output_shape on whose indices ONNX's runtimes disagree. Pool a map of even sides")
    flat = x.new_zeros(x.shape[0] * x.shape[1] * math.prod(size))
    return flat.scatter(0, indices.flatten(), x.flatten()).reshape(*x.shape[:2], *size)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    windows = _Windows.of(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    pool, arguments = getattr(F, f"avg_pool{len(kernel_shape)}d"), windows.torch_arguments()
    is_even = all(a == b for a, b in windows.sides)
    if max(windows.dilations) == 1 and arguments is not None and (is_even or not count_include_pad):
        return pool(x, *arguments, bool(count_include_pad))
    if max(windows.dilations) == 1 and count_include_pad and not windows.ceil_mode:
        return pool(F.pad(x, last_first(windows.sides)), kernel_shape, windows.strides)
    axes = zip(windows.axes(), windows.counts(), strict=True)
    if count_include_pad and any((count - 1) * s + k > n + a + b for (n, k, s, a, b), count in axes):
        raise RefusedError("has windows past its padding, on whose size ONNX's runtimes disagree. Use ceil_mode=0")
    return resampled(x, windows.matrices(True, bool(count_include_pad)))


@operator("LpPool")
def lp_pool(
    x: Tensor,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    windows = _Windows.of(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    return resampled(x.abs().pow(p), windows.matrices(False)).pow(1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.dim())), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, p: int = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.dim())), keepdim=True)
