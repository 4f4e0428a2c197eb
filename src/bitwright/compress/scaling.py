"""Bring a tensor's channels and rows to a similar range before it is coded, so that no outlier sets the step for all.

A pretrained transformer has both kinds: channels that are large in every token, and a few tokens, such as the first,
that are a thousand times larger in a few channels. Padding gives a third, rows of zeros, whose gradient after a norm
is so large that any noise on them would drown the rest.
"""

from collections.abc import Callable

from torch import Tensor

from ..kernels.bundles import UNSCALED, Scales
from ..kernels.packing import MAX_PERIOD
from .codecs import MIN_ROWS

Standardizer = Callable[[Tensor], Scales]  # for a dense tensor

# With fewer, the scales would take over a quarter as much memory as 4-bit codes.
MIN_TOKENS = MIN_WIDTH = 64
MIN_LINEAR_WIDTH = 2 * MIN_WIDTH


def given(centres: Tensor, factors: Tensor, span: int, channels: int = 0) -> Scales:
    """Use these scales, each of which holds for `span` neighbouring elements."""
    if centres.numel() * span >= MAX_PERIOD:
        return UNSCALED
    return Scales(span, channels, centres.float().contiguous(), factors.float().contiguous())


def by_channel(x: Tensor, axis: int = 1) -> Scales:
    """Give each channel a centre and factor, if the channels are innermost and have enough rows."""
    channels = x.size(axis)
    return Scales(0, channels) if x.stride(axis) == 1 and 1 < channels <= x.numel() // MIN_ROWS else UNSCALED


def for_heads(x: Tensor) -> Scales:
    """Scale the channels of attention's input: each head's own, if a token's heads lie side by side."""
    width = x.size(-1)
    channels = width * x.size(1) if x.dim() > 3 and x.stride(1) == width else width
    return Scales(0, channels) if x.stride(-1) == 1 and x.numel() >= MIN_TOKENS * channels else UNSCALED


def for_linear(x: Tensor) -> Scales:
    return by_token(x) if x.size(-1) >= MIN_LINEAR_WIDTH else by_channel(x, -1)


def for_activation(x: Tensor) -> Scales:
    """Scale an image's channels, or a sequence's tokens and channels."""
    if x.stride(-1) != 1:
        return by_channel(x) if x.dim() > 2 else UNSCALED
    return by_token(x) if x.size(-1) >= MIN_WIDTH else UNSCALED


def by_token(x: Tensor, width: int = 0, rows: tuple[Tensor, Tensor] | None = None) -> Scales:
    """Standardize each run of `width` elements, by default the last axis, and then scale the channels.

    `rows` are a norm's own statistics, if it has any. Without them, a row of zeros stays zero.
    """
    count, last = x.numel(), x.size(-1)
    if x.stride(-1) != 1 or count >= MAX_PERIOD:
        return UNSCALED
    width = width or last
    channels = width if width == last and count // width >= MIN_TOKENS else 0
    return Scales(width, channels) if rows is None else given(*rows, width, channels)
