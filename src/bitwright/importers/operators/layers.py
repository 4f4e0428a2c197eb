"""Convolutions, products and norms."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .table import Ints, RefusedError, operator

Sides = list[tuple[int, int]]  # before and after, for each spatial axis


def sides_of(
    auto_pad: str, pads: Ints | None, size: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> Sides:
    """Return the padding of a convolution or a pool whose dilated kernel has these spans."""
    if not auto_pad.startswith("SAME"):
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * len(spans)
        return list(zip(pads[: len(spans)], pads[len(spans) :], strict=True))
    totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in zip(size, spans, strides, strict=True)]
    return [_halves(total, auto_pad) for total in totals]


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    smaller = total // 2
    return (smaller, total - smaller) if auto_pad == "SAME_UPPER" else (total - smaller, smaller)


def spans_of(kernel: Sequence[int], dilations: Ints | None) -> Ints:
    return [(k - 1) * d + 1 for k, d in zip(kernel, dilations or [1] * len(kernel), strict=True)]


def last_first(sides: Sides) -> Ints:
    """Return padding in the order of `F.pad`."""
    return [side for pair in reversed(sides) for side in pair]


@operator("Conv")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    ones = [1] * (weight.dim() - 2)
    sides = sides_of(auto_pad, pads, x.shape[2:], spans_of(weight.shape[2:], dilations), strides or ones)
    if auto_pad.startswith("SAME") or any(a != b for a, b in sides):  # so the calls are the same at every size
        x, sides = F.pad(x, last_first(sides)), [(0, 0)] * len(ones)
    convolve = getattr(F, f"conv{len(ones)}d")
    return convolve(x, weight, bias, strides or ones, [a for a, _ in sides], dilations or ones, group)


@operator("ConvTranspose")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    count, spans = weight.dim() - 2, spans_of(weight.shape[2:], dilations)
    strides, extra = strides or [1] * count, output_padding or [0] * count
    whole = [(n - 1) * s + k + e for n, s, k, e in zip(x.shape[2:], strides, spans, extra, strict=True)]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-count:] if output_shape else [n * s for n, s in zip(x.shape[2:], strides, strict=True)]
        sides = [_halves(a - b, auto_pad) if a > b else (0, a - b) for a, b in zip(whole, wanted, strict=True)]
    else:
        sides = sides_of(auto_pad, pads, x.shape[2:], spans, strides)
    # Torch crops both ends alike, and gives less than a stride back at the far one. A slice takes the rest.
    sides = [(a, b - e) for (a, b), e in zip(sides, extra, strict=True)]
    padding = [max(min(a, b + s - 1), 0) for (a, b), s in zip(sides, strides, strict=True)]
    back = [max(p - b, 0) for p, (_, b) in zip(padding, sides, strict=True)]
    y = getattr(F, f"conv_transpose{count}d")(x, weight, bias, strides, padding, back, group, dilations or [1] * count)
    kept = [slice(a - p or None, p - e - b or None) for (a, b), p, e in zip(sides, padding, back, strict=True)]
    return y if kept == [slice(None)] * count else y[(..., *kept)]


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = (a.mT if transA else a) @ (b.mT if transB else b) * alpha
    return y if c is None else y + c * beta


@operator("MatMul", "Product")
def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int = 1,
    is_computed: bool = False,
) -> Tensor:
    if training_mode or outputs > 1 or weight.dim() > 1:
        raise RefusedError("is in training mode, or has statistics for each pixel. Export the model in eval mode")
    if is_computed:  # as in TensorFlow's LayerNorm. Torch's op passes no gradient to its statistics
        factors, shape = weight * (running_var + epsilon).rsqrt(), (-1, *[1] * (x.dim() - 2))
        return torch.addcmul((bias - running_mean * factors).reshape(shape), x, factors.reshape(shape))
    return F.batch_norm(x, running_mean, running_var, weight, bias, False, 0.0, positive(epsilon))


def positive(eps: float) -> float:
    """Some versions of torch refuse an eps of 0."""
    return max(eps, 1e-30)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return F.instance_norm(x, weight=weight, bias=bias, eps=epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if (repeats := x.shape[1] // weight.numel()) > 1:  # opset 18 has a number for each group
        weight, bias = weight.repeat_interleave(repeats), bias.repeat_interleave(repeats)
    return F.group_norm(x, num_groups, weight, bias, epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> list[Tensor]:
    shape = x.shape[axis:]
    if weight.shape == shape and (bias is None or bias.shape == shape):
        y = F.layer_norm(x, shape, weight, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * weight + (0 if bias is None else bias)
    if outputs == 1:
        return [y]
    variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return [y, mean, (variance + epsilon).rsqrt()]


@operator("RMSNormalization")
def rms_norm(x: Tensor, weight: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, x.shape[axis:], eps=epsilon) * weight


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, axes: Ints | None = None) -> Tensor:
    variance, mean = torch.var_mean(x, axes or [0, 2, 3], correction=0, keepdim=True)
    return (x - mean) / (variance.sqrt() + 1e-9)


@operator("LpNormalization")
def lp_norm(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, p, axis)


@operator("LRN")
def local_response_norm(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if size % 2:
        return F.local_response_norm(x, size, alpha, beta, bias)
    return F.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)  # its longer side is the other one


def _across(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name)
    def run(x: Tensor, axis: int = -1, flattens: bool = False) -> Tensor:
        """Before opset 13, it works across all the axes from `axis` on."""
        if flattens:
            return function(x.flatten(axis), -1).reshape(x.shape)
        return function(x, axis)


_across("Softmax", F.softmax)
_across("LogSoftmax", F.log_softmax)
_across("Hardmax", lambda x, axis: torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1.0))
