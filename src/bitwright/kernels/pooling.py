"""2-D max pooling that saves one byte per output: the index of the maximum inside its window.

`window` is kernel, stride and padding, each as height and width. Tensors are contiguous or channels-last.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import backend_for, opaque
from .strides import laid_out_like

MAX_WINDOW = 256  # cells; an index must fit a byte
MAX_ELEMENTS = 2**31 - 2**16  # the kernels count in 32 bits


def _empty(like: Tensor, size: list[int], dtype: torch.dtype, channels_last: bool) -> Tensor:
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty((*like.shape[:2], *size), dtype=dtype, device=like.device, memory_format=memory_format)


def _outputs(x: Tensor, window: list[int], size: list[int], channels_last: bool) -> tuple[Tensor, Tensor]:
    return _empty(x, size, x.dtype, channels_last), _empty(x, size, torch.uint8, channels_last)


def _corners(argmax: Tensor, window: list[int], width: int) -> Tensor:
    """Return the index of each window's first cell in an input plane."""
    rows, columns = (
        torch.arange(argmax.shape[2 + i], device=argmax.device) * window[2 + i] - window[4 + i] for i in (0, 1)
    )
    return rows[:, None] * width + columns


@opaque(fake=_outputs)
def max_pool(x: Tensor, window: list[int], size: list[int], channels_last: bool) -> tuple[Tensor, Tensor]:
    """Return the maxima, of spatial `size`, and their uint8 indices. Of equal values the first wins, as in torch."""
    out, argmax = _outputs(x, window, size, channels_last)
    if kernel := getattr(backend_for(x), "max_pool_into", None):
        kernel(out, argmax, x, window, channels_last)
        return out, argmax
    maxima, indices = F.max_pool2d(x.detach(), window[:2], window[2:4], window[4:], ceil_mode=True, return_indices=True)
    cut = (..., slice(size[0]), slice(size[1]))
    offsets = indices[cut].sub_(_corners(argmax, window, x.shape[3]))
    by_offset = torch.zeros(window[0] * x.shape[3] + window[1], dtype=torch.uint8, device=x.device)
    cells = _cells(window, x.shape[3], x.device)
    by_offset[cells] = torch.arange(len(cells), device=x.device).to(torch.uint8)  # on equal offsets, either will do
    return out.copy_(maxima[cut]), argmax.copy_(by_offset[offsets])


def _cells(window: list[int], width: int, device: torch.device) -> Tensor:
    """Return the offset of each cell of a window from its first cell."""
    return (torch.arange(window[0], device=device)[:, None] * width + torch.arange(window[1], device=device)).flatten()


@opaque(fake=lambda grad, argmax, window, size, channels_last: _empty(grad, size, grad.dtype, channels_last))
def spread_gradient(grad: Tensor, argmax: Tensor, window: list[int], size: list[int], channels_last: bool) -> Tensor:
    """Return the gradient of `max_pool`'s input, whose spatial size is `size`."""
    out, grad = _empty(grad, size, grad.dtype, channels_last), laid_out_like(grad, argmax)
    if kernel := getattr(backend_for(grad), "spread_gradient_into", None):
        kernel(out, grad, argmax, window, channels_last)
        return out
    indices = _cells(window, size[1], grad.device)[argmax.int()].add_(_corners(argmax, window, size[1]))
    out.zero_().flatten(2).scatter_add_(2, indices.flatten(2), grad.flatten(2))
    return out
