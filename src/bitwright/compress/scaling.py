"""Bring a tensor's channels and rows to a similar range before it is coded, so that no outlier sets the step for all.

A pretrained transformer has both kinds: channels that are large in every token, and a few tokens, such as the first,
that are a thousand times larger in a few channels. Padding gives a third, rows of zeros, whose gradient after a norm
is so large that any noise on them would drown the rest.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.packing import MAX_PERIOD, Scheme, channel_scales, row_scales
from .codecs import MIN_ROWS

Standardizer = Callable[[Tensor, Scheme], Scheme]  # adds the scales for a dense tensor to a scheme

# With fewer, the scales would take over a quarter as much memory as 4-bit codes.
MIN_TOKENS = MIN_WIDTH = 64


def given(centres: Tensor, factors: Tensor, inner: int, scheme: Scheme) -> Scheme:
    """Use these scales, each of which holds for `inner` neighbouring elements."""
    if centres.numel() * inner >= MAX_PERIOD:
        return scheme
    return Scheme(scheme.bits, scheme.seed, centres=_float_vector(centres), factors=_float_vector(factors), inner=inner)


def by_channel(x: Tensor, scheme: Scheme, axis: int = 1) -> Scheme:
    """Give each channel a centre and factor, if the channels are innermost and have enough rows."""
    channels = x.shape[axis]
    if x.stride(axis) != 1 or not 1 < channels <= x.numel() // MIN_ROWS:
        return scheme
    return given(*channel_scales(x, channels), 1, scheme)


def for_linear(x: Tensor, scheme: Scheme) -> Scheme:
    return by_token(x, scheme) if x.size(-1) >= 2 * MIN_WIDTH else by_channel(x, scheme, -1)


def for_activation(x: Tensor, scheme: Scheme) -> Scheme:
    """Scale an image's channels, or a sequence's tokens and channels."""
    if x.stride(-1) != 1:
        return by_channel(x, scheme) if x.dim() > 2 else scheme
    return by_token(x, scheme) if x.size(-1) >= MIN_WIDTH else scheme


def by_token(x: Tensor, scheme: Scheme, width: int = 0, rows: tuple[Tensor, Tensor] | None = None) -> Scheme:
    """Standardize each run of `width` elements, by default the last axis, and then scale the channels.

    `rows` are a norm's own statistics, if it has any. Without them, a row of zeros stays zero.
    """
    width = width or x.size(-1)
    if x.stride(-1) != 1 or x.numel() >= MAX_PERIOD:
        return scheme
    centres, factors = row_scales(x, width) if rows is None else map(_float_vector, rows)
    if len(centres) < MIN_TOKENS or width != x.size(-1):
        return given(centres, factors, width, scheme)
    lows, scales = channel_scales(x, width, (centres, factors))
    return Scheme(scheme.bits, scheme.seed, centres=lows, factors=scales, row_centres=centres, row_factors=factors)


def _float_vector(x: Tensor) -> Tensor:
    return x if x.dim() == 1 and x.dtype == torch.float32 else x.reshape(-1).float()
