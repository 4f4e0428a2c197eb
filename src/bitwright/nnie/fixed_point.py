"""Signed 20.12 fixed point: the chip's outputs, and the numbers of its BatchNorm and Scale layers."""

import torch
from torch import Tensor

from ..errors import ArgumentError

ONE = 4096
_CANDIDATES = 512
_MARGIN = 2.0**-21  # keeps a number above its 4096th, however the mapper's float32 rounds it


def to_fixed_point(x: Tensor) -> Tensor:
    """Return the chip's output words: signed 20.12, truncated toward zero."""
    return (x.double() * ONE).trunc().clamp(-(2**31), 2**31 - 1).to(torch.int32)


def from_fixed_point(words: object) -> Tensor:
    """Return the values of NNIE's 20.12 output words, as float32. Words may be read as signed or as unsigned.

    >>> from_fixed_point([0x1000, 0xFFFFF800, -1])
    tensor([ 1.0000e+00, -5.0000e-01, -2.4414e-04])
    """
    integers = torch.as_tensor(words)
    if integers.is_floating_point():
        raise ArgumentError(f"20.12 words are integers, not {integers.dtype}. Read the buffer as int32.")
    return integers.long().to(torch.int32).float() / ONE


def truncated(x: Tensor) -> Tensor:
    return from_fixed_point(to_fixed_point(x))


def is_whole(x: Tensor) -> Tensor:
    """Return which numbers are whole 4096ths."""
    return x.double() * ONE % 1 == 0


def in_two_steps(scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return float64 a > 0, p, b and q with (a x + p) b + q = scale x + shift, which lose little when truncated.

    Truncating a factor of 0.0377 itself would lose 0.26%. Here b and q are whole 4096ths, and are chosen among many so
    that a and p lie just above one. That factor then loses 0.002%.
    """
    scale, shift = scale.double()[:, None], shift.double()[:, None]
    steps = torch.arange(_CANDIDATES, dtype=torch.float64, device=scale.device)
    odd = (2 * (scale.abs() * ONE / 2).floor() + 2 * steps + 1).copysign(scale) / ONE  # odd, so that p takes any value
    b = odd.gather(1, _truncation_loss(scale / odd, relative=True).argmin(1, keepdim=True))
    is_plain = (is_whole(scale) & is_whole(shift)) | (scale.abs() < ONE**-3)
    b = scale.where(is_plain, b)
    near = ((shift * ONE).round() + steps - _CANDIDATES // 2) / ONE
    q = near.gather(1, _truncation_loss((shift - near) / b, relative=False).argmin(1, keepdim=True))
    q = shift.where(is_plain | is_whole(shift), q)
    a, p = (scale / b).where(~is_plain, 1.0), ((shift - q) / b).where(~is_plain, 0.0)
    return a[:, 0], p[:, 0], b[:, 0], q[:, 0]


def _truncation_loss(x: Tensor, relative: bool) -> Tensor:
    size = x.abs() * ONE
    loss = size - (size * (1 - _MARGIN)).floor()
    return loss / size if relative else loss
