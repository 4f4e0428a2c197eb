"""2-D max pooling that keeps one byte for each output: the maximum's place inside its window.

`window` is kernel, stride and padding, each as height and width. Tensors are contiguous or channels-last.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import backend_for
from .layout import laid_out_like
from .tracing import opaque

MOST_WINDOW = 256
MOST_ELEMENTS = 2**31 - 2**16  # the kernels count in 32 bits


def _empty(like: Tensor, size: list[int], dtype: torch.dtype, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty((*like.shape[:2], *size), dtype=dtype, device=like.device, memory_format=layout)


def _outputs(x: Tensor, window: list[int], size: list[int], channels_last: bool) -> tuple[Tensor, Tensor]:
    return _empty(x, size, x.dtype, channels_last), _empty(x, size, torch.uint8, channels_last)


def _corners(places: Tensor, window: list[int], width: int) -> Tensor:
    """The index, in an input plane, of each window's first cell."""
    rows, columns = (
        torch.arange(places.shape[2 + i], device=places.device) * window[2 + i] - window[4 + i] for i in (0, 1)
    )
    return rows[:, None] * width + columns


@opaque(fake=_outputs)
def max_pool(x: Tensor, window: list[int], size: list[int], channels_last: bool) -> tuple[Tensor, Tensor]:
    """The maxima, of `size`, and their places. Of equal values the first wins, as in torch."""
    out, places = _outputs(x, window, size, channels_last)
    if kernel := getattr(backend_for(x), "max_pool_into", None):
        kernel(out, places, x, window, channels_last)
        return out, places
    maxima, indices = F.max_pool2d(x.detach(), window[:2], window[2:4], window[4:], ceil_mode=True, return_indices=True)
    cut = (..., slice(size[0]), slice(size[1]))
    offsets = indices[cut].sub_(_corners(places, window, x.shape[3]))
    by_offset = torch.zeros(window[0] * x.shape[3] + window[1], dtype=torch.uint8, device=x.device)
    cells = _cells(window, x.shape[3], x.device)
    by_offset[cells] = torch.arange(len(cells), device=x.device).to(torch.uint8)  # cells that coincide are alike
    return out.copy_(maxima[cut]), places.copy_(by_offset[offsets])


def _cells(window: list[int], width: int, device: torch.device) -> Tensor:
    """How far each cell of a window is from its first."""
    return (torch.arange(window[0], device=device)[:, None] * width + torch.arange(window[1], device=device)).flatten()


@opaque(fake=lambda grad, places, window, size, channels_last: _empty(grad, size, grad.dtype, channels_last))
def spread_gradient(grad: Tensor, places: Tensor, window: list[int], size: list[int], channels_last: bool) -> Tensor:
    """The gradient of an input of `size`."""
    out, grad = _empty(grad, size, grad.dtype, channels_last), laid_out_like(grad, places)
    if kernel := getattr(backend_for(grad), "spread_gradient_into", None):
        kernel(out, grad, places, window, channels_last)
        return out
    indices = _cells(window, size[1], grad.device)[places.int()].add_(_corners(places, window, size[1]))
    out.zero_().flatten(2).scatter_add_(2, indices.flatten(2), grad.flatten(2))
    return out
