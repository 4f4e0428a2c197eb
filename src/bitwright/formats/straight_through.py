"""Rounding that gradients pass straight through."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..kernels.rounding import observe
from .gfpq import GFPQ, check_type


class _Substitute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor) -> Tensor:
        # An input that comes back as it is counts as a view, and could not be changed in place afterwards.
        return value.clone() if torch.compiler.is_compiling() else value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def substitute(x: Tensor, value: Tensor) -> Tensor:
    """A tensor that holds `value` and sends its gradient to x."""
    return _Substitute.apply(x, value.detach()) if x.requires_grad and torch.is_grad_enabled() else value


def own_window(x: Tensor, fmt: GFPQ) -> Tensor:
    """The window of x's finite values."""
    if x.dtype == torch.float64 and x.numel():  # float32 could round the maximum up onto a level
        return fmt.window(*x.detach().nan_to_num(0.0, 0.0, 0.0).aminmax())
    reach = torch.zeros(1, 2, dtype=torch.float32, device=x.device)
    observe(reach, 0, x)
    return fmt.window(reach[0, 0], reach[0, 1])


def fake_quantize(x: Tensor, fmt: GFPQ, bounds: tuple[float | Tensor, float | Tensor] | None = None) -> Tensor:
    """Round x to `fmt`, keeping its type, device and layout. The gradient passes straight through.

    `bounds` is `(low, high)`, as numbers or one-element tensors; None takes them from the finite values of x.

    >>> fake_quantize(torch.tensor([-3.0, 0.001, 0.5, 4.0]), GFPQ(), bounds=(-1.0, 1.0))
    tensor([-1.0000,  0.0000,  0.5000,  1.0000])
    """
    if not isinstance(fmt, GFPQ):
        raise ArgumentError(f"fmt must be a number format such as bitwright.GFPQ(8), not {fmt!r}.")
    check_type(x)
    z = own_window(x, fmt) if bounds is None else _given_window(x, fmt, bounds)
    return substitute(x, fmt.round(x, z))


def _given_window(x: Tensor, fmt: GFPQ, bounds: tuple[float | Tensor, float | Tensor]) -> Tensor:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ArgumentError(f"bounds must be (low, high) or None, not {bounds!r}.")
    low, high = bounds
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        ends = [end.detach() if isinstance(end, Tensor) else torch.tensor(end) for end in bounds]
        if any(end.numel() != 1 for end in ends):
            raise ArgumentError(f"{fmt} has one range a tensor. Give low and high as single values.")
        return fmt.window(*(end.reshape(()).nan_to_num(0.0) for end in ends)).to(x.device, non_blocking=x.is_cuda)
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise ArgumentError(f"bounds must be finite, with low <= high. Got {bounds!r}.")
    z = fmt.window(*torch.tensor([low, high], dtype=torch.float64, device="cpu"))
    return z.to(x.device, non_blocking=x.is_cuda)
