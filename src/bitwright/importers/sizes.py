"""Arithmetic on shapes, as files spell it out before a Reshape or a Resize.

Sizes are NumPy arrays of Python objects. So they need no device, and a batch size can stay a symbol in an export.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch

from .operators.moving import slices_of
from .operators.pointwise import DTYPES

Sizes = np.ndarray


def as_sizes(values: Any) -> Sizes:
    return np.array(values, dtype=object)


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    def rounded(*numbers: Any) -> Any:
        result = function(*numbers)
        return float(np.float32(result)) if isinstance(result, float) else result

    return lambda *arrays: np.frompyfunc(rounded, len(arrays), 1)(*arrays)


def _is_real(number: Any) -> bool:
    return isinstance(number, float | torch.SymFloat)


def _cast(x: Sizes, to: int, **_: Any) -> Any:
    kind = bool if DTYPES[to] == torch.bool else torch.sym_float if DTYPES[to].is_floating_point else torch.sym_int
    return _each(kind)(x)


def _integers(values: Any) -> Any:
    return None if values is None else np.ravel(values).tolist()


def _slice(x: Sizes, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Sizes:
    parts = slices_of(x.shape, *map(_integers, (starts, ends, axes, steps)))
    return x[tuple(parts.get(axis, slice(None)) for axis in range(x.ndim))]


def _reshape(x: Sizes, shape: Sizes, allowzero: int = 0) -> Sizes:
    return x.reshape([n or x.shape[axis] for axis, n in enumerate(shape.tolist())])


def _product(x: Sizes, axes: Any = None, keepdims: int = 1, **_: Any) -> Any:
    return np.prod(x, None if axes is None else tuple(_integers(axes)), keepdims=bool(keepdims))


def _split(x: Sizes, split: Any = None, axis: int = 0, num_outputs: int = 0, *, outputs: int) -> list[Sizes]:
    return np.array_split(x, outputs if split is None else np.cumsum(_integers(split))[:-1], axis)


def _shape(x: torch.Tensor, start: int = 0, end: int | None = None) -> list[int]:
    return list(x.shape[start:end])


# These take a tensor, and are where sizes come from.
SOURCES: dict[str, Callable[..., Any]] = {
    "Shape": _shape,
    "Size": lambda x: math.prod(x.shape),
}
SIZE_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": _each(lambda a, b: a + b),
    "Sub": _each(lambda a, b: a - b),
    "Mul": _each(lambda a, b: a * b),
    "Div": _each(lambda a, b: a / b if _is_real(a) else a // b if a * b >= 0 else -(-a // b)),
    "Neg": _each(lambda a: -a),
    "Pow": _each(lambda a, b: a**b if _is_real(a) else int(a**b)),
    "Sqrt": _each(lambda a: a**0.5),
    "Floor": _each(lambda a: torch.sym_float(math.floor(a))),
    "Ceil": _each(lambda a: torch.sym_float(math.ceil(a))),
    "Mod": lambda a, b, fmod=0: _each(lambda a, b: math.fmod(a, b) if fmod and a < 0 else a % b)(a, b),
    "Max": lambda *arrays: reduce(_each(torch.sym_max), arrays),
    "Min": lambda *arrays: reduce(_each(torch.sym_min), arrays),
    "Equal": _each(lambda a, b: bool(a == b)),
    "Greater": _each(lambda a, b: bool(a > b)),
    "Less": _each(lambda a, b: bool(a < b)),
    "Not": _each(lambda a: not a),
    "Where": _each(lambda condition, a, b: a if condition else b),
    "Cast": _cast,
    "Identity": lambda x: x,
    "Gather": lambda x, indices, axis=0: x.take(indices.astype(int), axis),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(_integers(axes))),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(_integers(axes))),
    "Reshape": _reshape,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "ReduceProd": _product,
}
