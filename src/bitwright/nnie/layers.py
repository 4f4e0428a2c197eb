"""Caffe layers as NNIE has them: what each computes in float, and which read codes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ArgumentError
from . import rare_layers

Pair = tuple[int, int]

Shape = tuple[int, ...]

WEIGHTED = frozenset({"Convolution", "DepthwiseConv", "Deconvolution", "InnerProduct"})
STOCK_TYPES = {"DepthwiseConv": "Convolution"}  # what other runtimes call them
# Written in place, these can be part of the layer before them.
ACTIVATIONS = frozenset({"ReLU", "PReLU", "Sigmoid", "TanH"})
# The others read linear values. No compiled file shows Upsample, Power, the rare layers, or a lone Sigmoid or TanH.
_READ_CODES = WEIGHTED | {"Pooling", "Eltwise", "Slice", "Upsample", "Power", "Sigmoid", "TanH", *rare_layers.RUN}
_MAX_POOLING = 4096


@dataclass(eq=False)
class Layer:
    """One Caffe layer."""

    type: str
    params: dict[str, Any] = field(default_factory=dict)  # spatial ones as (height, width)
    blobs: list[Tensor] = field(default_factory=list)
    name: str = ""
    bottoms: list[str] = field(default_factory=list)
    tops: list[str] = field(default_factory=list)
    lowered_from: str = ""  # the op, for messages

    @property
    def in_place(self) -> bool:
        return self.bottoms == self.tops

    @property
    def reads_codes(self) -> bool:
        """Whether the chip rounds its inputs. A Concat's depend on what is around it."""
        return self.type in _READ_CODES and not (self.type in ACTIVATIONS and self.in_place)

    @property
    def groups(self) -> int:
        """How many hardware layers the mapper makes of it, each with its own weight z."""
        return self.params["group"] if self.type in ("Convolution", "Deconvolution") else 1


@dataclass(eq=False)
class Network:
    name: str
    inputs: dict[str, Shape]
    layers: list[Layer]

    def outputs(self) -> list[str]:
        """Return the tensors that no layer reads, or that are marked for reporting, in the order that they are made."""
        unread: dict[str, None] = {}
        for layer in self.layers:
            for bottom in layer.bottoms:
                if not bottom.endswith("_report"):
                    unread.pop(bottom, None)
            unread.update(dict.fromkeys(layer.tops))
        return list(unread)


def run_layer(layer: Layer, inputs: Sequence[Tensor], blobs: Sequence[Tensor] | None = None) -> list[Tensor]:
    """Run the layer in float. On meta tensors this gives the shapes."""
    x = inputs[0]
    blobs = [blob.to(x) for blob in (layer.blobs if blobs is None else blobs)]
    if layer.type == "Split":
        return [x] * len(layer.tops)
    result = _RUN[layer.type](layer.params, blobs, *inputs)
    return [result] if isinstance(result, Tensor) else list(result)


def checked_run(layer: Layer, inputs: Sequence[Tensor], blobs: Sequence[Tensor] | None = None) -> list[Tensor]:
    """Run a layer from a user's file, which may not fit its inputs."""
    try:
        outputs = run_layer(layer, inputs, blobs)
        if len(outputs) != len(layer.tops):
            raise ValueError(f"it makes {len(outputs)} tensors for {len(layer.tops)} tops")
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError, TypeError, KeyError, ArithmeticError) as error:
        shapes = ", ".join(str(list(x.shape[1:])) for x in inputs)
        raise ArgumentError(
            f"Layer {layer.name!r} ({layer.type}) cannot run on {shapes}: {str(error).splitlines()[0]}. "
            "Check its parameters, the input's size, and that the caffemodel belongs to this prototxt."
        ) from error
    return outputs


