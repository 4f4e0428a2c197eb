"""A chain's convolution or Linear, forward and backward, each by the quickest route that gives the same values."""

from collections.abc import Callable, Hashable
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from ..kernels import convolution
from ..kernels.constants import on_device
from ..kernels.convolution import Geometry
from ..kernels.epilogue import BackwardPass, gate_gradient, lookup
from ..saved_tensors import Coded
from ..torch_internals import backward_number, convolution_backward, cudnn_shortcut

_SHORTCUTS: dict[Any, Any] = {}
_MAX_SHORTCUTS = 4096


def convolve(x: Tensor, weight: Tensor, geometry: Geometry, cudnn: Hashable) -> Tensor:
    """Convolve in the weight's type. `cudnn` is this forward's `cudnn_settings()`, or None to take no short cut."""
    shape, dtype, shortcut = weight.shape, weight.dtype, None
    if shape[1] <= convolution.STEM_CHANNELS and (y := convolution.stem(x, weight, geometry)) is not None:
        return y
    x = x if x.dtype == dtype else x.to(dtype)
    if dtype != torch.float32 and x.is_cuda and cudnn is not None:
        key = (x.shape, x.stride(), dtype, shape, weight.stride(), geometry, cudnn)
        if (shortcut := _SHORTCUTS.get(key, False)) is False:
            if len(_SHORTCUTS) > _MAX_SHORTCUTS:
                _SHORTCUTS.clear()
            shortcut = _SHORTCUTS[key] = cudnn_shortcut(x, weight, *geometry)
    return torch.convolution(x, weight, None, *geometry) if shortcut is None else shortcut(x, weight)


class Handover:
    """Lets a 1x1 convolution leave its input's gradient to the chain that made that input, which masks it as it goes.

    Autograd then passes zeros between the two. That is allowed only if nobody could ask for the tensor's gradient: no
    other code has been given the tensor, and none holds it any more.
    """

    def __init__(self) -> None:
        self.tensor: Callable[[], Tensor | None]  # a weak reference, from when the chain has closed
        self.is_exposed = False
        self.product: tuple[int, Tensor, Tensor, Tensor] | None = None

    def offer(self, grad: Tensor, weight: Tensor, shape: torch.Size) -> Tensor | None:
        """Return the zeros that stand for grad @ weight, or None if that must be computed now."""
        task = backward_number()
        if task is None or self.is_exposed or (self.product is not None and self.product[0] == task):
            return None
        self.product = task, grad, weight, _zero(grad.device, grad.dtype).expand(shape)
        return self.product[-1]

    def gate_gradient(self, back: BackwardPass) -> list[Tensor]:
        """Run `gate_gradient`, with the product that was offered in this backward among the gradients."""
        product, self.product = self.product, None
        if product is None or product[0] != backward_number():
            return gate_gradient(back)
        _, grad, weight, zeros = product
        others = [each for each in back[:2] if each is not None and each.data_ptr() != zeros.data_ptr()]
        other = reduce(torch.add, others) if others else None
        found = convolution.gated_input_gradient(grad, weight, back._replace(grad=zeros, twin=other))
        if found is not None:
            return found
        whole = torch.empty_like(zeros, memory_format=torch.channels_last)
        torch.mm(_pixels(grad), _pixels(weight), out=_pixels(whole))
        return gate_gradient(back._replace(grad=whole, twin=other))


@cache
def _zero(device: torch.device, dtype: torch.dtype) -> Tensor:
    return on_device(torch.zeros((), dtype=dtype, device="cpu"), device)


def layer_backward(
    grad: Tensor,
    coded: Coded,
    rounded: Tensor,
    geometry: Geometry | None,
    producer: Handover | None,
    for_x: bool,
    for_rounded: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the layer's input, which is `coded`, and of its rounded weight."""
    codes, grad_rounded = coded.codes, None
    if geometry is not None and not torch.compiler.is_compiling():
        if convolution.is_product(grad, codes, rounded, geometry):
            return _product_backward(grad, coded, rounded, producer, for_x, for_rounded)
        if for_rounded and rounded.shape[1] <= convolution.STEM_CHANNELS:
            grad_rounded = convolution.stem_weight_gradient(grad, *coded, rounded, geometry)
    decodes = for_rounded and grad_rounded is None
    if not (for_x or decodes):
        return None, grad_rounded
    x = lookup(*coded, grad.dtype) if decodes else torch.empty_like(codes, dtype=grad.dtype)
    if geometry is None:
        grad_rounded = grad.reshape(-1, rounded.shape[0]).T @ x.reshape(-1, rounded.shape[1]) if decodes else None
        return grad @ rounded if for_x else None, grad_rounded
    found = convolution_backward(grad, x, rounded, None, *geometry, (for_x, decodes, False))
    return found[0], found[1] if decodes else grad_rounded


def _product_backward(
    grad: Tensor, coded: Coded, rounded: Tensor, producer: Handover | None, for_x: bool, for_rounded: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Do the same for a 1x1 convolution, by our kernels or by cuBLAS, which launches in half of cuDNN's time."""
    (masks, decodes), x, grad_x, grad_rounded = convolution.product_kernels(grad, rounded), None, None, None
    rows = _pixels(grad)
    if for_rounded and decodes:
        grad_rounded = convolution.product_weight_gradient(grad, *coded)
    if for_rounded and grad_rounded is None:
        columns = _pixels(x := lookup(*coded, grad.dtype))
        grad_rounded = torch.mm(rows.t(), columns).view_as(rounded)
    if for_x and masks and producer is not None:
        grad_x = producer.offer(grad, rounded, coded.codes.shape)
    if for_x and grad_x is None:
        grad_x = torch.empty_like(coded.codes, dtype=grad.dtype) if x is None else x  # the decoded input has served
        torch.mm(rows, _pixels(rounded), out=_pixels(grad_x) if x is None else columns)
    return grad_x, grad_rounded


def _pixels(x: Tensor) -> Tensor:
    """View a channels-last tensor as a matrix with a column for each channel."""
    channels = x.shape[1]
    return x.as_strided((x.numel() // channels, channels), (channels, 1))
