"""Bring a tensor's channels and rows to a similar range before it is coded, so that no outlier sets the step for all.

A pretrained transformer has both kinds: channels that are large in every token, and a few tokens, such as the first,
that are a thousand times larger in a few channels.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..kernels.packing import MAX_PERIOD, Scheme, channel_scales, row_scales
from .codecs import MIN_ROWS

Standardizer = Callable[[Tensor, Scheme], Scheme]  # adds the scales for a dense tensor to a scheme

# A chain's input has noise that reaches every earlier layer, so its scales may take a larger share of the memory.
MIN_TOKENS = MIN_WIDTH = 64


def given(centres: Tensor, factors: Tensor, inner: int, scheme: Scheme) -> Scheme:
    """Use these scales, each of which holds for `inner` neighbouring elements."""
    if centres.numel() * inner >= MAX_PERIOD:
        return scheme
    return Scheme(scheme.bits, scheme.seed, centres=_float_vector(centres), factors=_float_vector(factors), inner=inner)


def _by_axis(axis: int, min_rows: int, x: Tensor, scheme: Scheme) -> Scheme:
    """Give each channel a centre and factor, if the channels are innermost and have enough rows."""
    channels = x.shape[axis]
    if x.stride(axis) != 1 or not 1 < channels <= x.numel() // min_rows:
        return scheme
    return given(*channel_scales(x, channels), 1, scheme)


by_channel = partial(_by_axis, 1, MIN_ROWS)


def by_feature(x: Tensor, scheme: Scheme) -> Scheme:
    """Scale a Linear's input channels. A wide one has outliers, and gets scales with fewer rows."""
    return _by_axis(-1, MIN_TOKENS if x.shape[-1] >= 2 * MIN_WIDTH else MIN_ROWS, x, scheme)


def for_activation(x: Tensor, scheme: Scheme) -> Scheme:
    """Scale the channels of an image or of a sequence."""
    if x.stride(-1) != 1:
        return by_channel(x, scheme) if x.dim() > 2 else scheme
    return _by_axis(-1, MIN_TOKENS, x, scheme) if x.shape[-1] >= MIN_WIDTH else scheme


def by_token(x: Tensor, scheme: Scheme, rows: tuple[Tensor, Tensor] | None = None) -> Scheme:
    """Standardize each token, by a norm's own statistics if `rows` has them, and then scale the channels."""
    width = x.shape[-1]
    if x.stride(-1) != 1 or x.numel() >= MAX_PERIOD or (rows is None and width < MIN_WIDTH):
        return for_activation(x, scheme)
    centres, factors = row_scales(x, width) if rows is None else map(_float_vector, rows)
    if len(centres) < MIN_TOKENS:
        return given(centres, factors, width, scheme)
    lows, scales = channel_scales(x, width, (centres, factors))
    return Scheme(scheme.bits, scheme.seed, centres=lows, factors=scales, row_centres=centres, row_factors=factors)


def _float_vector(x: Tensor) -> Tensor:
    return x if x.dim() == 1 and x.dtype == torch.float32 else x.reshape(-1).float()
