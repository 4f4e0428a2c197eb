"""Ops that only move values, for which the chip has no layer: cropping, padding, and picking or shuffling channels."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.ops import Arguments, index_parts
from ..layers import Pair
from .builder import Builder, Unsupported, Variant
from .convolution import require_image, weighted
from .joining import join

_WHOLE = slice(None)


def _tap_variants(x: Tensor, taps: Pair, kernel: Pair, stride: Pair, pad: Pair) -> list[Variant]:
    """Return a dense and a depthwise convolution whose kernel has one weight, at `taps`."""

    def build(groups: int, net: Builder, x: Tensor) -> Tensor:
        weight = torch.zeros(x.shape[1], x.shape[1] // groups, *kernel)
        weight[..., taps[0], taps[1]] = torch.eye(x.shape[1]) if groups == 1 else 1
        return weighted(net, "Convolution", x, weight, stride=stride, pad=pad, group=groups)

    return [partial(build, 1), partial(build, x.shape[1])]


def _window_variants(x: Tensor, rows: range, columns: range) -> list[Variant]:
    """Return the convolutions that pick these rows and columns. Those outside the map are zero."""

    def fit(kept: range, length: int, least: int) -> tuple[int, int, int]:
        """Return the tap, kernel and padding for one axis, with a kernel of `least` if that can do it."""
        spans = range(length - len(kept) * kept.step + 1, length - (len(kept) - 1) * kept.step + 1)
        pad = max(0, -kept.start, kept.start + 1 - spans[-1])
        fitting = [(kept.start + p, span + 2 * p, p) for p in range(pad, pad + least) for span in spans]
        return min((each for each in fitting if each[1] > each[0]), key=lambda each: (each[1] != least, each[1]))

    variants: list[Variant] = []
    for least in (1, 3):  # only 3x3 is known of a DepthwiseConv
        taps, kernel, pad = zip(fit(rows, x.shape[2], least), fit(columns, x.shape[3], least), strict=True)
        if kernel != (3, 3) or 1 not in x.shape[2:]:  # OpenCV gets that one wrong
            variants += _tap_variants(x, taps, kernel, (rows.step, columns.step), pad)
    return variants or _tap_variants(x, (taps[0], taps[1]), (3, 3), (rows.step, columns.step), pad)


def crop(net: Builder, x: Tensor, rows: range, columns: range) -> Tensor:
    if (len(rows), len(columns)) == x.shape[2:]:
        return x
    high, wide = (slice(each.start, each.stop, each.step) for each in (rows, columns))
    return net.best_of(x, lambda x: x[..., high, wide], *_window_variants(x, rows, columns))


def pad(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Add zeros around a map."""
    sides = [int(side) for side in op["pad"]] + [0, 0]
    if not any(sides):
        return x
    rows, columns = range(-sides[2], x.shape[2] + sides[3]), range(-sides[0], x.shape[3] + sides[1])
    net.explain("a convolution that copies")
    return net.best_of(x, partial(F.pad, pad=sides[:4]), *_window_variants(x, rows, columns))


def _by_convolution(channels: Sequence[int], net: Builder, x: Tensor) -> Tensor:
    weight = (torch.tensor(channels)[:, None] == torch.arange(x.shape[1])).float()
    return weighted(net, "Convolution", x, weight[..., None, None])


def _by_slices(runs: Sequence[range], net: Builder, x: Tensor) -> Tensor:
    starts = sorted(run.start for run in runs)
    pieces = dict(zip(starts, net.slice(x, 1, starts[1:]), strict=True))
    return join(net, [pieces[run.start] for run in runs], 1)


