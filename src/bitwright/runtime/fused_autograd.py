"""The autograd functions of the fused executor. They keep codes where autograd would keep floats."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import PlanError
from ..kernels import pooling
from ..kernels.convolution import Geometry
from ..kernels.epilogue import BackwardPass, gate_gradient, partial_sums, sum_parts
from ..kernels.strides import memory_order
from ..kernels.weights import SCALE, decode_weight, unfold
from ..saved_tensors import Coded
from ..torch_internals import direct_apply
from .fused_layers import Handover, layer_backward

_SECOND_ORDER = "The fused path has no second derivative. For create_graph=True, use prepare(..., fuse=False)."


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
    weight_qparams: Tensor | None  # set if its rounded weight is kept as codes
    to_producer: Handover | None  # of the layer's input
    from_readers: Handover | None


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
            sums, *grads = (gate_gradient if info.from_readers is None else info.from_readers.gate_gradient)(back)
            grad, grad_residual = grads[0], grads[-1]
        elif axis >= 0:
            sums = partial_sums(grad, axis)
        grad_weight: Any = None
        grad_x: Tensor | None = grad
        grad_bias = grad_gamma = grad_beta = None
        if info.weight_qparams is not None:
            rounded = decode_weight(rounded, info.weight_qparams, grad.dtype)
        if rounded is not None:
            assert info.tables is not None
            coded = Coded(codes, info.tables, info.row)
            grad_x, grad_weight = layer_backward(
                grad, coded, rounded, info.geometry, info.to_producer, for_x, for_weight or for_gamma
            )
        if unfolds:
            grad_weight, grad_gamma, grad_beta = unfold(grad_weight, sums, weight, info.folds, info.first_channel)
        elif axis >= 0:
            grad_beta = sum_parts(sums)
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


class Joined(torch.autograd.Function):
    """Connects `out`, which holds the pieces' channels rounded, to those. `gate` is as in `Gated`, or None."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, gate: Tensor | None, *pieces: Tensor) -> Tensor:
        ctx.order, ctx.widths = memory_order(out), [x.shape[1] for x in pieces]
        ctx.save_for_backward(gate)
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        (gate,) = ctx.saved_tensors
        if gate is not None:
            grad = gate_gradient(BackwardPass(grad, None, None, gate, None, ctx.order, 0, 0.0, -1, False))[1]
        return None, None, *grad.split(ctx.widths, 1)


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
