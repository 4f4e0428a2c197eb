"""The backward of the fused path. It keeps codes where autograd would keep floats."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import PlanError
from ...kernels import pooling
from ...kernels.epilogue import gate_gradient, lookup
from ...kernels.layout import channel_sums
from ...kernels.weights import SCALE, unfold

_convolution_backward = torch.ops.aten.convolution_backward.default


def _first_order_only() -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise PlanError("The fused path has no second derivative. For create_graph=True, use prepare(..., fuse=False).")


class Geometry(NamedTuple):
    """A convolution's, with one entry for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Weighted(torch.autograd.Function):
    """A convolution or Linear on `levels`, without its bias, which it hands on as a second output.

    If the bias gets no gradient, it was added to the first output behind autograd's back, and shares its gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        levels: Tensor,
        rounded_bias: Tensor | None,
        folds: Tensor | None,
        codes: Tensor | None,
        tables: Tensor | None,
        numbers: tuple[Geometry | None, int, int],
    ) -> tuple[Tensor, Tensor | None]:
        ctx.geometry, ctx.row, ctx.first_channel = numbers
        ctx.has_bias = rounded_bias is not None
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(levels, codes, tables, None if folds is None else weight, folds)
        if (g := ctx.geometry) is None:
            y = F.linear(x, levels)
        else:
            y = torch.convolution(x, levels, None, g.stride, g.padding, g.dilation, False, (0,) * len(g.stride), g.groups)
        if torch.compiler.is_compiling():
            return y, None if rounded_bias is None else rounded_bias.clone()
        # Views made in here, and inputs, could not be changed in place later.
        return y.detach(), None if rounded_bias is None else rounded_bias.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_bias: Tensor | None) -> tuple[Tensor | None, ...]:
        _first_order_only()
        if grad is None:
            return (None,) * 11
        levels, codes, tables, weight, folds = ctx.saved_tensors
        for_x, for_weight, for_bias, for_gamma, for_beta = ctx.needs_input_grad[:5]
        g, for_levels = ctx.geometry, for_weight or for_gamma
        x = lookup(codes, tables, ctx.row, grad.dtype) if for_levels else torch.empty_like(codes, dtype=grad.dtype)
        if g is None:
            grad_x = grad @ levels if for_x else None
            grad_weight = grad.reshape(-1, levels.shape[0]).T @ x.reshape(-1, levels.shape[1]) if for_levels else None
        else:
            none, wanted = (0,) * len(g.stride), (for_x, for_levels, False)
            grad_x, grad_weight, _ = _convolution_backward(
                grad, x, levels, None, g.stride, g.padding, g.dilation, False, none, g.groups, wanted
            )
        if grad_bias is None and ctx.has_bias and (for_bias or for_gamma or for_beta):
            grad_bias = channel_sums(grad, grad.dim() - 1 if g is None else 1)
        grad_gamma = grad_beta = None
        if folds is not None:
            if grad_weight is not None:
                grad_weight, grad_gamma = unfold(grad_weight, grad_bias, weight, folds, ctx.first_channel)
            grad_beta = grad_bias
            if for_bias:
                grad_bias = grad_bias * folds[SCALE, ctx.first_channel : ctx.first_channel + levels.shape[0]]
        found = (grad_x, grad_weight, grad_bias, grad_gamma, grad_beta)
        return (*[each if needed else None for each, needed in zip(found, ctx.needs_input_grad[:5], strict=True)], *(None,) * 6)


class Epilogue(torch.autograd.Function):
    """Connects `out`, which the kernel has already filled, to what it was made from.

    The second output is the same memory. A tensor's second reader takes it, so that the two gradients arrive apart
    and are added inside the kernel.
    """

    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        source: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        codes: Tensor | None,
        slopes: Tensor | None,
        numbers: tuple[int, float, int],
    ) -> tuple[Tensor, Tensor | None]:
        ctx.row, ctx.slope, ctx.axis = numbers
        ctx.save_for_backward(codes, slopes)
        if torch.compiler.is_compiling():
            return out.clone(), None  # the compiler removes the copy
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(out)
        return out, out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, twin: Tensor | None) -> tuple[Tensor | None, ...]:
        _first_order_only()
        if grad is None:
            grad, twin = twin, None
        if grad is None:
            return (None,) * 7
        codes, slopes = ctx.saved_tensors
        _, for_source, for_bias, for_residual = ctx.needs_input_grad[:4]
        axis = ctx.axis if for_bias else -1
        if codes is not None:
            grad, sums = gate_gradient(grad, twin, codes, slopes, ctx.row, ctx.slope, axis)
        else:
            grad = grad if twin is None else grad + twin
            sums = channel_sums(grad, axis)
        return None, grad if for_source else None, sums if for_bias else None, grad if for_residual else None, None, None, None


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: list[int], size: list[int]) -> Tensor:
        ctx.window, ctx.size, ctx.channels_last = window, list(x.shape[2:]), not x.is_contiguous()
        out, places = pooling.max_pool(x, window, size, ctx.channels_last)
        ctx.save_for_backward(places)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        _first_order_only()
        (places,) = ctx.saved_tensors
        return pooling.spread_gradient(grad, places, ctx.window, ctx.size, ctx.channels_last), None, None
