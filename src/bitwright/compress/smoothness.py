"""Decide whether a chain's derivative can be computed from a noisy input.

`x / (1 + exp(-x))` can and `1 / x` cannot, so no list of ops can tell. A run of ops on one tensor is a function of one
number, and that is tried on the host, once for each spelling.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_internals import outside_tracing
from .calls import callee_of
from .op_facts import Trait
from .replay import Computed, Value, View

_CONSTANTS = (int, float, str, type(None))
_STEP, _NEAR, _FAR = 1 / 16, 4, 40
# The derivative's mean squared change over a step, as a share of its mean square. GELU has 0.001, tanh 0.003,
# hard-swish 0.007 and ReLU 0.016.
_MAX_CHANGE = 0.01
_MAX_SLOPE = 4  # times (1 + |x|)², so that a cube passes and exp does not


class Curve(NamedTuple):
    """A function of one number. An argument is a constant, another curve, or `...` for the number itself."""

    function: Any
    args: tuple[Hashable, ...]
    kwargs: tuple[tuple[str, Hashable], ...]

    def __call__(self, x: Tensor) -> Tensor:
        def given(each: Any) -> Any:
            return x.clone() if each is ... else each(x) if isinstance(each, Curve) else each

        args = list(map(given, self.args))
        return args[0] if self.function is None else self.function(*args, **{k: given(v) for k, v in self.kwargs})


def tolerates_noise(value: Value) -> bool:
    """Return whether the value's derivative with respect to its inputs changes slowly."""
    if isinstance(value, Computed) and not value.is_safe:
        if value.is_safe_op and all(map(tolerates_noise, value.operands)):
            value.is_safe = True
        elif (found := curve_of(value)) is not None:
            value.is_safe = is_gentle(found[0]) and tolerates_noise(found[1])
    return value.is_safe


def curve_of(value: Value) -> tuple[Curve, Value, Hashable] | None:
    """Return the value as a function of one earlier one, going back as far as it can; that one; and how it is seen."""
    if not isinstance(value, Computed):
        return None
    if value.curve is ...:
        value.curve = _curve_of(value)
    return value.curve


def _curve_of(value: Computed) -> tuple[Curve, Value, Hashable] | None:
    traits = Trait.POINTWISE if value.function is None else callee_of(value.function).traits
    if not traits & Trait.POINTWISE or traits & Trait.PERIODIC:
        return None
    starts, given, kwargs = set[tuple[Value, Hashable]](), list[Any](), value.kwargs or {}
    for each in (*value.args, *kwargs.values()):
        if type(each) is View:
            curve, start, seen = curve_of(each.value) or (..., each.value, None)
            starts.add((start, seen if curve is not ... and _is_whole(each) else (seen, each[1:])))
            given.append(curve)
        elif isinstance(each, _CONSTANTS):
            given.append(each)
        else:
            return None
    count = len(value.args)
    curve = Curve(value.function, tuple(given[:count]), tuple(zip(kwargs, given[count:], strict=True)))
    return (curve, *starts.pop()) if len(starts) == 1 else None


def _is_whole(view: View) -> bool:
    value = view.value
    return isinstance(value, Computed) and (view.shape, view.strides) == (value.shape, value.strides)


@lru_cache(maxsize=1024)
def is_gentle(curve: Curve) -> bool:
    """Return whether the curve's derivative is bounded and changes slowly."""
    # The caller's saved-tensor hooks must not see this graph.
    plain = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with outside_tracing(), torch.enable_grad(), plain:
        x = (torch.arange(-_FAR, _FAR, _STEP, dtype=torch.float64, device="cpu") + _STEP / 3).requires_grad_()
        y = curve(x)
        if not y.requires_grad:  # a comparison
            return False
        slopes, x, y = torch.autograd.grad(y.sum(), x)[0], x.detach(), y.detach()
        near = slopes[x.abs() < _NEAR]
        limits = _MAX_SLOPE * (1 + x.abs()) ** 2 * near.abs().mean()  # so that a constant factor changes nothing
        is_bounded = y.isfinite().all() and (slopes.abs() <= limits).all()
        has_no_jump = (y.diff().abs() <= 2 * _STEP * slopes.abs().max()).all()
        return bool(is_bounded and has_no_jump and near.diff().square().sum() <= _MAX_CHANGE * near.square().sum())
