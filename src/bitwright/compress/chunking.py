"""A convolution whose backward restores its input a few samples at a time, to lower the peak memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..graph.ops import OPS_BY_FUNCTION, Call, per_axis
from ..saved_tensors import Saved
from ..torch_internals import convolution_backward, packed_in
from .codecs import Codes


def chunked(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], max_bytes: int) -> Tensor | None:
    """Run the call as a `ChunkedConvolution`. Return None unless it trains a convolution on over `max_bytes`."""
    op = OPS_BY_FUNCTION.get(function)
    if op is None or op.name != "conv" or (args[0] if args else kwargs["input"]).nbytes <= max_bytes:
        return None
    x, weight, bias, stride, padding, dilation, groups = Call(function, op, args, kwargs).positional()
    if x.dim() != weight.dim() or isinstance(padding, str) or not weight.requires_grad:
        return None
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = (None if each is None else each.to(dtype) for each in (x, weight, bias))
    axes = x.dim() - 2
    geometry = (*(per_axis(each, axes) for each in (stride, padding, dilation)), False, (0,) * axes, groups)
    return ChunkedConvolution.apply(x, weight, bias, geometry, max(len(x) * max_bytes // x.nbytes, 1))


class ChunkedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any, samples: int) -> Tensor:
        ctx.geometry, ctx.samples = geometry, samples
        ctx.save_for_backward(x, weight)
        return torch.convolution(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = list(ctx.needs_input_grad[:3])
        saved = packed_in(ctx, "tensors")
        if torch.is_grad_enabled() or not saved or not _can_split(saved[0]):
            return *convolution_backward(grad, *ctx.saved_tensors, [grad.shape[1]], *ctx.geometry, wanted), None, None
        x, weight, width = saved[0], saved[1].restore(), saved[0].strides[0]
        grad_x = grad.new_empty_strided(x.shape, x.strides) if wanted[0] else None
        sums = [torch.zeros_like(weight, dtype=torch.float32), grad.new_zeros(grad.shape[1], dtype=torch.float32)]
        for start in range(0, len(grad), ctx.samples):
            part = grad[start : start + ctx.samples]
            values = x.form.part(start * width, (start + len(part)) * width, x.dtype)
            values = values.as_strided((len(part), *x.shape[1:]), x.strides)
            own, *shared = convolution_backward(part, values, weight, [grad.shape[1]], *ctx.geometry, wanted)
            if grad_x is not None:
                grad_x[start : start + len(part)] = own
            for total, each, needed in zip(sums, shared, wanted[1:], strict=True):
                if needed:
                    total += each
        return grad_x, *(total if needed else None for total, needed in zip(sums, wanted[1:], strict=True)), None, None


def _can_split(x: Any) -> bool:
    """Return whether x is kept as codes, with the batch axis outermost."""
    if not isinstance(x, Saved) or not isinstance(x.form, Codes) or x.strides is None:
        return False
    return x.strides[0] * x.shape[0] == x.form.layout.count