def blob_shapes(layer: Layer, inputs: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """Return the shapes that Caffe gives a layer's blobs. A bias is listed even if the layer has none."""
    p, shape = layer.params, tuple(inputs[0].shape)
    match layer.type:
        case "Convolution" | "DepthwiseConv":
            return [(p["num_output"], shape[1] // p["group"], *p["kernel"]), (p["num_output"],)]
        case "Deconvolution":
            return [(shape[1], p["num_output"] // p["group"], *p["kernel"]), (p["num_output"],)]
        case "InnerProduct":
            weight = (p["num_output"], math.prod(shape[p.get("axis", 1) :]))
            return [weight[::-1] if p.get("transpose") else weight, (p["num_output"],)]
        case "PReLU" | "Normalize":
            return [() if p.get("channel_shared") else shape[1:2]]
        case "BatchNorm":
            return [shape[1:2], shape[1:2], ()]
        case "Scale" | "Bias" if len(inputs) == 1:
            return [shape[p.get("axis", 1) :][: None if (axes := p.get("num_axes", 1)) == -1 else axes]] * 2
    return [tuple(inputs[-1].shape)]  # the bias of a Scale with two bottoms


def touches_batch(layer: Layer, axes: int) -> bool:
    """Return whether a layer with so many input axes works across the first, or fixes its length."""
    p = layer.params
    if layer.type == "Reshape":
        return p["axis"] in (0, -axes - 1) and p["shape"][:1] != [0]
    return p.get("axis") in (0, -axes) or p.get("order", [])[:1] not in ([], [0])


def pooled_size(size: Sequence[int], kernel: Pair, stride: Pair, pad: Pair, ceil: bool = True) -> Pair:
    """Return the output size. Caffe rounds up, but drops a last window that would start inside the padding."""
    counts = [(n + 2 * p - k + ceil * (s - 1)) // s + 1 for n, k, s, p in zip(size, kernel, stride, pad, strict=True)]
    if any(pad):
        counts = [c - ((c - 1) * s >= n + p) for c, n, s, p in zip(counts, size, stride, pad, strict=True)]
    return counts[0], counts[1]


def _biased(y: Tensor, blobs: list[Tensor]) -> Tensor:
    return y + blobs[1].reshape(-1, *[1] * (y.dim() - 2)) if len(blobs) > 1 else y


def _image(x: Tensor) -> Tensor:
    return x.reshape(*x.shape, *[1] * (4 - x.dim()))


def _convolution(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    weight = blobs[0].reshape(p["num_output"], x.shape[1] // p["group"], *p["kernel"])
    return _biased(F.conv2d(_image(x), weight, None, p["stride"], p["pad"], p["dilation"], p["group"]), blobs)


def _deconvolution(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    weight = blobs[0].reshape(x.shape[1], p["num_output"] // p["group"], *p["kernel"])
    return _biased(F.conv_transpose2d(x, weight, None, p["stride"], p["pad"], 0, p["group"], p["dilation"]), blobs)


def _inner_product(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    weight = blobs[0].reshape(-1, p["num_output"]).T if p.get("transpose") else blobs[0].reshape(p["num_output"], -1)
    y = F.linear(x.flatten(p.get("axis", 1)), weight)
    return y + blobs[1].flatten() if len(blobs) > 1 else y


def _pooling(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    if p.get("global_pooling"):
        return x.amax((2, 3), keepdim=True) if p["pool"] == "MAX" else F.adaptive_avg_pool2d(x, 1)
    kernel, stride, pad = p["kernel"], p["stride"], p["pad"]
    if max(*kernel, *stride, *pad) > _MAX_POOLING:  # the padded copy below grows with each of them
        raise ValueError(f"its kernel, stride or pad is over {_MAX_POOLING}")
    size = pooled_size(x.shape[2:], kernel, stride, pad, p.get("ceil_mode", True) and p.get("round_mode") != "FLOOR")
    past = [max(0, (size[i] - 1) * stride[i] + kernel[i] - x.shape[2 + i] - 2 * pad[i]) for i in (0, 1)]
    sides = (pad[1], pad[1] + past[1], pad[0], pad[0] + past[0])
    if p["pool"] == "MAX":
        return F.max_pool2d(F.pad(x, sides, value=-math.inf), kernel, stride)[..., : size[0], : size[1]]
    # The divisor counts the padding, but not what a last window reaches beyond it.
    counted = F.pad(x.new_ones(1, 1, x.shape[2] + 2 * pad[0], x.shape[3] + 2 * pad[1]), (0, past[1], 0, past[0]))
    total, count = (F.avg_pool2d(each, kernel, stride, divisor_override=1) for each in (F.pad(x, sides), counted))
    return (total / count)[..., : size[0], : size[1]]


def _eltwise(p: Any, blobs: list[Tensor], *inputs: Tensor) -> Tensor:
    if any(x.shape != inputs[0].shape for x in inputs):
        raise ValueError(f"its inputs differ in shape: {[list(x.shape[1:]) for x in inputs]}")
    if p.get("coeff"):
        inputs = tuple(x * coefficient for x, coefficient in zip(inputs, p["coeff"], strict=True))
    operations: dict[str, Callable[..., Tensor]] = {"SUM": torch.add, "PROD": torch.mul, "MAX": torch.maximum}
    return reduce(operations[p["operation"]], inputs)


def _aligned(factors: Tensor, x: Tensor, p: Any) -> Tensor:
    """Line a Scale's or Bias's operand up with x from `axis` on, as Caffe does."""
    after = x.dim() - p.get("axis", 1) % x.dim()
    shape = list(factors.shape)
    while len(shape) > after and shape[0] == 1:  # older files store every blob with four axes
        shape.pop(0)
    return factors.reshape(*shape, *[1] * (after - len(shape)))


def _scale(p: Any, blobs: list[Tensor], x: Tensor, *operands: Tensor) -> Tensor:
    factors, *bias = (*operands, *blobs)
    y = x * _aligned(factors, x, p)
    return y + _aligned(bias[0], x, p) if bias else y


def _batch_norm(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    mean, variance, count = (blob.flatten() for blob in blobs)
    weight = torch.where(count == 0, 0, 1 / count)  # Caffe stores sums
    by_channel = (-1, *[1] * (x.dim() - 2))  # torch's own refuses an eps of 0
    return (x - (mean * weight).reshape(by_channel)) / (variance * weight + p["eps"]).sqrt().reshape(by_channel)


def _normalize(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    squares = x.square().sum((1, 2, 3) if p["across_spatial"] else 1, keepdim=True)
    return x / (squares + p["eps"]).sqrt() * blobs[0].reshape(-1, 1, 1)


def _power(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    y = x * p.get("scale", 1.0) + p.get("shift", 0.0)
    return y if p.get("power", 1.0) == 1 else y.pow(p["power"])


def _slice(p: Any, blobs: list[Tensor], x: Tensor) -> Sequence[Tensor]:
    if not p["slice_point"] and x.shape[p["axis"]] % p["pieces"]:
        raise ValueError(f"its axis does not divide into {p['pieces']} equal pieces")
    return x.tensor_split(list(p["slice_point"]) or p["pieces"], p["axis"])


def _reshape(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    axis, count = p.get("axis", 0), p.get("num_axes", -1)
    start = axis if axis >= 0 else x.dim() + axis + 1
    end = x.dim() if count == -1 else start + count
    if not 0 <= start <= end <= x.dim():
        raise ValueError("its axis and num_axes reach past the input's axes")
    middle = [size or x.shape[start + index] for index, size in enumerate(p["shape"])]
    return x.reshape([*x.shape[:start], *middle, *x.shape[end:]])


_RUN: dict[str, Callable[..., Any]] = {
    "Convolution": _convolution,
    "DepthwiseConv": _convolution,
    "Deconvolution": _deconvolution,
    "Upsample": lambda p, blobs, x: x.repeat_interleave(p["scale"], 2).repeat_interleave(p["scale"], 3),
    "InnerProduct": _inner_product,
    "Pooling": _pooling,
    "Eltwise": _eltwise,
    "Concat": lambda p, blobs, *inputs: torch.cat(inputs, p["axis"]),
    "Slice": _slice,
    "Permute": lambda p, blobs, x: x.permute(*p["order"], *(i for i in range(x.dim()) if i not in p["order"])),
    "Reshape": _reshape,
    "Flatten": lambda p, blobs, x: x.flatten(p.get("axis", 1), p.get("end_axis", -1)),
    "ReLU": lambda p, blobs, x: F.leaky_relu(x, p["negative_slope"]) if p.get("negative_slope") else x.relu(),
    "PReLU": lambda p, blobs, x: F.prelu(x, blobs[0].flatten()),
    "Sigmoid": lambda p, blobs, x: x.sigmoid(),
    "TanH": lambda p, blobs, x: x.tanh(),
    "Softmax": lambda p, blobs, x: x.softmax(p["axis"]),
    "BatchNorm": _batch_norm,
    "Scale": _scale,
    "Bias": lambda p, blobs, x, *operands: x + _aligned((*operands, *blobs)[0], x, p),
    "Power": _power,
    "Normalize": _normalize,
    "Dropout": lambda p, blobs, x: x,
    **rare_layers.RUN,
}
TYPES = frozenset({*_RUN, "Split"})
