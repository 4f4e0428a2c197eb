"""Brings channels to a like range, judged from a sample. Where a group of codes runs across channels, the widest would
otherwise set the step for all."""

import torch
from torch import Tensor

from .backends import backend_for

ROWS = 2048
# A channel that is quiet in the sample may not be so elsewhere, so each range grows by this share of the mean one.
DAMPING, LEAST_RANGE = 0.1, 1e-20


def channel_scales(x: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    """Float32 centres and factors, for a dense tensor whose channels lie side by side."""
    rows = x.numel() // channels
    step = -(-rows // ROWS) | 1  # odd, so that it does not keep to a few columns of an image
    centres, factors = x.new_empty(channels, dtype=torch.float32), x.new_empty(channels, dtype=torch.float32)
    getattr(backend_for(x), "scales_into", _scales_into)(centres, factors, x, -(-rows // step), step * channels)
    return centres, factors


def factors_for(widths: Tensor) -> Tensor:
    """If the whole sample is flat, nothing is scaled."""
    mean = widths.mean()
    return (1 / (widths + mean * DAMPING)).where(mean > LEAST_RANGE, 1.0)


def _scales_into(centres: Tensor, factors: Tensor, x: Tensor, rows: int, pitch: int) -> None:
    low, high = x.as_strided((rows, len(centres)), (pitch, 1)).float().aminmax(dim=0)
    centres.copy_(low)
    factors.copy_(factors_for(high - low))
