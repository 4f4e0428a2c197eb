"""Sums, means and maxima over any axes, and the norms and softmax that work across one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...graph.ops import Arguments
from ...kernels.constants import on_device
from . import pooling
from .builder import Builder, Unsupported, Variant
from .convolution import weighted
from .joining import join
from .picking import picked
from .shapes import as_map, axis_of, channel_axes, input_shape, squarish


def reduction(name: str, net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower mean, sum or amax."""
    shape, dims = input_shape(op, x), op["dim"] if isinstance(op["dim"], tuple | list) else [op["dim"] or 0]
    axes, mixed = {axis_of(dim, len(shape)) for dim in dims or [0]}, channel_axes(len(shape))
    net.only_if_needed |= len(shape) != 4 or 1 in axes
    sides = [axis in axes for axis in range(mixed.stop, len(shape))]
    if sides == [True]:  # it was a map, before it was flattened
        x, sides = net.reshape(x, shape[1], *squarish(shape[2])), [True, True]
    else:
        x = as_map(net, x, shape)
    factor = 1.0
    if any(sides):
        factor *= math.prod(n for n, gone in zip(x.shape[2:], sides, strict=True) if gone and name == "sum")
        dims = [axis for axis, gone in enumerate(sides, 2) if gone]
        x = pooling.reduction("MAX" if name == "amax" else "AVE", net, {"dim": dims}, x)
    if gone := [axis - 1 for axis in mixed if axis in axes and shape[axis] > 1]:
        numbers = torch.arange(x.shape[1], device="cpu").reshape([shape[axis] for axis in mixed])
        terms = numbers.movedim(gone, list(range(len(gone)))).reshape(math.prod(shape[each + 1] for each in gone), -1)
        x = _largest(net, x, terms) if name == "amax" else _total(net, x, terms)
        factor /= len(terms) if name == "mean" else 1
    return x if factor == 1 else net.affine(x, factor)


def maximum_and_place(net: Builder, op: Arguments, x: Tensor) -> list[Tensor]:
    """Lower `x.max(dim)`. Its indices must be unread."""
    y = reduction("amax", net, op, x)
    return [y, y]


def _total(net: Builder, x: Tensor, terms: Tensor) -> Tensor:
    """`terms` has the input channels of each output channel as a column."""

    def by_convolution(net: Builder, x: Tensor) -> Tensor:
        weight = torch.zeros(terms.shape[1], x.shape[1]).scatter(1, torch.tensor(terms.T.tolist()), 1.0)
        return weighted(net, "Convolution", x, weight[..., None, None])

    variants: list[Variant] = [by_convolution]
    if len(terms) == 2 and terms.flatten().tolist() == list(range(x.shape[1])):  # more would be rounded in between
        variants.append(lambda net, x: net.add("Eltwise", *net.slice(x, 1, [x.shape[1] // 2]), operation="SUM"))
    net.explain("a 1x1 convolution that adds channels, or Slice and Eltwise")
    return net.best_of(x, lambda x: x[:, on_device(terms, x.device)].sum(1), *variants)


def _largest(net: Builder, x: Tensor, terms: Tensor) -> Tensor:
    def by_halving(net: Builder, x: Tensor) -> Tensor:
        x, (count, width), left = picked(net, x, terms.flatten().tolist()), terms.shape, list[Tensor]()
        while count > 1:
            half = count // 2 * width
            a, b, *odd = net.slice(x, 1, [half, 2 * half][: 1 + count % 2])
            x, count, left = net.add("Eltwise", a, b, operation="MAX"), count // 2, left + odd
        for each in left:
            x = net.add("Eltwise", x, each, operation="MAX")
        return x

    net.explain("Slice and Eltwise MAX, halving the channels each time")
    return net.best_of(x, lambda x: x[:, on_device(terms, x.device)].amax(1), by_halving)


def stacked_total(net: Builder, op: Arguments, *inputs: Tensor) -> Tensor:
    """Lower the sum of a stack, with a `factor` for its mean."""
    net.only_if_needed = True
    maps = [as_map(net, x, shape) for x, shape in zip(inputs, op["input_shapes"], strict=True)]
    if len(maps) == 2:
        y = net.add("Eltwise", *maps, operation="SUM")
    else:
        x = join(net, maps, 1)
        y = _total(net, x, torch.arange(x.shape[1], device="cpu").reshape(len(maps), -1))
    return y if op["factor"] == 1 else net.affine(y, op["factor"])


def softmax(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    (shape,) = op["input_shapes"]
    if op["dim"] is None or op["dim"] % len(shape) == 0:
        raise Unsupported("NNIE's Softmax runs over channels. Pass dim=1, or leave it to the host")
    if (axis := op["dim"] % len(shape)) == 1 and len(shape) <= 4:
        return net.add("Softmax", net.reshape(x, *shape[1:]), axis=1)
    net.only_if_needed = True
    before, count, after = math.prod(shape[1:axis]), shape[axis], math.prod(shape[axis + 1 :])
    if before == 1:
        return net.add("Softmax", net.reshape(x, count, *squarish(after)), axis=1)
    net.explain("Softmax between Permutes")
    y = net.add("Permute", net.reshape(x, before, count, after), order=[0, 2, 3, 1])
    y = net.reshape(net.add("Softmax", y, axis=1), count * after, before, 1)
    return net.add("Permute", y, order=[0, 2, 3, 1])


def normalize(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    (shape,) = op["input_shapes"]
    if op["p"] != 2 or not is_channels(op["dim"], shape):
        raise Unsupported("NNIE's Normalize takes the L2 norm over channels. Pass p=2 and dim=1")
    flags = {"across_spatial": False, "channel_shared": False, "eps": max(op["eps"] ** 2, 1e-24)}
    return net.add("Normalize", as_map(net, x, shape), blobs=[torch.ones(shape[1])], **flags)


def is_channels(dim: Any, shape: Sequence[int]) -> bool:
    dims = dim if isinstance(dim, tuple | list) else [dim]
    return len(shape) <= 4 and [each and each % len(shape) for each in dims] == [1]


def local_response_norm(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    if x.dim() != 4 or op["size"] % 2 == 0:
        raise Unsupported("NNIE's LRN takes a map and an odd size. Give it those")
    return net.add("LRN", x, local_size=op["size"], alpha=op["alpha"], beta=op["beta"], k=op["k"])


mean, total, amax = (partial(reduction, name) for name in ("mean", "sum", "amax"))
