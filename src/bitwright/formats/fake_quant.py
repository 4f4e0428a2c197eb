"""Fake quantization: rounding with a straight-through gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..kernels.strides import laid_out_like, swap_channels
from .base import Format, check_type, qparams_of, scale_count

Bounds = tuple[float | Tensor, float | Tensor]


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor) -> Tensor:
        # An input that comes back as it is counts as a view, and could not be changed in place afterwards.
        return value.clone() if torch.compiler.is_compiling() else value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def straight_through(x: Tensor, value: Tensor) -> Tensor:
    """Return a tensor that holds `value` and sends its gradient to x."""
    return _StraightThrough.apply(x, value.detach()) if x.requires_grad and torch.is_grad_enabled() else value


def round_with_gradient(x: Tensor, fmt: Format, qparams: Tensor, log_scale: Tensor | None = None) -> Tensor:
    """Round x. The gradient passes straight through, except where the format clips.

    `log_scale` is the logarithm of a learned factor on the scale. It gets the gradient of LSQ (Esser et al., 2020).
    """
    if not torch.is_grad_enabled() or not (x.requires_grad or log_scale is not None):
        return fmt.round(x, qparams)
    levels, passes = fmt.round_with_mask(x, qparams)
    if log_scale is None:
        return straight_through(x, levels) if passes is None else _Masked.apply(x, levels, passes)
    unclipped = x if passes is None else x.where(passes, 0.0)
    return straight_through(unclipped + log_scale * (levels - unclipped.detach()).nan_to_num(0.0, 0.0, 0.0), levels)


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, passes: Tensor) -> Tensor:
        ctx.save_for_backward(passes)
        return _StraightThrough.forward(ctx, x, value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.where(ctx.saved_tensors[0], 0.0), None, None


def fake_quantize(
    x: Tensor, fmt: Format, bounds: Bounds | None = None, *, groups: int = 1, transposed: bool = False
) -> Tensor:
    """Round x to `fmt`, keeping its type, device and layout. The gradient passes straight through, except where an
    affine format clips.

    Args:
        bounds: `(low, high)`, as numbers, or as tensors with one value or one for each range. None takes them from the
            finite values of x.
        groups: Of the convolution, for a format with a range for each group or channel. x is then its weight.
        transposed: Whether that convolution is a transposed one.

    >>> from bitwright import GFPQ
    >>> fake_quantize(torch.tensor([-3.0, 0.001, 0.5, 4.0]), GFPQ(), bounds=(-1.0, 1.0))
    tensor([-1.0000,  0.0000,  0.5000,  1.0000])
    """
    if not isinstance(fmt, Format):
        raise ArgumentError(f"fmt must be a number format such as GFPQ(8) or Affine(8), not {fmt!r}.")
    check_type(x)
    outputs = x.shape[0] if x.dim() else 1
    if type(groups) is not int or groups < 1 or outputs % groups or (transposed and x.dim() < 2):
        raise ArgumentError(f"A tensor of shape {list(x.shape)} is no weight with groups={groups!r}. Check both.")
    rows = scale_count(fmt, x.shape[1] * groups if transposed else outputs, groups)
    source = swap_channels(x, groups) if transposed else x
    qparams = qparams_of(fmt, source, rows) if bounds is None else _given_qparams(source, fmt, bounds, rows)
    y = round_with_gradient(source, fmt, qparams)
    y = swap_channels(y, groups) if transposed else y
    return y if rows == 1 and not transposed else laid_out_like(y, x)


def _given_qparams(x: Tensor, fmt: Format, bounds: Bounds, rows: int) -> Tensor:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ArgumentError(f"bounds must be (low, high) or None, not {bounds!r}.")
    low, high = bounds
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        ends = [end.detach() if isinstance(end, Tensor) else torch.tensor(end) for end in bounds]
        if any(end.numel() not in (1, rows) for end in ends):
            wanted = "one range a tensor. Give low and high as single values"
            if scale_count(fmt, 2, 2) > 1:
                wanted = f"{rows} here. Give low and high with that many values, and set groups= as for the convolution"
            raise ArgumentError(f"{fmt} has {wanted}.")
        ends = [end.reshape(-1).to(x.device, non_blocking=x.is_cuda) for end in ends]
        return fmt.qparams(*ends)
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise ArgumentError(f"bounds must be finite, with low <= high. Got {bounds!r}.")
    # Filled on a GPU, since a copy from the host would wait for it. Other accelerators may have no float64.
    ends = [torch.full((), float(end), dtype=torch.float64, device=x.device if x.is_cuda else "cpu") for end in bounds]
    return fmt.qparams(*ends).to(x.device)
