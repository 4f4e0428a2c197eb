"""Activations and arithmetic."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...graph.constants import compacted
from ...graph.nodes import Value
from ...graph.ops import Arguments, relu6_ceiling
from ...kernels.gfpq import GFPQ_SPECS
from ...kernels.weights import fold_vectors, round_bias
from ..fixed_point import ONE
from ..limits import EXPONENTS, MAX_WIDTH
from .builder import Builder, Unsupported
from .convolution import weighted
from .picking import spread
from .resizing import repeat
from .shapes import channel_axes


def relu(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.activate("ReLU", x)


def leaky_relu(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.activate("ReLU", x, negative_slope=float(op["negative_slope"]))


def prelu(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.activate("PReLU", x, [op["weight"].detach().flatten().expand(x.shape[1])])


def sigmoid(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.activate("Sigmoid", x)


def tanh(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return x if op.get("in_mish") else net.activate("TanH", x)


def rectified(net: Builder, x: Tensor, scale: float, shift: Any) -> Tensor:
    return net.activate("ReLU", net.affine(x, scale, shift))


def relu6(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """BatchNorm, Scale and ReLU read linear values, so nothing is rounded on the way."""
    if (ceiling := relu6_ceiling(op)) * ONE >= 2**31:  # beyond what the chip can hold
        return net.activate("ReLU", x)
    net.explain("BatchNorm, Scale and ReLU layers, which round nothing")
    if net.merges_affine(x) and ceiling * ONE % 1 == 0:  # which the convolution's shift can hold
        return rectified(net, rectified(net, x, -1.0, ceiling), -1.0, ceiling)
    return net.affine(rectified(net, net.activate("ReLU", x), -1.0, ceiling), -1.0, ceiling)


def silu(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain("Sigmoid and Eltwise PROD, of rounded values")
    return net.add("Eltwise", x, net.add("Sigmoid", x), operation="PROD")


def hardsigmoid(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain("BatchNorm, Scale and ReLU layers, which round nothing")
    return rectified(net, rectified(net, x, -1 / 6, 0.5), -1.0, 1.0)


def hardswish(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """The gate starts from x's codes, in one layer. From linear values it would take three."""
    three: Any = 3.0
    if "input_scale" in op:  # it is a bias, beside a weight of magnitude 1
        spec = GFPQ_SPECS[net.bits]
        three = round_bias(x.new_full((), 3.0), op["input_scale"].to(x.dtype) * 2 ** (-spec.top / spec.steps))
    below_three = net.activate(
        "ReLU", net.best_of(x, lambda x: three - x, partial(by_depthwise, factor=-1.0, shift=3.0))
    )
    gate = rectified(net, below_three, -1 / 6, 1.0)
    net.explain("a DepthwiseConv, BatchNorm, Scale and ReLU for the gate, and Eltwise PROD of rounded values")
    return net.add("Eltwise", x, gate, operation="PROD")


