"""Ops that pick, repeat or reorder along an axis. All are a list of places, which `take` turns into layers."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.ops import Arguments, index_parts, per_axis
from ...kernels.constants import on_device
from ..limits import MAX_CONCAT_INPUTS
from . import moving
from .builder import Builder, Unsupported
from .joining import join, split
from .resizing import by_matrices, repeat, separable
from .shapes import as_map, axis_of, channel_axes, map_shape

ZERO = -1  # as a place
_MAX_CHANNELS = 8192  # that a convolution copies


def take(net: Builder, x: Tensor, shape: Sequence[int], places: dict[int, Sequence[int]]) -> Tensor:
    """Keep these places of each of these axes. The result is a map."""
    net.only_if_needed = True
    x, mixed = as_map(net, x, shape), channel_axes(len(shape))
    numbers = torch.arange(x.shape[1], device="cpu").reshape([shape[axis] for axis in mixed])
    for axis in sorted(places.keys() & set(mixed)):
        padded = torch.cat([numbers, torch.full_like(numbers.narrow(axis - 1, 0, 1), ZERO)], axis - 1)
        numbers = padded.movedim(axis - 1, 0)[list(places[axis])].movedim(0, axis - 1)
    x = picked(net, x, numbers.flatten().tolist())
    sides = [list(places.get(mixed.stop + index, range(n))) for index, n in enumerate(x.shape[2:])]
    factors = [len(kept) // n for kept, n in zip(sides, x.shape[2:], strict=True)]
    if sides == [[i // max(f, 1) for i in range(n * f)] for n, f in zip(x.shape[2:], factors, strict=True)]:
        return repeat(net, x, (factors[0], factors[1]))
    for axis, kept in enumerate(sides, 2):
        x = _along_side(net, x, axis, kept)
    return x


def picked(net: Builder, x: Tensor, channels: Sequence[int]) -> Tensor:
    if max(len(channels), x.shape[1]) > _MAX_CHANNELS and list(channels) != list(range(x.shape[1])):
        raise Unsupported(f"it reorders over {_MAX_CHANNELS} rows of values. Keep height and width as the last axes")
    return moving.pick(net, x, channels)


def _along_side(net: Builder, x: Tensor, axis: int, places: list[int]) -> Tensor:
    length = x.shape[axis]
    if not places:
        raise Unsupported("the result is empty. Remove it")
    step = places[1] - places[0] if places[1:] else 1
    if step > 0 and places == list(kept := range(places[0], places[-1] + 1, step)):
        return moving.crop(net, x, *(kept if each == axis else range(x.shape[each]) for each in (2, 3)))
    ends = [0, *(index + 1 for index, (a, b) in enumerate(pairwise(places)) if b != a + 1), len(places)]
    cuts = sorted({0, length} | {each for a, b in pairwise(ends) for each in (places[a], places[b - 1] + 1)})
    starts = [place for place in places if place in cuts]

    def function(y: Tensor) -> Tensor:
        return y.index_select(axis, on_device(torch.tensor(places), y.device))

    def by_slices(net: Builder, y: Tensor) -> Tensor:
        pieces = dict(zip(cuts, net.slice(y, axis, cuts[1:-1]), strict=False))
        return join(net, [pieces[start] for start in starts], axis)

    net.explain("Slice and Concat, or convolutions between Permutes")
    fits = len(set(places)) == length and len(starts) <= MAX_CONCAT_INPUTS  # an unread piece would become an output
    return net.best_of(x, function, by_slices if fits else lambda net, y: separable(net, y, function))


def _axes(dims: Any, rank: int) -> list[int]:
    return [axis_of(dim, rank) for dim in (dims if isinstance(dims, tuple | list) else [dims])]


def _places(index: Any, length: int) -> list[int]:
    if isinstance(index, slice):
        return list(range(length)[index])
    if isinstance(index, Tensor) and (index.is_meta or index.dim() > 1 or index.dtype == torch.bool):
        raise Unsupported("NNIE takes no mask or matrix as an index. Use a slice, or a list of channels")
    return [each % length for each in torch.as_tensor(index).reshape(-1).tolist()]


def index(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower indexing of any rank, with numbers, slices and at most one list."""
    if len(op["input_shapes"][0]) == 4 and all(
        each is ... or isinstance(each, slice) for each in index_parts(op["index"])
    ):
        return moving.index(net, op, as_map(net, x, op["input_shapes"][0]))
    (shape,), parts = op["input_shapes"], [each for each in index_parts(op["index"]) if each is not None]
    at = next((place for place, each in enumerate(parts) if each is ...), len(parts))
    parts = parts[:at] + [slice(None)] * (len(shape) - at - len(parts[at + 1 :])) + parts[at + 1 :]
    moving.require_whole_batch(parts[0])
    if sum(not isinstance(each, slice | int) for each in parts) > 1:
        raise Unsupported("NNIE takes one list in an index. Index one axis at a time")
    return take(net, x, shape, {axis: _places(parts[axis], shape[axis]) for axis in range(1, len(shape))})


