"""Layers with weights, and the moves that are written as convolutions with fixed weights of 0 and 1."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.ops import Arguments, index_parts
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


def fixed(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def _undilated(weight: Tensor, dilation: Pair) -> Tensor:
    size = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]
    spread = weight.new_zeros(*weight.shape[:2], *size)
    spread[..., :: dilation[0], :: dilation[1]] = weight
    return spread


def weighted(net: Builder, type: str, x: Tensor, weight: Tensor, bias: Tensor | None = None, **params: Any) -> Tensor:
    params = {"stride": (1, 1), "pad": (0, 0), "dilation": (1, 1), "group": 1, **params}
    outputs = weight.shape[0] if type == "Convolution" else weight.shape[1] * params["group"]
    blobs = [weight] if bias is None else [weight, bias]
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
    require_image(x)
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


def pad(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    sides = [int(side) for side in op["pad"]] + [0, 0]
    if not any(sides):
        return x
    if op["mode"] != "constant" or op["value"] or any(sides[4:]) or min(sides) < 0:
        raise Unsupported("NNIE only adds zeros around a map. Use zero padding on height and width")
    y = _padded(net, x, fixed(x.shape[1], 1, 1, 1) + 1, None, (sides[2:4], sides[:2]), group=x.shape[1])
    net.explain("a depthwise convolution that copies")
    return y


def crop(net: Builder, x: Tensor, rows: range, columns: range) -> Tensor:
    """Crop by a depthwise kernel with a single 1, as long as it takes to end where the ranges end."""
    ranges = (rows, columns)
    if all(len(kept) == size for kept, size in zip(ranges, x.shape[2:], strict=True)):
        return x
    size = [max(kept.start, n - len(kept) * kept.step) + 1 for kept, n in zip(ranges, x.shape[2:], strict=True)]
    weight = fixed(x.shape[1], 1, *size)
    weight[..., rows.start, columns.start] = 1
    return weighted(net, "Convolution", x, weight, stride=(rows.step, columns.step), group=x.shape[1])


def _pick(net: Builder, x: Tensor, channels: Sequence[int]) -> Tensor:
    if list(channels) == list(range(x.shape[1])):
        return x
    net.explain("a 1x1 convolution that copies channels")
    weight = fixed(len(channels), x.shape[1], 1, 1)
    weight[range(len(channels)), list(channels)] = 1
    return weighted(net, "Convolution", x, weight)


def pick_channels(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return _pick(net, x, op["channels"])


def channel_shuffle(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    return _pick(net, x, torch.arange(x.shape[1]).reshape(op["groups"], -1).T.flatten().tolist())


def index(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower slicing by convolutions. In a Slice layer, the pieces that nothing reads would become outputs."""
    require_image(x)
    parts = list(index_parts(op["index"]))
    at = parts.index(...) if ... in parts else len(parts)
    rest = parts[at + 1 :]
    parts = parts[:at] + [slice(None)] * (4 - at - len(rest)) + rest
    if parts[0].start or parts[0].step not in (None, 1) or (parts[0].stop is not None and parts[0].stop < 2**31 - 1):
        raise Unsupported("nothing on NNIE may touch the batch axis. Slice other axes only")
    channels, rows, columns = (range(size)[part] for size, part in zip(x.shape[1:], parts[1:], strict=True))
    if not (channels and rows and columns):
        raise Unsupported("the slice is empty. Remove it")
    y = crop(net, _pick(net, x, channels), rows, columns)
    if y is not x:
        net.explain("a convolution that copies")
    return y


def _blocks(count: int, factor: int) -> Tensor:
    """Return, for each of `count` channels, one kernel for each place in a factor x factor block."""
    return torch.eye(factor * factor, device="cpu").reshape(-1, 1, factor, factor).repeat(count, 1, 1, 1)


def pixel_unshuffle(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    factor, count = op["downscale_factor"], x.shape[1]
    net.explain("a grouped convolution that copies")
    return weighted(net, "Convolution", x, _blocks(count, factor), stride=(factor, factor), group=count)


def pixel_shuffle(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    factor = op["upscale_factor"]
    count = x.shape[1] // factor**2
    net.explain("a grouped deconvolution that copies")
    return weighted(net, "Deconvolution", x, _blocks(count, factor), stride=(factor, factor), group=count)
