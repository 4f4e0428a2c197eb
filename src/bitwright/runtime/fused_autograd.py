"""The autograd functions of the fused executor. They keep codes where autograd would keep floats."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import PlanError
from ..kernels import pooling
from ..kernels.epilogue import BackwardPass, gate_gradient, lookup, partial_sums
from ..kernels.weights import SCALE, unfold
from ..torch_internals import convolution_backward, direct_apply

_SECOND_ORDER = "The fused path has no second derivative. For create_graph=True, use prepare(..., fuse=False)."


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` that follow the bias."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


_POINTWISE = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)
_MAX_PIXELS = 1 << 18


class ChainInfo(NamedTuple):
    """What a chain's backward needs, apart from its large tensors."""

    compiling: bool
    wants_twin: bool
    # The activation.
    slopes: Tensor | None
    slope_row: int
    slope: float
    order: list[int]  # of the axes in memory, if there is a gate
    splits: bool  # whether the sum's own operand can be clipped
    # The layer, if the chain has one.
    axis: int  # of the channels, or -1 if there is no bias
    geometry: Geometry | None  # None for a Linear
    tables: Tensor | None  # decode its input
    row: int
    folds: Any  # set if a BatchNorm is folded in
    first_channel: int


class Chain(torch.autograd.Function):
    """Connects `out`, which has already been computed, to what it was made from.

    A twin is a second output in the same memory. A tensor's second reader takes it, so that the two gradients arrive
    apart and are added inside the kernel.
    """

    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        kept: tuple[Tensor | None, ...],
        info: ChainInfo,
    ) -> Any:
        """Save `kept` and return `out`.

        `kept` is the codes that hold a mask or pick a slope, the gate, the codes of x, and the rounded weight.
        """
        ctx.info = info
        ctx.save_for_backward(*kept, None if info.folds is None else weight)
        if info.compiling:
            return out.clone()  # the compiler removes the copy
        ctx.mark_dirty(out)
        if not info.wants_twin:
            return out
        ctx.set_materialize_grads(False)
        return out, out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any, twin: Tensor | None = None) -> tuple[Tensor | None, ...]:
        info: ChainInfo = ctx.info
        if not info.compiling and torch.is_grad_enabled():
            raise PlanError(_SECOND_ORDER)
        if grad is None:
            grad, twin = twin, None
            if grad is None:
                return (None,) * 9
        mask, gate, codes, rounded, weight = ctx.saved_tensors
        _, for_x, for_residual, for_weight, for_bias, for_gamma, for_beta, _, _ = ctx.needs_input_grad
        unfolds = info.folds is not None and (for_weight or for_gamma)
        axis = info.axis if unfolds or for_bias or for_beta else -1
        grad_residual = grad
        if mask is not None or gate is not None:
            back = BackwardPass(
                grad, twin, mask, gate, info.slopes, info.order, info.slope_row, info.slope, axis, info.splits
            )
            sums, *grads = gate_gradient(back)
            grad, grad_residual = grads[0], grads[-1]
        elif axis >= 0:
            sums = partial_sums(grad, axis)
        grad_weight: Any = None
        grad_x, grad_bias, grad_gamma, grad_beta = grad, None, None, None
        if rounded is not None:
            grad_x, grad_weight = _layer_backward(grad, codes, rounded, info, for_x, for_weight or for_gamma)
        if unfolds:
            grad_weight, grad_gamma, grad_beta = unfold(grad_weight, sums, weight, info.folds, info.first_channel)
        elif axis >= 0:
            grad_beta = sums.sum(0)
        if for_bias and info.folds is not None:
            grad_bias = grad_beta * info.folds[SCALE].narrow(0, info.first_channel, rounded.shape[0])
        elif for_bias:
            grad_bias = grad_beta
        return (
            None,
            grad_x if for_x else None,
            grad_residual if for_residual else None,
            grad_weight if for_weight else None,
            grad_bias,
            grad_gamma if for_gamma else None,
            grad_beta if for_beta else None,
            None,
            None,
        )


connect_eagerly = direct_apply(Chain)


def _layer_backward(
    grad: Tensor, codes: Tensor, rounded: Tensor, info: ChainInfo, for_x: bool, for_rounded: bool
) -> Any:
    """Decode the layer's input, and return the gradients of that and of the rounded weight."""
    assert info.tables is not None
    x = lookup(codes, info.tables, info.row, grad.dtype) if for_rounded else torch.empty_like(codes, dtype=grad.dtype)
    if info.geometry == _POINTWISE and not info.compiling and _is_small_matrix_product(grad, x, rounded):
        matrix, rows = rounded.view(rounded.shape[:2]), _pixels(grad)
        grad_rounded = torch.mm(rows.t(), _pixels(x)).view(rounded.shape) if for_rounded else None
        if for_x:
            torch.mm(rows, matrix, out=_pixels(x))  # the decoded input has served
        return x, grad_rounded
    if info.geometry is not None:
        return convolution_backward(grad, x, rounded, None, *info.geometry, (for_x, for_rounded, False))[:2]
    grad_rounded = grad.reshape(-1, rounded.shape[0]).T @ x.reshape(-1, rounded.shape[1]) if for_rounded else None
    return grad @ rounded if for_x else None, grad_rounded


def _is_small_matrix_product(grad: Tensor, x: Tensor, rounded: Tensor) -> bool:
    """Return whether this is a 1x1 convolution whose backward takes longer to launch than to run.

    cuBLAS launches in half of cuDNN's time. Float32 stays with cuDNN, since torch allows TF32 for convolutions but
    not for products.
    """
    if rounded.shape[2:] != (1, 1) or not grad.is_cuda or grad.dtype == torch.float32:
        return False
    layout = torch.channels_last
    dense = grad.is_contiguous(memory_format=layout) and x.is_contiguous(memory_format=layout)
    return dense and 0 < x.numel() <= _MAX_PIXELS * rounded.shape[1]


def _pixels(x: Tensor) -> Tensor:
    channels = x.shape[1]
    return x.as_strided((x.numel() // channels, channels), (channels, 1))


class Gated(torch.autograd.Function):
    """Connects x's rounded values to x. The gradient stops where `gate` says that they were clipped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rounded: Tensor, gate: Tensor, order: list[int]) -> Tensor:
        ctx.order = order
        ctx.save_for_backward(gate)
        return rounded.clone() if torch.compiler.is_compiling() else rounded.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        _refuse_second_order()
        (gate,) = ctx.saved_tensors
        return (
            gate_gradient(BackwardPass(grad, None, None, gate, None, ctx.order, 0, 0.0, -1, False))[1],
            None,
            None,
            None,
        )


def _refuse_second_order() -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise PlanError(_SECOND_ORDER)


class MaxPool(torch.autograd.Function):
    """2-D max pooling that keeps one byte for each output, in place of its input and 64-bit indices."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, window: list[int], size: list[int]) -> Tensor:
        ctx.window, ctx.size, ctx.channels_last = window, list(x.shape[2:]), not x.is_contiguous()
        out, places = pooling.max_pool(x, window, size, ctx.channels_last)
        ctx.save_for_backward(places)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        _refuse_second_order()
        (places,) = ctx.saved_tensors
        return pooling.spread_gradient(grad, places, ctx.window, ctx.size, ctx.channels_last), None, None
