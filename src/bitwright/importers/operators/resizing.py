"""Resize in all its modes, and sampling on a grid."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from .pooling import resampled
from .table import Ints, RefusedError, operator


class _Method(NamedTuple):
    mode: str
    coordinates: str
    nearest_mode: str = "round_prefer_floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False


# What `F.interpolate` computes with these arguments, on a map.
_IN_TORCH: dict[_Method, dict[str, Any]] = {
    _Method("nearest", "asymmetric", "floor"): {"mode": "nearest"},
    _Method("linear", "half_pixel"): {"mode": "bilinear", "align_corners": False},
    _Method("linear", "align_corners"): {"mode": "bilinear", "align_corners": True},
    _Method("cubic", "half_pixel"): {"mode": "bicubic", "align_corners": False},
    _Method("cubic", "align_corners"): {"mode": "bicubic", "align_corners": True},
}
_ROUNDINGS: dict[str, Callable[..., np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _places(coordinates: str, length: int, count: int, factor: float) -> np.ndarray:
    """Return where each output lies in the input. In float32, since ties decide which pixel is nearest."""
    x, scale, half = np.arange(count, dtype=np.float32), np.float32(factor), np.float32(0.5)
    match coordinates:
        case "asymmetric":
            return x / scale
        case "align_corners":
            return x * np.float32(length - 1) / np.float32(max(count - 1, 1))
        case "tf_half_pixel_for_nn":
            return (x + half) / scale
        case "half_pixel" | "pytorch_half_pixel":
            return x if count == 1 and coordinates != "half_pixel" else (x + half) / scale - half
        case "half_pixel_symmetric":
            return np.float32(length / 2 * (1 - count / (factor * length))) + (x + half) / scale - half
    raise RefusedError(f"has the unknown coordinate_transformation_mode {coordinates!r}. Export it with another")


def _weights(method: _Method, places: np.ndarray, length: int, factor: float) -> np.ndarray:
    """Return the weight of each input in each output."""
    if method.mode == "nearest":
        return np.eye(length)[_ROUNDINGS[method.nearest_mode](places).clip(0, length - 1).astype(int)]
    narrowing = min(factor, 1) if method.antialias else 1
    reach = math.ceil((1 if method.mode == "linear" else 2) / narrowing)
    taps = np.floor(places).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    gap, a = np.abs(taps - places[:, None]) * narrowing, method.cubic_a
    if method.mode == "linear":
        weights = np.maximum(1 - gap, 0)
    else:
        outer = a * (((gap - 5) * gap + 8) * gap - 4) * (gap < 2)
        weights = np.where(gap <= 1, ((a + 2) * gap - (a + 3)) * gap**2 + 1, outer)
    if method.exclude_outside:
        weights = weights * ((taps >= 0) & (taps < length))
    matrix = np.zeros((len(places), length))
    np.add.at(matrix, (np.arange(len(places))[:, None], taps.clip(0, length - 1)), weights)
    return matrix / np.maximum(matrix.sum(1, keepdims=True), 1e-12)


@lru_cache(256)
def _matrix(method: _Method, length: int, count: int, factor: float) -> np.ndarray:
    return _weights(method, _places(method.coordinates, length, count, factor), length, factor)


@lru_cache(256)
def _torch_arguments(method: _Method, axes: tuple[tuple[int, int, float], ...]) -> dict[str, Any] | None:
    """Return the arguments with which torch resizes a map in the same way, if there are any."""
    for other, arguments in _IN_TORCH.items():
        # At other factors, torch's nearest pixel depends on its own float errors.
        is_safe = other.mode != "nearest" or all(max(n, count) % min(n, count) == 0 for n, count, _ in axes)
        pairs = ((_matrix(method, n, count, factor), _matrix(other, n, count, count / n)) for n, count, factor in axes)
        if is_safe and all(np.abs(a - b).max() < 1e-5 for a, b in pairs):
            return arguments
    return None


def _counts(shape: Ints, scales: list[float], sizes: Ints, policy: str) -> list[tuple[int, float]]:
    """Return each axis's new length and factor."""
    if not sizes:
        return [
            (n, 1.0) if scale == 1 else (int(np.float32(n) * np.float32(scale)), scale)
            for n, scale in zip(shape, scales, strict=True)
        ]
    factors = [1.0 if count == n else count / n for count, n in zip(sizes, shape, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, factors, strict=True))
    factor = min(factors) if policy == "not_larger" else max(factors)
    return [(int(factor * n + 0.5), factor) for n in shape]


@operator("Resize")
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: Ints | None = None,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    aligns_last_pixel: bool = False,
    any_batch: bool = False,
) -> Tensor:
    """`aligns_last_pixel` says what align_corners means where a scale gives no whole length."""
    axes = [axis % x.dim() for axis in axes or range(x.dim())]
    coordinates = coordinate_transformation_mode
    if sizes and any_batch and axes[0] == 0:
        axes, sizes = axes[1:], sizes[1:]
    method = _Method(mode, coordinates, nearest_mode, cubic_coeff_a, bool(exclude_outside), bool(antialias))
    wanted = _counts([x.shape[axis] for axis in axes], scales or [], sizes or [], keep_aspect_ratio_policy)
    if coordinates == "tf_crop_and_resize":
        return _cropped(x, method, dict(zip(axes, wanted, strict=True)), roi or [], extrapolation_value)
    changed = {axis: (x.shape[axis], *each) for axis, each in zip(axes, wanted, strict=True) if each[1] != 1}
    is_ambiguous = coordinates == "align_corners" and not (sizes or aligns_last_pixel)
    if is_ambiguous and any(abs(n * factor - count) > 1e-3 for n, count, factor in changed.values()):
        raise RefusedError("aligns corners at a length that is not whole, on which runtimes disagree. Give it sizes")
    if not all(count for _, count, _ in changed.values()):
        raise RefusedError("gives an empty tensor. Use a larger input")
    if x.dim() == 4 and changed and min(changed) >= 2 and x.is_floating_point():
        sides = tuple(changed.get(axis, (x.shape[axis], x.shape[axis], 1.0)) for axis in (2, 3))
        if (arguments := _torch_arguments(method, sides)) is not None:
            return F.interpolate(x, [count for _, count, _ in sides], **arguments)
    last = range(min(changed, default=x.dim()), x.dim())
    return resampled(x, [_matrix(method, *changed[axis]) if axis in changed else None for axis in last]) if last else x


def _cropped(x: Tensor, method: _Method, wanted: dict[int, tuple[int, float]], roi: list[float], fill: float) -> Tensor:
    matrices: list[np.ndarray | None] = [None] * x.dim()
    for (axis, (count, factor)), start, end in zip(wanted.items(), roi, roi[len(wanted) :], strict=False):
        if (start, end, factor) != (0, 1, 1):
            shares = np.linspace(start, end, count) if count > 1 else np.array([(start + end) / 2])
            weights = _weights(method, shares * (x.shape[axis] - 1), x.shape[axis], factor)
            matrices[axis] = weights * ((shares >= 0) & (shares <= 1))[:, None]
    return resampled(x - fill, matrices) + fill if fill else resampled(x, matrices)


@operator("Upsample")
def upsample(x: Tensor, scales: list[float], mode: str = "nearest") -> Tensor:
    """This is also the Resize of opset 10."""
    rounding = "floor" if min(scales) >= 1 else "ceil"
    mode = "linear" if mode == "bilinear" else mode
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Ints, align_corners: int = 0) -> Tensor:
    return F.affine_grid(theta, size, bool(align_corners))
