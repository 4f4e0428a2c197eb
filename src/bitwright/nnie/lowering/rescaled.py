"""Activations on equalized channels. The scales are powers of two, which a DepthwiseConv's weights hold exactly."""

from functools import partial

import torch
from torch import Tensor

from ...graph.ops import Arguments
from ...graph.rescaled import GATED
from ...kernels.gfpq import GFPQ_SPECS
from ...kernels.weights import round_bias
from .builder import Builder, Unsupported
from .convolution import weighted
from .pointwise import rectified

# How often each form reads or writes its tensor beyond the plain activation: with a scale, and with a shift too.
EXTRA_PASSES = {"relu": (0, 4), "relu6": (0, 2), "silu": (0, 7), "hardswish": (0, 7)}


def rescaled(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    if x.dim() != 4:
        raise Unsupported("an equalized activation needs a 2-D map. Convert with --no-equalize")
    scale, shift = (None if each is None else each.detach().float() for each in (op["scale"], op["shift"]))
    assert scale is not None
    if op["function"] in GATED:
        return _gated(net, op, x, scale, shift)
    net.explain("equalized, in BatchNorm, Scale and ReLU layers, which round nothing")
    scale, offset = scale.cpu(), 0.0 if shift is None else (-scale * shift).cpu()
    if op["function"] == "relu":
        return net.affine(net.activate("ReLU", x), 1.0, offset)
    if shift is None and net.merges_affine(x):
        return rectified(net, rectified(net, x, -1.0, 6 * scale), -1.0, 6 * scale)
    return net.affine(rectified(net, net.activate("ReLU", x), -1.0, 6 * scale), -1.0, 6 * scale + offset)


def _gated(net: Builder, op: Arguments, x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """A channel with a shift is y + f(-y). So its mean is in no rounded tensor, and its gate is near 0, not 1."""
    zeros = torch.zeros_like(scale)
    sign = zeros + 1 if shift is None else 1 - 2 * (shift != 0).float()
    factor, offset = sign / scale, None if shift is None else sign * shift
    if op["function"] == "silu":
        gate = net.activate("Sigmoid", _by_channel(net, op, x, factor, offset))
    else:
        below_three = _by_channel(net, op, x, -factor, 3 - (zeros if offset is None else offset))
        gate = rectified(net, net.activate("ReLU", below_three), -1 / 6, 1.0)
    if offset is None:
        net.explain("equalized: a DepthwiseConv for the gate, and Eltwise PROD of rounded values")
        return net.add("Eltwise", x, gate, operation="PROD")
    net.explain("equalized and centred: three DepthwiseConvs, and Eltwise PROD and SUM of rounded values")
    product = net.add("Eltwise", _by_channel(net, op, x, sign, offset * scale), gate, operation="PROD")
    return net.add("Eltwise", _by_channel(net, op, x, (1 - sign) / 2, None), product, operation="SUM")


def _by_channel(net: Builder, op: Arguments, x: Tensor, factor: Tensor, bias: Tensor | None) -> Tensor:
    """Give x * factor + bias from x's codes, in one layer."""

    def simulated(x: Tensor) -> Tensor:
        if x.is_meta:
            return x.clone()
        y, spec = x * factor.reshape(-1, 1, 1), GFPQ_SPECS[net.bits]
        if bias is None:
            return y
        step = op["input_scale"] * factor.abs().amax() * 2 ** (-spec.top / spec.steps) if "input_scale" in op else None
        return y + (bias if step is None else round_bias(bias, step)).reshape(-1, 1, 1)

    return net.best_of(x, simulated, partial(_depthwise, factor=factor, bias=bias))


def _depthwise(net: Builder, x: Tensor, factor: Tensor, bias: Tensor | None) -> Tensor:
    weight = factor.new_zeros(len(factor), 1, 3, 3)  # the only size that is known to compile
    weight[:, 0, 1, 1] = factor
    return weighted(net, "Convolution", x, weight, bias, pad=(1, 1), group=len(factor))
