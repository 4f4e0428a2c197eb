"""Bring a tensor's channels and rows to a similar range before it is coded, so that no outlier sets the step for all."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..kernels.packing import MAX_PERIOD, Scheme, channel_scales
from .codecs import MIN_ROWS

Standardizer = Callable[[Tensor, Scheme], Scheme]  # adds the scales for a dense tensor to a scheme


def given(centres: Tensor, factors: Tensor, inner: int, scheme: Scheme) -> Scheme:
    """Use a norm's own statistics. Each holds for `inner` elements in a row."""
    if centres.numel() * inner >= MAX_PERIOD:
        return scheme
    return scheme._replace(centres=_float_vector(centres), factors=_float_vector(factors), inner=inner)


def _by_axis(axis: int, x: Tensor, scheme: Scheme) -> Scheme:
    """Give each channel a centre and factor, if the channels are innermost and have enough rows."""
    channels = x.shape[axis]
    if x.stride(axis) != 1 or not 1 < channels <= x.numel() // MIN_ROWS:
        return scheme
    return given(*channel_scales(x, channels), 1, scheme)


by_channel, by_feature = partial(_by_axis, 1), partial(_by_axis, -1)
by_token = by_feature


def _float_vector(x: Tensor) -> Tensor:
    return x if x.dim() == 1 and x.dtype == torch.float32 else x.float().reshape(-1)
