"""Sums, extremes and their like, over some axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .table import Ints, RefusedError, operator


def _reduction(name: str, function: Callable[[Tensor, Ints, bool], Tensor]) -> None:
    @operator(name)
    def run(x: Tensor, axes: Ints | int | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        axes = [axes] if isinstance(axes, int) else axes
        if not axes and noop_with_empty_axes:
            y = function(x[None], [0], False)
        else:
            y = function(x, list(dict.fromkeys(axes or range(x.dim()))), bool(keepdims))
        return y if x.is_floating_point() else y.to(x.dtype)


def _extreme(function: Callable[..., Tensor], of_nothing: float) -> Callable[[Tensor, Ints, bool], Tensor]:
    return lambda x, *rest: x.sum(*rest) + of_nothing if 0 in x.shape[1:] else function(x, *rest)


def _largest(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    """Not `amax`, which NNIE would take after the last layer too. Version 0.1 left that to the host."""
    for axis in sorted((each % x.dim() for each in axes), reverse=True):
        x = x.max(axis, keepdims).values
    return x


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _product(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    for axis in sorted((each % x.dim() for each in axes), reverse=True):
        x = x.prod(axis, keepdims)
    return x


_reduction("ReduceMean", lambda x, *rest: _real(x).mean(*rest))
_reduction("ReduceSum", torch.sum)
_reduction("ReduceMax", _extreme(_largest, -math.inf))
_reduction("ReduceMin", _extreme(torch.amin, math.inf))
_reduction("ReduceProd", _product)
_reduction("ReduceL1", lambda x, *rest: x.abs().sum(*rest))
_reduction("ReduceL2", lambda x, *rest: torch.linalg.vector_norm(_real(x), 2, *rest))
_reduction("ReduceSumSquare", lambda x, *rest: x.square().sum(*rest))
_reduction("ReduceLogSum", lambda x, *rest: x.sum(*rest).log())
_reduction("ReduceLogSumExp", torch.logsumexp)


def _place_of(name: str, function: Callable[..., Tensor]) -> None:
    @operator(name)
    def run(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))


_place_of("ArgMax", torch.argmax)
_place_of("ArgMin", torch.argmin)


@operator("TopK")
def top_k(x: Tensor, k: Ints | int, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Of equal values the earlier comes first, which `torch.topk` does not promise. It is exported as a TopK."""
    count = k[0] if isinstance(k, list) else k
    if not sorted and count > 1:
        raise RefusedError("leaves its order open. Export it with sorted=1")
    if torch.compiler.is_exporting():
        return list(x.topk(count, axis, bool(largest)))
    return [each.narrow(axis, 0, count) for each in x.sort(dim=axis, descending=bool(largest), stable=True)]


@operator("CumSum")
def cumulative_sum(x: Tensor, axis: Ints | int, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = axis[0] if isinstance(axis, list) else axis
    y = x.flip(along).cumsum(along, dtype=x.dtype).flip(along) if reverse else x.cumsum(along, dtype=x.dtype)
    return y - x if exclusive else y