def select(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower select, index_select and narrow."""
    (shape,) = op["input_shapes"]
    axis = axis_of(op["dim"], len(shape))
    if "length" not in op:
        return take(net, x, shape, {axis: _places(op["index"], shape[axis])})
    return take(net, x, shape, {axis: range(shape[axis])[op["start"] :][: op["length"]]})


def pieces(net: Builder, op: Arguments, x: Tensor) -> list[Tensor]:
    """Lower a split of any rank, and unbind, whose pieces lose the axis."""
    (shape,), found, start = op["input_shapes"], [], 0
    if len(shape) <= 4 and len(op["output_shapes"][0]) == len(shape):
        return split(net, op, net.reshape(x, *shape[1:]))
    net.only_if_needed = True
    axis = axis_of(op["dim"], len(shape))
    x, sizes = as_map(net, x, shape), [each[axis] if len(each) == len(shape) else 1 for each in op["output_shapes"]]
    if axis == 1:
        return net.slice(x, 1, [sum(sizes[:end]) * x.shape[1] // shape[1] for end in range(1, len(sizes))])
    for size in sizes:
        found.append(take(net, x, shape, {axis: range(start, start := start + size)}))
    return found


def flip(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    (shape,) = op["input_shapes"]
    return take(net, x, shape, {axis: range(shape[axis])[::-1] for axis in _axes(op["rest"], len(shape))})


def roll(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    (shape,) = op["input_shapes"]
    axes = _axes(0 if op["dims"] in (None, (), []) else op["dims"], len(shape))
    shifts = zip(axes, per_axis(op["shifts"], len(axes)), strict=True)
    return take(net, x, shape, {axis: [(i - by) % shape[axis] for i in range(shape[axis])] for axis, by in shifts})


def tile(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower repeat, tile and expand."""
    (shape,), (result,) = op["input_shapes"], op["output_shapes"]
    if len(shape) != len(result):
        raise Unsupported("it adds an axis in front, and nothing on NNIE may touch the batch axis. Unsqueeze first")
    return spread(net, x, shape, result)


def spread(net: Builder, x: Tensor, shape: Sequence[int], result: Sequence[int]) -> Tensor:
    return take(net, x, shape, {a: [i % shape[a] for i in range(result[a])] for a in range(1, len(shape))})


def interleave(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    (shape,) = op["input_shapes"]
    axis = axis_of(op["dim"] or 0, len(shape))
    return take(
        net, x, shape, {axis: torch.arange(shape[axis], device="cpu").repeat_interleave(op["repeats"]).tolist()}
    )


def pad(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    (shape,), sides = op["input_shapes"], [int(side) for side in op["pad"]]
    by_axis = {
        len(shape) - 1 - i: pair for i, pair in enumerate(zip(sides[::2], sides[1::2], strict=True)) if any(pair)
    }
    is_zero = op["mode"] == "constant" and not op["value"]
    if len(shape) == 4 and (not by_axis or (is_zero and min(by_axis) >= 2 and min(sides) >= 0)):
        return moving.pad(net, op, as_map(net, x, shape))
    if op["mode"] == "constant" and not is_zero:
        raise Unsupported(f"NNIE cannot pad with {op['value']}. Pad with zeros, or reflect or replicate the edge")
    places: dict[int, Sequence[int]] = {}
    for axis, (before, after) in by_axis.items():
        axis, numbers = axis_of(axis, len(shape)), torch.arange(shape[axis], device="cpu").double()[None, None]
        places[axis] = F.pad(numbers, (before, after), op["mode"], ZERO if is_zero else None)[0, 0].long().tolist()
    if not is_zero:
        return take(net, x, shape, places)
    first = channel_axes(len(shape)).stop
    x = take(net, x, shape, {axis: each for axis, each in places.items() if axis < first})
    return moving.pad(net, {"pad": [*by_axis.get(first + 1, (0, 0)), *by_axis.get(first, (0, 0))]}, x)


def padded_with_zeros(net: Builder, op: Arguments, *inputs: Tensor) -> Tensor:
    """Lower a concatenation of activations with constant zeros."""
    shapes, places, start = iter(op["input_shapes"]), list[int](), 0
    for part in op["tensors"]:
        if not isinstance(part, Tensor):
            places += range(start, start := start + next(shapes)[1])
        elif part.is_meta or part.any() or op["dim"] % part.dim() != 1 or part.dim() != 4:
            raise Unsupported("NNIE has no constant tensors, but for channels of zeros. Give this one as an input")
        else:
            places += [ZERO] * part.shape[1]
    net.only_if_needed = True
    x = join(net, [as_map(net, x, shape) for x, shape in zip(inputs, op["input_shapes"], strict=True)], 1)
    return picked(net, x, places)


def rearrange(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower a permutation that NNIE's Permute does not have: as a pixel shuffle, its inverse, or a choice of rows."""
    net.only_if_needed = True
    (shape,), order = op["input_shapes"], list(op["order"])
    rank = len(order)
    if order[0] != 0:
        raise Unsupported("nothing on NNIE may touch the batch axis. Keep it as the first axis")

    def reordered(y: Tensor, sizes: Sequence[int], axes: Sequence[int]) -> Tensor:
        numbers = torch.arange(math.prod(sizes), device="cpu").reshape(tuple(sizes))
        return picked(net, y, numbers.permute(tuple(axes)).flatten().tolist())

    if rank >= 5 and order[-4::2] == [rank - 2, rank - 1] and shape[order[-3]] == shape[order[-1]] > 1:
        channels = [axis - 1 for axis in (*order[1:-4], order[-3], order[-1])]
        y = reordered(as_map(net, x, shape), shape[1:-2], channels)
        return moving.pixel_shuffle(net, {"upscale_factor": shape[order[-1]]}, y)
    if rank >= 5 and order[-2:] == [rank - 4, rank - 2] and shape[-3] == shape[-1] > 1:
        y = net.reshape(x, math.prod(shape[1:-4]), shape[-4] * shape[-3], shape[-2] * shape[-1])
        y, made = (
            moving.pixel_unshuffle(net, {"downscale_factor": shape[-1]}, y),
            [*range(1, rank - 4), rank - 3, rank - 1],
        )
        return reordered(y, [shape[axis] for axis in made], [made.index(axis) for axis in order[1:-2]])
    moved = max(axis for axis in range(rank) if order[axis] != axis) + 1
    y = net.reshape(x, *map_shape((1, math.prod(shape[1:moved]), *shape[moved:])))
    if y.shape[1] != math.prod(shape[1:moved]):
        moved = rank - 2
    return reordered(y, shape[1:moved], [axis - 1 for axis in order[1:moved]])


def resample(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    matrices = [None, None, *op["matrices"]]
    if x.dim() != 4 or any(each is not None for each in matrices[:-2]):
        raise Unsupported("NNIE resizes the height and width of a map only. Resize those alone")
    return by_matrices(net, x, *(_readable(each, n).T for each, n in zip(matrices[-2:], x.shape[2:], strict=True)))


def pixel_gain(divides: bool, net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Lower a product with a fixed map that is a column times a row, as in TensorFlow's "same" average pooling."""
    if not isinstance(op["other"], Tensor) or op.get("rounding_mode") or x.dim() != 4:
        raise Unsupported("Eltwise cannot broadcast those shapes. Give them equally many axes")
    gains = _readable(op["other"], 0).expand(x.shape[2:]) ** (-1 if divides else 1)
    rows, columns = gains[:, 0], gains[0] / gains[0, 0]
    return by_matrices(net, x, rows.diag(), columns.diag())


def _readable(matrix: Tensor | None, length: int) -> Tensor:
    """A plan's graph has only the shapes of constants."""
    if matrix is None:
        return torch.eye(length, device="cpu")
    return torch.ones(matrix.shape, device="cpu") if matrix.is_meta else matrix.detach().cpu().float()
