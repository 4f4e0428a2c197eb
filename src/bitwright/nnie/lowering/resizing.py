"""Upsampling, and any other linear map that treats height and width apart."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import GFPQ, fake_quantize
from ...graph.ops import Arguments
from ..layers import Pair
from .builder import Builder
from .convolution import pair, require_image, weighted
from .moving import crop

_FEW_CHANNELS = 32


def repeat(net: Builder, x: Tensor, factors: Pair) -> Tensor:
    """Repeat each pixel as a block."""
    if factors == (1, 1):
        return x
    net.explain("Upsample")
    variants = partial(_by_upsample, factors), partial(_by_deconvolution, factors)
    return net.best_of(x, lambda x: x.repeat_interleave(factors[0], 2).repeat_interleave(factors[1], 3), *variants)


def _by_deconvolution(factors: Pair, net: Builder, x: Tensor) -> Tensor:
    return weighted(net, "Deconvolution", x, torch.ones(x.shape[1], 1, *factors), stride=factors, group=x.shape[1])


def _by_upsample(factors: Pair, net: Builder, x: Tensor) -> Tensor:
    """Double as often as it takes, since 2 is the one scale that is known. Max pooling takes back what is too much.

    A side of one pixel has the same value all along, so it can reach any length: 1, 2, 4, 8, 7, 14.
    """
    given = tuple(x.shape[2:])
    wanted = [n * factor for n, factor in zip(given, factors, strict=True)]
    odd = [1 if n == 1 else factor // (factor & -factor) for n, factor in zip(given, factors, strict=True)]
    if (scale := math.lcm(*odd)) > 1:
        x = _shrunk(net, net.add("Upsample", x, scale=scale), [n * each for n, each in zip(given, odd, strict=True)])
    start = x.shape[2:]
    for left in reversed(range(max((-(-goal // n) - 1).bit_length() for goal, n in zip(wanted, start, strict=True)))):
        sides = [max(n, -(-goal >> left)) for goal, n in zip(wanted, start, strict=True)]
        x = _shrunk(net, net.add("Upsample", x, scale=2), sides)
    return x


def _shrunk(net: Builder, x: Tensor, sides: list[int]) -> Tensor:
    """Max-pool equal values down to these sides: by whole blocks, or else by the last row or column."""
    windows = [(2, 1) if n == side + 1 else (n // side,) * 2 for n, side in zip(x.shape[2:], sides, strict=True)]
    kernel, stride = zip(*windows, strict=True)
    return x if kernel == (1, 1) else net.add("Pooling", x, pool="MAX", kernel=kernel, stride=stride, pad=(0, 0))


def two_terms(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return levels and a remainder that add up to `weight`.

    Rounding weights such as 9/16 would change the layer's gain by 2%. With the input given twice, only the small
    remainder is rounded.
    """
    peak = float(weight.abs().max())
    # The nudge keeps a maximum that is a level from measuring one step lower.
    levels = fake_quantize(weight, GFPQ(), (0.0, 1.1 * peak)) * (1 + 2.0**-20)
    return levels, weight - levels


def separable(net: Builder, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Lower a function that takes weighted means along height and width, as a 1x1 convolution for each."""
    rows = function(torch.eye(x.shape[2], device="cpu")[:, None, :, None].repeat(1, 1, 1, x.shape[3]))[:, 0, :, 0]
    columns = function(torch.eye(x.shape[3], device="cpu")[:, None, None].repeat(1, 1, x.shape[2], 1))[:, 0, 0]
    return by_matrices(net, x, rows, columns)


def by_matrices(net: Builder, x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each matrix is (inputs, outputs)."""
    net.explain("two 1x1 convolutions between Permute layers, which stock Caffe lacks; their weights are rounded")
    for matrix in (rows, columns):
        x = net.add("Permute", net.add("Concat", x, x, axis=2), order=[0, 2, 3, 1])
        x = weighted(net, "Convolution", x, torch.cat(two_terms(matrix)).T[..., None, None].contiguous())
    return net.add("Permute", x, order=[0, 2, 3, 1])


def _with_edges_repeated(net: Builder, x: Tensor, axis: int) -> list[Tensor]:
    pieces = net.slice(x, axis, sorted({1, x.shape[axis] - 1} - {0, x.shape[axis]}))
    return [pieces[0], *pieces, pieces[-1]]


def _bilinear_by_averaging(factors: Pair, crops: bool, net: Builder, x: Tensor) -> Tensor:
    """Repeat the edges, repeat each pixel, and average over a window as wide as the factor.

    An even window has half a pixel at each end, so all weights are powers of two, which the chip holds exactly. What
    the edges add beyond the window's reach is dropped by a layer of its own, or else by zeros in the kernel.
    """
    windows, spare = [], [0 if factor == 1 else factor - factor // 2 for factor in factors]
    for axis, factor in enumerate(factors, 2):
        x = x if factor == 1 else net.add("Concat", *_with_edges_repeated(net, x, axis), axis=axis)
        windows.append(torch.ones(factor) if factor % 2 else F.pad(torch.ones(factor - 1), (1, 1), value=0.5))
    gain = 2.0 ** round(math.log2(1 / math.prod(factors)))
    x, kernel = repeat(net, x, factors), torch.outer(*windows) * gain
    if crops:
        x = crop(net, x, *(range(each, n - each) for each, n in zip(spare, x.shape[2:], strict=True)))
    else:
        kernel = F.pad(kernel, (spare[1], spare[1], spare[0], spare[0]))
    y = weighted(net, "Convolution", x, kernel.repeat(x.shape[1], 1, 1, 1), group=x.shape[1])
    return y if gain * math.prod(factors) == 1 else net.affine(y, 1 / (gain * math.prod(factors)))


def bilinear_by_deconvolution(net: Builder, x: Tensor, factors: Pair) -> Tensor:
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


def whole_factors(op: Arguments, x: Tensor) -> Pair | None:
    """Return the factors of a resize, if both are whole."""
    size, given = resizer(op)(torch.empty(1, 1, *x.shape[2:], device="meta")).shape[2:], x.shape[2:]
    scales = op["scale_factor"] if isinstance(op["scale_factor"], tuple | list) else [op["scale_factor"] or 1]
    is_whole = all(n % m == 0 for n, m in zip(size, given, strict=True)) and all(s % 1 == 0 for s in scales)
    return pair([n // m for n, m in zip(size, given, strict=True)]) if is_whole else None


def resizer(op: Arguments) -> Callable[[Tensor], Tensor]:
    options = ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias")
    return partial(F.interpolate, **{name: op[name] for name in options})


def resize_method(op: Arguments, x: Tensor) -> str:
    """Return "repeat", "bilinear" or "separable"."""
    factors = whole_factors(op, x)
    if factors and (op["mode"] in ("nearest", "nearest-exact", "area") or (1, 1) in (factors, x.shape[2:])):
        return "repeat"
    return "bilinear" if factors and op["mode"] == "bilinear" and not op["align_corners"] else "separable"


def interpolate(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    method, factors = resize_method(op, x), whole_factors(op, x)
    if method == "separable" or factors is None:
        return separable(net, x, resizer(op))
    if method == "repeat":
        return repeat(net, x, factors)
    # The window's work grows with the factor squared, and the deconvolution is a hardware layer for each channel.
    if max(factors) > (4 if x.shape[1] <= _FEW_CHANNELS else 16):
        return bilinear_by_deconvolution(net, x, factors)
    y = net.best_of(x, resizer(op), *(partial(_bilinear_by_averaging, factors, crops) for crops in (True, False)))
    net.explain("repeated edges, Upsample, and a DepthwiseConv that averages")
    return y
