"""The autograd functions of the fused executor. They keep codes where autograd would keep floats."""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import PlanError
from ..kernels import convolution, pooling
from ..kernels.constants import on_device
from ..kernels.convolution import Geometry
from ..kernels.epilogue import BackwardPass, gate_gradient, lookup, partial_sums, sum_parts
from ..kernels.strides import memory_order
from ..kernels.weights import SCALE, decode_weight, unfold
from ..saved_tensors import Coded
from ..torch_internals import backward_number, convolution_backward, direct_apply

_SECOND_ORDER = "The fused path has no second derivative. For create_graph=True, use prepare(..., fuse=False)."


class Handover:
    """Lets a 1x1 convolution leave its input's gradient to the chain that made that input, which masks it as it goes.

    Autograd then passes zeros between the two. That is allowed only if nobody could ask for the tensor's gradient: no
    other code has been given the tensor, and none holds it any more.
    """

    def __init__(self) -> None:
        self.tensor: Callable[[], Any] = lambda: self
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
            grad_x, grad_weight = _layer_backward(grad, codes, rounded, info, for_x, for_weight or for_gamma)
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


def _layer_backward(
    grad: Tensor, codes: Tensor, rounded: Tensor, info: ChainInfo, for_x: bool, for_rounded: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the layer's input, which is `codes` decoded, and of its rounded weight."""
    assert info.tables is not None
    coded, geometry, grad_rounded = Coded(codes, info.tables, info.row), info.geometry, None
    if geometry is not None and not info.compiling:
        if convolution.is_product(grad, codes, rounded, geometry):
            return _product_backward(grad, coded, rounded, info.to_producer, for_x, for_rounded)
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
