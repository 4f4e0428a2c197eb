"""Upsampling, and any other linear map that treats height and width apart."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import fake_quantize
from ...graph.ops import Arguments
from ..layers import WEIGHT_FORMAT, Pair
from .builder import Builder
from .convolution import fixed, require_image, weighted


def repeat(net: Builder, x: Tensor, factors: Pair) -> Tensor:
    """Repeat each pixel as a block."""
    if factors == (1, 1):
        return x
    net.explain("a depthwise deconvolution of ones")
    return weighted(net, "Deconvolution", x, fixed(x.shape[1], 1, *factors) + 1, stride=factors, group=x.shape[1])


def two_terms(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return levels and a remainder that add up to `weight`.

    Rounding weights such as 9/16 would change the layer's gain by 2%. With the input given twice, only the small
    remainder is rounded.
    """
    peak = float(weight.abs().max())
    # The nudge keeps a maximum that is a level from measuring one step lower.
    levels = fake_quantize(weight, WEIGHT_FORMAT, (0.0, 1.1 * peak)) * (1 + 2.0**-20)
    return levels, weight - levels


def separable(net: Builder, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Lower a function that takes weighted means along height and width, as a 1x1 convolution for each."""
    rows = function(torch.eye(x.shape[2], device="cpu")[:, None, :, None].repeat(1, 1, 1, x.shape[3]))[:, 0, :, 0]
    columns = function(torch.eye(x.shape[3], device="cpu")[:, None, None].repeat(1, 1, x.shape[2], 1))[:, 0, 0]
    net.explain("two 1x1 convolutions between Permute layers, which stock Caffe lacks; their weights are rounded")
    for matrix in (rows, columns):
        x = net.add("Permute", net.add("Concat", x, x, axis=2), order=[0, 2, 3, 1])
        x = weighted(net, "Convolution", x, torch.cat(two_terms(matrix)).T[..., None, None].contiguous())
    return net.add("Permute", x, order=[0, 2, 3, 1])


def _with_edges_repeated(net: Builder, x: Tensor, axis: int) -> list[Tensor]:
    pieces = net.slice(x, axis, sorted({1, x.shape[axis] - 1} - {0, x.shape[axis]}))
    return [pieces[0], *pieces, pieces[-1]]


def _bilinear(net: Builder, x: Tensor, factors: Pair) -> Tensor:
    """Lower whole factors, with corners not aligned, as a tent kernel over a map whose edges are repeated."""
    _, channels, height, width = x.shape
    x = net.add("Concat", *_with_edges_repeated(net, x, 3), axis=3)
    x = net.add("Concat", *_with_edges_repeated(net, x, 2) * 2, axis=2)
    x = net.reshape(x, 2 * channels, height + 2, width + 2)  # each channel twice, for the two terms
    sizes = [2 * factor - factor % 2 for factor in factors]
    rows, columns = (
        1 - (torch.arange(size, device="cpu") - (size - 1) / 2).abs() / factor
        for size, factor in zip(sizes, factors, strict=True)
    )
    weight = torch.stack(two_terms(torch.outer(rows, columns)))[:, None].repeat(channels, 1, 1, 1)
    pad = tuple((size + factor) // 2 for size, factor in zip(sizes, factors, strict=True))
    net.explain("repeated edges and a grouped deconvolution, whose weights are rounded")
    return weighted(net, "Deconvolution", x, weight, stride=factors, pad=pad, group=channels)


def interpolate(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    options = ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias")
    resize: Callable[[Tensor], Tensor] = partial(F.interpolate, **{name: op[name] for name in options})
    size, given = resize(fixed(1, 1, *x.shape[2:])).shape[2:], x.shape[2:]
    factors = (size[0] // given[0], size[1] // given[1])
    scales = op["scale_factor"] if isinstance(op["scale_factor"], tuple | list) else [op["scale_factor"] or 1]
    whole = all(n % m == 0 for n, m in zip(size, given, strict=True)) and all(s % 1 == 0 for s in scales)
    if whole and (op["mode"] in ("nearest", "nearest-exact", "area") or given == (1, 1) or factors == (1, 1)):
        return repeat(net, x, factors)
    if whole and op["mode"] == "bilinear" and not op["align_corners"]:
        return _bilinear(net, x, factors)
    return separable(net, x, resize)