def by_depthwise(net: Builder, x: Tensor, factor: float, shift: float) -> Tensor:
    """Give x * factor + shift by a 3x3 DepthwiseConv. A vector or a thin map is convolved as one channel."""
    shape = x.shape[1:]
    if x.dim() != 4 or 1 in x.shape[2:]:
        width = max(each for each in range(1, MAX_WIDTH + 1) if shape.numel() % each == 0)
        x = net.reshape(x, 1, shape.numel() // width, width)
    count, rows = x.shape[1], 1 if x.shape[1] == 1 else 3
    weight = torch.zeros(count, 1, rows, 3)  # not 1x1: beside weights that are all equal, a bias has coarse steps
    weight[..., rows // 2, 1] = factor
    y = weighted(
        net, "Convolution", x, weight, torch.full((count,), shift) if shift else None, pad=(rows // 2, 1), group=count
    )
    return net.reshape(y, *shape)


def clip(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower a clamp to any bounds, which are numbers or one a channel."""
    low, high = (op.get(f"{name}_val", op.get(name)) for name in ("min", "max"))
    net.explain("BatchNorm, Scale and ReLU layers, which round nothing")
    if _is_bound(low):
        is_zero = not isinstance(low, Tensor) and low == 0
        x = net.activate("ReLU", x) if is_zero else net.affine(rectified(net, x, 1.0, -low), 1.0, low)
    return net.affine(rectified(net, x, -1.0, high), -1.0, high) if _is_bound(high) else x


def _is_bound(bound: Any) -> bool:
    """Return whether there is one that the chip can hold."""
    return bound is not None and float(torch.as_tensor(bound).abs().min()) * ONE < 2**31


def absolute(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain("a DepthwiseConv that negates, and Eltwise MAX")
    return net.best_of(
        x, torch.abs, lambda net, x: net.add("Eltwise", x, by_depthwise(net, x, -1.0, 0.0), operation="MAX")
    )


def power(net: Builder, op: Arguments, x: Tensor, exponent: Any = None) -> Tensor:
    """A quarter takes two Powers, and three quarters their product with a third."""
    given = torch.as_tensor(op.get("exponent", exponent))
    if (exponent := None if given.is_meta or given.numel() != 1 else float(given)) == 2:
        return net.add("Eltwise", x, x, operation="PROD")
    if exponent is None or abs(exponent) not in (*EXPONENTS, 0.25, 0.75):
        raise Unsupported("NNIE has only the exponents 1/4, 1/2, 3/4, 1, 2, 3 and their negatives. Use one of those")
    net.explain("Power, of rounded values")
    if abs(exponent) in EXPONENTS:
        return net.add("Power", x, power=exponent)
    half = net.add("Power", x, power=math.copysign(0.5, exponent))
    quarter = net.add("Power", half, power=0.5)
    return quarter if abs(exponent) == 0.25 else net.add("Eltwise", half, quarter, operation="PROD")


def batch_norm(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    if op["training"]:
        raise Unsupported("it has no running statistics. Use track_running_stats=True")
    mean, variance = op["running_mean"].float(), op["running_var"].float()
    gamma = torch.ones_like(mean) if op["weight"] is None else op["weight"].detach().float()
    beta = torch.zeros_like(mean) if op["bias"] is None else op["bias"].detach().float()
    net.explain("BatchNorm and Scale layers")
    return net.affine(x, *fold_vectors(gamma, beta, mean, variance + op["eps"], torch.zeros_like(mean))[:2])


def negate(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.affine(x, -1.0)


def arithmetic(name: str, net: Builder, op: Arguments, *inputs: Tensor) -> Tensor:
    """Lower add, sub, rsub, mul, div and maximum."""
    alpha = float(op.get("alpha", 1))
    signs = {"add": (1.0, alpha), "sub": (1.0, -alpha), "rsub": (-alpha, 1.0)}.get(name)
    position = 0 if isinstance(op["input"], Value) else 1
    if name == "div" and (len(inputs) == 2 or position or op["rounding_mode"]):
        raise Unsupported("NNIE can only divide by a constant. Leave this to the host")
    if len(inputs) == 2:
        if name == "minimum":
            negated = _same_shape(net, op, *(net.affine(x, -1.0) for x in inputs))
            return net.affine(net.add("Eltwise", *negated, operation="MAX"), -1.0)
        if signs is None:
            return net.add("Eltwise", *_same_shape(net, op, *inputs), operation="PROD" if name == "mul" else "MAX")
        if abs(alpha) != 1:  # a layer of its own for that factor could round the input a second time
            return net.add("Eltwise", *_same_shape(net, op, *inputs), operation="SUM", coeff=list(signs))
        # No compiled file has an Eltwise with coefficients.
        signed = (x if sign == 1 else net.affine(x, sign) for x, sign in zip(inputs, signs, strict=True))
        return net.add("Eltwise", *_same_shape(net, op, *signed), operation="SUM")
    (x,) = inputs
    constant = _per_channel(net, op["input" if position else "other"], x, op["input_shapes"][0])
    if name in ("maximum", "minimum"):
        net.only_if_needed = True
        return clip(net, {"min" if name == "maximum" else "max": constant}, x)
    if signs is None:
        scale, shift = 1 / constant if name == "div" else constant, torch.zeros_like(constant)
    else:
        scale, shift = torch.full_like(constant, signs[position]), constant * signs[1 - position]
    return net.affine(x, scale, shift)


def _per_channel(net: Builder, constant: Any, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return one number, or one for each channel of x, which holds a tensor of this shape."""
    given = torch.as_tensor(constant)
    values = compacted(given).detach()[(None,) * (len(shape) - given.dim())]
    net.only_if_needed |= values.numel() != given.numel()
    mixed = channel_axes(len(shape)).stop
    fits = values.dim() == len(shape) and all(n in (1, m) for n, m in zip(given.shape[::-1], shape[::-1], strict=False))
    if values.numel() != 1 and not (fits and not values.is_meta and values.numel() == values.shape[1:mixed].numel()):
        raise Unsupported(
            "NNIE's constants have one value a channel. Give this one as an input, or leave it to the host"
        )
    values = values if values.numel() == 1 else values.expand(1, *shape[1:mixed], *values.shape[mixed:])
    return values.to("cpu", torch.float32).flatten()


def _same_shape(net: Builder, op: Arguments, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Broadcast by layers of their own, since Eltwise does not."""
    (first, second), (result,) = op["input_shapes"], op["output_shapes"]
    if first == second:
        return a, b
    if len(first) != len(second):
        raise Unsupported(f"Eltwise cannot broadcast {list(first[1:])} with {list(second[1:])}. Give them equal shapes")
    if len(result) == 4 and first[1] == second[1]:
        a, b = (repeat(net, x, (result[2] // x.shape[2], result[3] // x.shape[3])) for x in (a, b))
    else:
        a, b = spread(net, a, first, result), spread(net, b, second, result)
    net.explain("layers that copy to broadcast, and Eltwise")
    return a, b
