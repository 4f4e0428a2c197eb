"""Layers with weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.ops import Arguments
from ..layers import Pair
from .builder import Builder, Unsupported


def pair(value: Any) -> Pair:
    sizes = [int(each) for each in value] if isinstance(value, Sequence) else [int(value)]
    return sizes[0], sizes[-1]


def require_image(x: Tensor) -> None:
    if x.dim() != 4:
        raise Unsupported(
            f"NNIE works on 2-D maps, and this input is {x.dim() - 2}-D. Use the 2-D op, with a height of 1"
        )


def _undilated(weight: Tensor, dilation: Pair) -> Tensor:
    size = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]
    spread = weight.new_zeros(*weight.shape[:2], *size)
    spread[..., :: dilation[0], :: dilation[1]] = weight
    return spread


def is_depthwise(weight: Tensor, groups: int) -> bool:
    """Return whether a convolution is written as a DepthwiseConv, and not as a hardware layer for each channel."""
    return groups > 1 and weight.shape[:2] == (groups, 1)


def weighted(net: Builder, type: str, x: Tensor, weight: Tensor, bias: Tensor | None = None, **params: Any) -> Tensor:
    params = {"stride": (1, 1), "pad": (0, 0), "dilation": (1, 1), "group": 1, **params}
    outputs = weight.shape[0] if type == "Convolution" else weight.shape[1] * params["group"]
    blobs = [weight] if bias is None else [weight, bias]
    if type == "Convolution" and is_depthwise(weight, params["group"]):
        type = "DepthwiseConv"
    return net.add(type, x, blobs=blobs, num_output=outputs, kernel=pair(weight.shape[2:]), **params)


def _padded(net: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, sides: Any, **params: Any) -> Tensor:
    """Pad both ends by the larger side, since Caffe pads them alike, and lengthen the kernel with zeros to match."""
    (top, bottom), (left, right) = sides
    pad = (max(top, bottom), max(left, right))
    if (top, left) != (bottom, right):
        net.explain("uneven padding, as even padding and a kernel lengthened with zeros")
        weight = _undilated(weight, params.pop("dilation", (1, 1)))
        weight = F.pad(weight, (pad[1] - left, pad[1] - right, pad[0] - top, pad[0] - bottom))
    return weighted(net, "Convolution", x, weight, bias, pad=pad, **params)


def convolution(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    shape = op["input_shapes"][0]
    if len(shape) == 3 == op["weight"].dim() and "padded_by" not in op:  # as a map of one row
        net.only_if_needed = True
        rows = {
            name: (own, pair(op[name])[0])
            for name, own in (("stride", 1), ("dilation", 1), ("padding", 0))
            if not isinstance(op[name], str)
        }
        op, shape = {**op, **rows, "weight": op["weight"][:, :, None]}, (1, shape[1], 1, shape[2])
    require_image(torch.empty(shape, device="meta"))
    x = net.reshape(x, *shape[1:])
    weight, dilation = op["weight"], pair(op["dilation"])
    if op["padding"] == "same":
        totals = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        sides = [(total // 2, total - total // 2) for total in totals]
    else:
        sides = [(side, side) for side in pair(0 if op["padding"] == "valid" else op["padding"])]
    extra = op.get("padded_by", ((0, 0), (0, 0)))
    sides = [(a + c, b + d) for (a, b), (c, d) in zip(sides, extra, strict=True)]
    return _padded(net, x, weight, op["bias"], sides, stride=pair(op["stride"]), dilation=dilation, group=op["groups"])


def deconvolution(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    weight, dilation, extra = op["weight"], pair(op["dilation"]), pair(op["output_padding"])
    if any(extra) or dilation != (1, 1):
        net.explain("output padding and dilation, as zeros in the kernel")
        weight = F.pad(_undilated(weight, dilation), (0, extra[1], 0, extra[0]))
    stride, pad = pair(op["stride"]), pair(op["padding"])
    return weighted(net, "Deconvolution", x, weight, op["bias"], stride=stride, pad=pad, group=op["groups"])


def linear(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower a Linear. x still has the shape from before it was flattened."""
    weight, bias = op["weight"], op["bias"]
    if x.shape[1:].numel() != weight.shape[1]:
        raise Unsupported("NNIE's InnerProduct takes one vector an image. Use a 1x1 convolution")
    if op.get("last"):
        blobs = [weight] if bias is None else [weight, bias]
        return net.add("InnerProduct", x, blobs=blobs, num_output=weight.shape[0])
    x = x if x.dim() == 4 else net.reshape(x, weight.shape[1], 1, 1)
    return weighted(net, "Convolution", x, weight.reshape(-1, *x.shape[1:]), bias)


def matrix_product(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower `x @ weight`, as a layer whose weights are rounded but take nothing in."""
    if x.dim() != 2 or op["other"].dim() != 2:
        raise Unsupported("NNIE multiplies only one vector an image by a constant matrix. Use a 1x1 convolution")
    return weighted(
        net,
        "Convolution",
        net.reshape(x, x.shape[1], 1, 1),
        op["other"].detach().float().T[..., None, None].contiguous(),
    )