def pick(net: Builder, x: Tensor, channels: Sequence[int]) -> Tensor:
    """Keep these channels. A negative number is a channel of zeros."""
    if list(channels) == list(range(x.shape[1])):
        return x
    variants: list[Variant] = [partial(_by_convolution, channels)]
    if sorted(channels) == list(range(x.shape[1])):  # a piece that nothing reads would become an output
        cuts = [0, *(index + 1 for index, (a, b) in enumerate(pairwise(channels)) if b != a + 1), len(channels)]
        variants.append(partial(_by_slices, [range(channels[a], channels[b - 1] + 1) for a, b in pairwise(cuts)]))
    net.explain("a 1x1 convolution that copies channels, or Slice and Concat where those cost less")
    return net.best_of(x, lambda x: F.pad(x, (0, 0, 0, 0, 0, 1))[:, list(channels)], *variants)


def pick_channels(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    return pick(net, x, op["channels"])


def channel_shuffle(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    return pick(net, x, torch.arange(x.shape[1], device="cpu").reshape(op["groups"], -1).T.flatten().tolist())


def require_whole_batch(part: object) -> None:
    is_whole = isinstance(part, slice) and not part.start and part.step in (None, 1)
    if not (is_whole and isinstance(part, slice) and (part.stop is None or part.stop >= 2**31 - 1)):
        raise Unsupported("nothing on NNIE may touch the batch axis. Slice other axes only")


def kept_ranges(index: object, shape: Sequence[int]) -> list[range]:
    """Return the channels, rows and columns that an index keeps of a map."""
    parts = list(index_parts(index))
    at = parts.index(...) if ... in parts else len(parts)
    rest = parts[at + 1 :]
    parts = parts[:at] + [_WHOLE] * (4 - at - len(rest)) + rest
    require_whole_batch(parts[0])
    return [range(size)[part] for size, part in zip(shape[1:], parts[1:], strict=True)]


def index(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower slicing. `op["piece"]` is the piece of a Slice that has its channels, if other ops read the rest."""
    require_image(x)
    channels, rows, columns = kept_ranges(op["index"], x.shape)
    if not (channels and rows and columns):
        raise Unsupported("the slice is empty. Remove it")
    y = crop(net, op["piece"] if "piece" in op else pick(net, x, channels), rows, columns)
    if y is not x:
        net.explain("a Slice if the other channels are taken too, and else a convolution that copies")
    return y


def _blocks(transposed: bool, factor: int, groups: int, net: Builder, x: Tensor) -> Tensor:
    """Move between channels and factor x factor blocks. Both directions have the same weights."""
    count = x.shape[1] // factor**2 if transposed else x.shape[1]
    weight = torch.eye(count // groups * factor**2).reshape(-1, count // groups, factor, factor).repeat(groups, 1, 1, 1)
    kind = "Deconvolution" if transposed else "Convolution"
    return weighted(net, kind, x, weight, stride=(factor, factor), group=groups)


def pixel_unshuffle(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    factor = op["downscale_factor"]
    net.explain("a convolution that copies")
    variants = [partial(_blocks, False, factor, groups) for groups in (1, x.shape[1])]
    return net.best_of(x, partial(F.pixel_unshuffle, downscale_factor=factor), *variants)


def pixel_shuffle(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    factor = op["upscale_factor"]
    net.explain("a deconvolution that copies")
    variants: list[Variant] = [partial(_blocks, True, factor, groups) for groups in (1, x.shape[1] // factor**2)]
    if factor == 4:
        variants.append(_shuffled_twice)
    return net.best_of(x, partial(F.pixel_shuffle, upscale_factor=factor), *variants)


def _shuffled_twice(net: Builder, x: Tensor) -> Tensor:
    """Shuffle by 4 in two steps of 2, which is the one deconvolution that is known. The first sets the coarse place."""
    count = x.shape[1]
    # A channel is (c, y1, y0, x1, x0), and goes to channel (c, y0, x0) at place (y1, x1).
    weight = torch.eye(count).reshape(count, -1, 2, 2, 2, 2).permute(0, 1, 3, 5, 2, 4).reshape(count, -1, 2, 2)
    return _blocks(True, 2, 1, net, weighted(net, "Deconvolution", x, weight, stride=(2, 2)))
