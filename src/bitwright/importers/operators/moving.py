"""Operators that reshape, pick, join and pad, and those that make a tensor from sizes."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.constants import on_device
from .layers import last_first
from .table import Ints, RefusedError, operator


def _listed(value: Ints | int) -> Ints:
    return value if isinstance(value, list) else [value]


@operator("Reshape")
def reshape(x: Tensor, shape: Ints, allowzero: int = 0, any_batch: bool = False) -> Tensor:
    """With `any_batch`, the first length is one that the file's fixed batch size went into."""
    if any_batch and shape and isinstance(shape[0], int) and shape[0] > 0:
        shape = [x.shape[0] if -1 in shape[1:] else -1, *shape[1:]]  # only one length can be inferred
    copies = [isinstance(n, int) and n == 0 and not allowzero for n in shape]
    return x.reshape([x.shape[axis] if copies[axis] else n for axis, n in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints | int | None = None) -> Tensor:
    return x.squeeze() if axes is None or axes == [] else x.squeeze(_listed(axes))


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints | int) -> Tensor:
    for axis in sorted(each % (x.dim() + len(_listed(axes))) for each in _listed(axes)):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, perm: Ints | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.dim()))))


@operator("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    count = max(x.dim(), len(shape))
    own, wanted = ([1] * (count - len(each)) + list(each) for each in (x.shape, shape))
    return x.expand([n if isinstance(m, int) and m == 1 else m for n, m in zip(own, wanted, strict=True)])


@operator("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@operator("Concat")
def concatenate(*parts: Tensor, axis: int, any_batch: bool = False) -> Tensor:
    """With `any_batch`, constant parts were written for one image."""
    if any_batch and axis % parts[0].dim():
        count = next((x.shape[0] for x in parts if not isinstance(x.shape[0], int) or x.shape[0] != 1), 1)
        parts = tuple(x.expand(count, *x.shape[1:]) if x.shape[0] != count else x for x in parts)
    return torch.cat(parts, axis)


@operator("Split")
def split(x: Tensor, split: Ints | None = None, axis: int = 0, num_outputs: int = 0, outputs: int = 1) -> list[Tensor]:
    return list(x.split(split or -(-x.shape[axis] // (num_outputs or outputs)), axis))


def slices_of(shape: Any, starts: Ints, ends: Ints, axes: Ints | None, steps: Ints | None) -> dict[int, slice]:
    """Return a Slice's part of each axis. An end that is past any length is left open, which suits every size."""
    found = {}
    for index, axis in enumerate(axes or range(len(starts))):
        start, end, step = starts[index], ends[index], steps[index] if steps else 1
        is_open = isinstance(end, int) and end >= 2**31 - 1 and step > 0
        found[axis % len(shape)] = slice(start, None if is_open else end, step)
    return found


@operator("Slice")
def slice_of(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None, any_batch: bool = False
) -> Tensor:
    parts = slices_of(x.shape, starts, ends, axes, steps)
    if any_batch and parts.get(0) == slice(0, 1, 1):  # TensorFlow names every axis
        del parts[0]
    if backward := [axis for axis, part in parts.items() if part.step < 0]:
        for axis in backward:
            last, kept = x.shape[axis] - 1, range(x.shape[axis])[parts[axis]]
            parts[axis] = slice(last - kept.start, last - kept.stop, -kept.step)
        x = x.flip(backward)
    return x[tuple(parts.get(axis, slice(None)) for axis in range(x.dim()))]


def _from_start(indices: Tensor, length: int) -> Tensor:
    return indices.long().where(indices >= 0, indices + length)


@operator("Gather")
def gather(x: Tensor, indices: Tensor | float, axis: int = 0) -> Tensor:
    axis %= x.dim()
    if not isinstance(indices, Tensor):
        index: Any = (*[slice(None)] * axis, int(indices))
        return x[index]
    picked = x.index_select(axis, _from_start(indices.flatten(), x.shape[axis]))
    return picked if indices.dim() == 1 else picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    leading = [
        torch.arange(n, device=x.device).reshape(-1, *[1] * (indices.dim() - 2 - axis))
        for axis, n in enumerate(x.shape[:batch_dims])
    ]
    return x[(*leading, *indices.unbind(-1))]


_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@operator("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    places = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, places, updates)
    return x.scatter_reduce(axis, places, updates, _REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    if reduction == "none":
        return x.index_put(indices.unbind(-1), updates)
    places = torch.arange(x.numel(), device=x.device).reshape(x.shape)[indices.unbind(-1)]
    return scatter_elements(x.flatten(), places.flatten(), updates.flatten(), 0, reduction).reshape(x.shape)


@operator("Pad")
def pad(x: Tensor, pads: Ints, value: Any = 0, axes: Ints | None = None, mode: str = "constant") -> Tensor:
    sides = [(0, 0)] * x.dim()
    for index, axis in enumerate(axes or range(x.dim())):
        sides[axis] = (pads[index], pads[len(pads) // 2 + index])
    if mode == "constant":
        first = min(next((axis for axis, pair in enumerate(sides) if any(pair)), x.dim()), max(x.dim() - 2, 0))
        return F.pad(x, last_first(sides[first:]), value=(_listed(value) or [0])[0])
    is_narrow = all(0 <= side < n for pair, n in zip(sides, x.shape, strict=True) for side in pair if side)
    if 3 <= x.dim() <= 5 and sides[:2] == [(0, 0)] * 2 and is_narrow and x.is_floating_point():
        return F.pad(x, last_first(sides[2:]), {"edge": "replicate", "wrap": "circular"}.get(mode, mode))
    for axis, (before, after) in enumerate(sides):
        if before or after:
            kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
            places = np.pad(kept, (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, on_device(torch.tensor(places), x.device))
    return x


@operator("CenterCropPad")
def centre(x: Tensor, shape: Ints, axes: Ints | None = None) -> Tensor:
    axes = axes or list(range(x.dim()))
    gaps = [n - x.shape[axis] for n, axis in zip(shape, axes, strict=True)]
    before = [int(gap / 2) for gap in gaps]
    return pad(x, before + [gap - first for gap, first in zip(gaps, before, strict=True)], axes=axes)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR" and x.shape[1] > blocksize**2:
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    y = F.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" and x.shape[1] > 1 else y


@operator("Trilu")
def triangle(x: Tensor, k: Ints | int = 0, upper: int = 1) -> Tensor:
    return x.triu(_listed(k)[0]) if upper else x.tril(_listed(k)[0])


@operator("OneHot")
def one_hot(indices: Tensor, depth: Any, values: Tensor, axis: int = -1) -> Tensor:
    count = int(_listed(depth)[0])
    is_hot = _from_start(indices.long(), count)[..., None] == torch.arange(count, device=indices.device)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


@operator("ConstantOfShape")
def constant_of_shape(shape: Ints, value: np.ndarray | None = None, *, device: torch.device) -> Tensor:
    fill = np.zeros(1, np.float32) if value is None else value
    return torch.full(shape, fill.item(), dtype=getattr(torch, fill.dtype.name), device=device)


@operator("Range")
def arange(start: Any, limit: Any, delta: Any, stash_type: int = 1, *, device: torch.device) -> Tensor:
    if delta == 0:
        raise RefusedError("has a delta of 0")
    return torch.arange(start, limit if (limit - start) * delta > 0 else start, delta, device=device)
