"""Activations and arithmetic."""

from typing import Any

import torch
from torch import Tensor

from ...graph.nodes import Value
from ...graph.ops import Arguments, relu6_ceiling
from ...kernels.weights import fold_vectors
from .builder import Builder, Unsupported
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


def _at_most(net: Builder, x: Tensor, ceiling: float) -> Tensor:
    """Clip as -max(-x, -ceiling). Negation is exact, whereas x - relu(x - ceiling) would subtract coarse values."""
    negated, bound = net.add("Power", x, scale=-1.0), net.add("Power", x, scale=0.0, shift=-ceiling)
    return net.add("Power", net.add("Eltwise", negated, bound, operation="MAX"), scale=-1.0)


def relu6(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain("ReLU and Eltwise MAX; the tensor is rounded before it is clipped, so with a wider range")
    return _at_most(net, net.activate("ReLU", x), relu6_ceiling(op))


def silu(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain("Sigmoid and Eltwise PROD, of rounded values")
    return net.add("Eltwise", x, net.add("Sigmoid", x), operation="PROD")


def hardsigmoid(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain("Power, ReLU and Eltwise MAX, of rounded values")
    return _at_most(net, net.activate("ReLU", net.add("Power", x, scale=1 / 6, shift=0.5)), 1.0)


def hardswish(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    gate = hardsigmoid(net, op, x)
    net.explain("a hard sigmoid and Eltwise PROD, of rounded values")
    return net.add("Eltwise", x, gate, operation="PROD")


def batch_norm(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    if op["training"]:
        raise Unsupported("it has no running statistics. Use track_running_stats=True")
    mean, variance = op["running_mean"].float(), op["running_var"].float()
    gamma = torch.ones_like(mean) if op["weight"] is None else op["weight"].detach().float()
    beta = torch.zeros_like(mean) if op["bias"] is None else op["bias"].detach().float()
    net.explain("a Scale layer")
    return net.add("Scale", x, blobs=fold_vectors(gamma, beta, mean, variance + op["eps"], torch.zeros_like(mean))[:2])


def negate(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return net.add("Power", x, scale=-1.0)


def arithmetic(name: str, net: Builder, op: Arguments, *inputs: Tensor) -> Tensor:
    """Lower add, sub, rsub, mul, div and maximum."""
    alpha = float(op.get("alpha", 1))
    signs = {"add": (1.0, alpha), "sub": (1.0, -alpha), "rsub": (-alpha, 1.0)}.get(name)
    position = 0 if isinstance(op["input"], Value) else 1
    if name == "div" and (len(inputs) == 2 or position or op["rounding_mode"]):
        raise Unsupported("NNIE can only divide by a constant. Leave this to the host")
    if len(inputs) == 2:
        operands = _same_shape(net, *inputs)
        if signs is None:
            return net.add("Eltwise", *operands, operation="PROD" if name == "mul" else "MAX")
        return net.add("Eltwise", *operands, operation="SUM", coeff=[] if signs == (1, 1) else list(signs))
    if name == "maximum":
        raise Unsupported("NNIE takes no maximum with a constant. Use ReLU on a shifted input")
    (x,) = inputs
    constant = _per_channel(op["input" if position else "other"], x)
    if signs is None:
        scale, shift = 1 / constant if name == "div" else constant, torch.zeros_like(constant)
    else:
        scale, shift = torch.full_like(constant, signs[position]), constant * signs[1 - position]
    if constant.numel() == 1:
        return net.add("Power", x, scale=float(scale), shift=float(shift))
    return net.add("Scale", x, blobs=[scale, shift])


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
    net.explain("a depthwise deconvolution of ones to broadcast, and Eltwise")
    return a, b
