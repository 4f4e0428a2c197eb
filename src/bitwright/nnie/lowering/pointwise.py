"""Activations and arithmetic."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...graph.nodes import Value
from ...graph.ops import Arguments, relu6_ceiling
from ...kernels.gfpq import GFPQ_SPECS
from ...kernels.weights import fold_vectors, round_bias
from ..fixed_point import ONE
from ..limits import MAX_WIDTH
from .builder import Builder, Unsupported
from .convolution import weighted
from .resizing import repeat


def relu(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.activate("ReLU", x)


def leaky_relu(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.activate("ReLU", x, negative_slope=float(op["negative_slope"]))


def prelu(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.activate("PReLU", x, [op["weight"].detach().flatten().expand(x.shape[1])])


def sigmoid(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.activate("Sigmoid", x)


def tanh(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.activate("TanH", x)


def softmax(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    if op["dim"] is None or op["dim"] % x.dim() != 1:
        raise Unsupported("NNIE's Softmax runs over channels. Pass dim=1, or leave it to the host")
    return net.add("Softmax", x, axis=1)


def _rectified(net: Builder, x: Tensor, scale: float, shift: float) -> Tensor:
    return net.activate("ReLU", net.affine(x, scale, shift))


def relu6(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """BatchNorm, Scale and ReLU read linear values, so nothing is rounded on the way."""
    if (ceiling := relu6_ceiling(op)) * ONE >= 2**31:  # beyond what the chip can hold
        return net.activate("ReLU", x)
    net.explain("BatchNorm, Scale and ReLU layers, which round nothing")
    if net.merges_affine(x) and ceiling * ONE % 1 == 0:  # which the convolution's shift can hold
        return _rectified(net, _rectified(net, x, -1.0, ceiling), -1.0, ceiling)
    return net.affine(_rectified(net, net.activate("ReLU", x), -1.0, ceiling), -1.0, ceiling)


def silu(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain("Sigmoid and Eltwise PROD, of rounded values")
    return net.add("Eltwise", x, net.add("Sigmoid", x), operation="PROD")


def hardsigmoid(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain("BatchNorm, Scale and ReLU layers, which round nothing")
    return _rectified(net, _rectified(net, x, -1 / 6, 0.5), -1.0, 1.0)


def hardswish(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """The gate starts from x's codes, in one layer. From linear values it would take three."""
    three: Any = 3.0
    if "input_scale" in op:  # it is a bias, beside a weight of magnitude 1
        spec = GFPQ_SPECS[net.bits]
        three = round_bias(x.new_full((), 3.0), op["input_scale"].to(x.dtype) * 2 ** (-spec.top / spec.steps))
    below_three = net.activate("ReLU", net.best_of(x, lambda x: three - x, partial(_subtracted_from, 3.0)))
    gate = _rectified(net, below_three, -1 / 6, 1.0)
    net.explain("a DepthwiseConv, BatchNorm, Scale and ReLU for the gate, and Eltwise PROD of rounded values")
    return net.add("Eltwise", x, gate, operation="PROD")


def _subtracted_from(number: float, net: Builder, x: Tensor) -> Tensor:
    """Give number - x by a 3x3 DepthwiseConv. A vector or a thin map goes through a convolution as one channel."""
    shape = x.shape[1:]
    if x.dim() != 4 or 1 in x.shape[2:]:
        width = max(each for each in range(1, MAX_WIDTH + 1) if shape.numel() % each == 0)
        x = net.reshape(x, 1, shape.numel() // width, width)
    count, rows = x.shape[1], 1 if x.shape[1] == 1 else 3
    weight = torch.zeros(count, 1, rows, 3)  # not 1x1: beside weights that are all equal, a bias has coarse steps
    weight[..., rows // 2, 1] = -1
    y = weighted(net, "Convolution", x, weight, torch.full((count,), number), pad=(rows // 2, 1), group=count)
    return net.reshape(y, *shape)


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
        if signs is None:
            return net.add("Eltwise", *_same_shape(net, *inputs), operation="PROD" if name == "mul" else "MAX")
        if abs(alpha) != 1:  # a layer of its own for that factor could round the input a second time
            return net.add("Eltwise", *_same_shape(net, *inputs), operation="SUM", coeff=list(signs))
        # No compiled file has an Eltwise with coefficients.
        signed = (x if sign == 1 else net.affine(x, sign) for x, sign in zip(inputs, signs, strict=True))
        return net.add("Eltwise", *_same_shape(net, *signed), operation="SUM")
    if name == "maximum":
        raise Unsupported("NNIE takes no maximum with a constant. Use ReLU on a shifted input")
    (x,) = inputs
    constant = _per_channel(op["input" if position else "other"], x)
    if signs is None:
        scale, shift = 1 / constant if name == "div" else constant, torch.zeros_like(constant)
    else:
        scale, shift = torch.full_like(constant, signs[position]), constant * signs[1 - position]
    return net.affine(x, scale, shift)


def _per_channel(constant: Any, x: Tensor) -> Tensor:
    values = torch.as_tensor(constant).detach()
    channel = values.dim() - x.dim() + 1
    if values.numel() != 1 and (channel < 0 or not values.numel() == values.shape[channel] == x.shape[1]):
        raise Unsupported(
            "NNIE's constants have one value a channel. Give this one as an input, or leave it to the host"
        )
    return values.to("cpu", torch.float32).flatten()


def _same_shape(net: Builder, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Broadcast by layers of their own, since Eltwise does not."""
    if a.shape == b.shape:
        return a, b
    if a.dim() != 4 or b.dim() != 4 or a.shape[1] != b.shape[1]:
        raise Unsupported(
            f"Eltwise cannot broadcast {list(a.shape[1:])} with {list(b.shape[1:])}. Give them equal shapes"
        )
    size = [max(m, n) for m, n in zip(a.shape[2:], b.shape[2:], strict=True)]
    a, b = (repeat(net, x, (size[0] // x.shape[2], size[1] // x.shape[3])) for x in (a, b))
    net.explain("Upsample and max pooling to broadcast, and Eltwise")
    return a, b
