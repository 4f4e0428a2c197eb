"""What the rarer Caffe layers compute in float: those that exports never have, and those of Caffe's forks."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The mapper is not known to take these. `convert` reads them, and writes other layers in their place.
FOREIGN = frozenset({"Axpy", "Clip", "Crop", "Interp", "Mish", "ReLU6", "Reorg", "ShuffleChannel", "Swish", "Tile"})
FOREIGN |= {"PassThrough"}  # the mapper's own, but its order of channels is a guess


def interpolated_size(p: Any, size: Any, like: Any = None) -> list[int]:
    if like is not None or p["height"]:
        return [p["height"], p["width"]] if like is None else list(like)
    shrunk = [(n - 1) // p["shrink_factor"] + 1 for n in size]
    return [n + (n - 1) * (p["zoom_factor"] - 1) for n in shrunk]


def crop_offsets(p: Any, rank: int) -> dict[int, int]:
    axes = range(p["axis"] % rank, rank)
    return dict(zip(axes, (p["offset"] or [0]) * (len(axes) if len(p["offset"]) < 2 else 1), strict=True))


def _interp(p: Any, blobs: list[Tensor], x: Tensor, *like: Tensor) -> Tensor:
    size = interpolated_size(p, x.shape[2:], *(each.shape[2:] for each in like))
    return F.interpolate(x, size, mode="bilinear", align_corners=True)


def _crop(p: Any, blobs: list[Tensor], x: Tensor, like: Tensor) -> Tensor:
    for axis, offset in crop_offsets(p, x.dim()).items():
        x = x.narrow(axis, offset, like.shape[axis])
    return x


def _reorg(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    """Darknet's, which reads the input as a map that is `stride` times as high and as wide."""
    (count, channels, height, width), stride = x.shape, p["stride"]
    wide = x.reshape(count, -1, height * stride, width * stride)
    parts = [wide[..., row::stride, column::stride] for row in range(stride) for column in range(stride)]
    return torch.cat(parts, 1).reshape(count, channels * stride**2, height // stride, width // stride)


def _pass_through(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    rows, columns = p["block_height"], p["block_width"]
    return torch.cat([x[..., row::rows, column::columns] for row in range(rows) for column in range(columns)], 1)


def _reduction(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    rows = x.flatten(p["axis"])
    terms = {"SUM": rows, "ASUM": rows.abs(), "SUMSQ": rows * rows, "MEAN": rows / rows.shape[-1]}
    return terms[p["operation"]].sum(-1) * p["coeff"]


def _mvn(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    axes = list(range(1 if p["across_channels"] else 2, x.dim()))
    centred = x - x.mean(axes, keepdim=True)
    return (
        centred / (centred.square().mean(axes, keepdim=True).sqrt() + p["eps"]) if p["normalize_variance"] else centred
    )


def _lrn(p: Any, blobs: list[Tensor], x: Tensor) -> Tensor:
    size = p["local_size"]
    if p.get("norm_region") == "WITHIN_CHANNEL":
        return x * (1 + p["alpha"] * F.avg_pool2d(x * x, size, 1, size // 2)) ** -p["beta"]
    squares = F.pad(x * x, (0, 0, 0, 0, size // 2, size // 2)).unfold(1, size, 1).sum(-1)
    return x * (p["k"] + p["alpha"] / size * squares) ** -p["beta"]


def log_of_base(p: Any) -> float:
    return 1.0 if p["base"] == -1 else math.log(p["base"])


RUN: dict[str, Callable[..., Any]] = {
    "AbsVal": lambda p, blobs, x: x.abs(),
    "Axpy": lambda p, blobs, a, x, y: a.reshape(*a.shape[:2], 1, 1) * x + y,
    "BNLL": lambda p, blobs, x: F.softplus(x),
    "Clip": lambda p, blobs, x: x.clamp(p["min"], p["max"]),
    "CReLU": lambda p, blobs, x: torch.cat([x, -x], 1).relu(),
    "Crop": _crop,
    "ELU": lambda p, blobs, x: x.where(x > 0, p["alpha"] * x.expm1()),
    "Exp": lambda p, blobs, x: ((x * p["scale"] + p["shift"]) * log_of_base(p)).exp(),
    "Interp": _interp,
    "Log": lambda p, blobs, x: (x * p["scale"] + p["shift"]).log() / log_of_base(p),
    "LRN": _lrn,
    "Mish": lambda p, blobs, x: x * F.softplus(x).tanh(),
    "MVN": _mvn,
    "PassThrough": _pass_through,
    "Reduction": _reduction,
    "ReLU6": lambda p, blobs, x: x.clamp(0, 6),
    "Reorg": _reorg,
    "ShuffleChannel": lambda p, blobs, x: F.channel_shuffle(x, p["group"]),
    "Swish": lambda p, blobs, x: x * (x * p["beta"]).sigmoid(),
    "Threshold": lambda p, blobs, x: (x > p["threshold"]).to(x.dtype),
    "Tile": lambda p, blobs, x: torch.cat([x] * p["tiles"], p["axis"]),
}
