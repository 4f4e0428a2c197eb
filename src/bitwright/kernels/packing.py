"""Pack saved tensors into codes of 1 to 8 bits, and unpack them. Each direction is one pass over a flat tensor.

The values are cut into groups of 256. A group of b-bit codes takes 32 b bytes: each run of 8 codes is one little-endian
number, and the group holds the first bytes of its 32 numbers, then their second bytes, and so on. The numbers come
in the order 0, 8, 16, 24, 1, 9 and so on, so that a GPU thread's four bytes make a word.

With u a uniform number that depends on the seed and the position alone, there are three kinds of code:

    dithered   code = floor((x - low) / step + u)      x' = low + (code + 1/2 - u) step
    curve      code = floor(curve[bin of x] + u)       x' = levels[code]
    mask       code = not (x <= low or x >= high)      x' = levels[code]

Subtracting u again makes the error uniform within half a step, whatever x is, and so halves its variance.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import backend_for, falls_back

GROUP, RUN = 256, 8
RUNS = GROUP // RUN
PIECES = 4  # of a group
SLACK = 2.0**-12  # a group's range spans this much under 2^b - 1 steps, so no rounding error can overflow a code
MAX_PERIOD = 1 << 31
CURVE_BINS, CURVE_LIMIT = 4096, 16.0  # a curve covers -16 to 16
# The odd factors that mix a run's number with the seed, and that spread the result over the run.
MIXERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)
LANES = (0x2545F491, 0x27D4EB2F, 0x165667B1, 0x7FEB352D, 0x446CA68B, 0x21F0AAAD, 0x735A2D97, 0x1B873593)
SAMPLE_ROWS = 2048  # that `channel_scales` reads
# A channel that is quiet in the sample may not be so elsewhere, so each range grows by this share of the mean range.
DAMPING, MIN_RANGE = 0.1, 1e-20
MIN_VARIANCE = 1e-30  # of a row, so that a flat one has a finite factor


class Scheme(NamedTuple):
    """The parameters of a tensor's codes. They are dithered unless `levels` is set."""

    bits: int  # of each code; with `widths`, unused
    seed: int = 0
    # Rows of `row_groups` groups can each have a width of their own. `starts` sums the widths before a row.
    widths: Tensor | None = None
    starts: Tensor | None = None
    row_groups: int = 1
    # Element i is coded as (x - centres[c]) * factors[c], where c = i // inner % len(centres). Both are float32,
    # and inner * len(centres) is under MAX_PERIOD.
    centres: Tensor | None = None
    factors: Tensor | None = None
    inner: int = 1
    levels: Tensor | None = None
    curve: Tensor | None = None
    passes: tuple[float, float] = (0.0, 0.0)  # a mask's low and high; NaN means unbounded
    # With `inner` 1, the rows of channels can first be standardized too, in the same way.
    row_centres: Tensor | None = None
    row_factors: Tensor | None = None


def group_count(count: int) -> int:
    return -(-count // GROUP)


def run_byte(run: Any) -> Any:
    """Return the position of a run's byte among the group's 32."""
    return run % (RUNS // PIECES) * PIECES + run // (RUNS // PIECES)


def pack(x: Tensor, scheme: Scheme, planes: int) -> tuple[Tensor, Tensor | None]:
    """Pack a flat tensor. Return the codes and, if they are dithered, each group's min and max.

    `planes` is the sum of the groups' bit widths. The bounds are rounded outward to bfloat16 before they are used. A
    group with a non-finite value unpacks as non-finite.
    """
    codes = x.new_empty(planes * RUNS, dtype=torch.uint8)
    bounds = x.new_empty((group_count(x.numel()), 2), dtype=torch.bfloat16) if scheme.levels is None else None
    pack_into(codes, bounds, x, scheme)
    return codes, bounds


@falls_back
def pack_into(codes: Tensor | None, bounds: Tensor | None, x: Tensor, scheme: Scheme) -> None:
    """Without `codes`, only find the bounds."""
    getattr(backend_for(x), "pack_into", _pack_into)(codes, bounds, x, scheme)


@falls_back
def unpack_into(
    out: Tensor, first: int, codes: Tensor, bounds: Tensor | None, mask: Tensor | None, scheme: Scheme
) -> None:
    """Unpack into the flat `out`, from group `first` on. Where the codes of `mask` are 0, the result is 0."""
    getattr(backend_for(out), "unpack_into", _unpack_into)(out, first, codes, bounds, mask, scheme)


def _pack_into(codes: Tensor | None, bounds: Tensor | None, x: Tensor, scheme: Scheme) -> None:
    for groups in torch.arange(group_count(len(x)), device=x.device).split(1 << 13):
        index = _index(groups).clamp(max=len(x) - 1)
        values, widths = x[index].float(), _widths(groups, scheme)
        if bounds is not None:
            if scheme.centres is not None and scheme.factors is not None:
                channel = index // scheme.inner % len(scheme.centres)
                if scheme.row_centres is not None and scheme.row_factors is not None:
                    row = index // len(scheme.centres)
                    values = (values - scheme.row_centres[row]) * scheme.row_factors[row]
                values = (values - scheme.centres[channel]) * scheme.factors[channel]
            values = values.where(values == values, torch.inf)
            low, high = -_ceil_bfloat16(-values.amin(1, keepdim=True)), _ceil_bfloat16(values.amax(1, keepdim=True))
            bounds[groups] = torch.cat([low, high], 1).bfloat16()
            top = (2**widths - 1).float()
            position = ((values - low) * ((top - SLACK) / (high - low))).nan_to_num(0.0, 0.0, 0.0)
            code = (position + _dither(groups, scheme.seed)).long()
        elif scheme.curve is not None:
            bins = ((values.nan_to_num(0.0) + CURVE_LIMIT) * (CURVE_BINS / CURVE_LIMIT / 2)).clamp(0, CURVE_BINS - 1)
            code = (scheme.curve[bins.long()] + _dither(groups, scheme.seed)).long().minimum(2**widths - 1)
        else:
            code = (~((values <= scheme.passes[0]) | (values >= scheme.passes[1]))).long()
        if codes is not None:
            lanes = torch.arange(RUN, device=x.device)
            words = (code.view(-1, RUNS, RUN) << widths[..., None] * lanes).sum(2)
            offsets, used = _byte_offsets(groups, widths, scheme)
            codes[offsets[used]] = (words[..., None] >> 8 * lanes & 0xFF)[used].to(torch.uint8)


def _unpack_into(
    out: Tensor, first: int, codes: Tensor, bounds: Tensor | None, mask: Tensor | None, scheme: Scheme
) -> None:
    lanes = torch.arange(RUN, device=out.device)
    for piece, part in enumerate(out.split(GROUP << 13)):
        groups = first + (piece << 13) + torch.arange(group_count(len(part)), device=out.device)
        index, widths = _index(groups), _widths(groups, scheme)
        offsets, used = _byte_offsets(groups, widths, scheme)
        words = (codes[offsets * used].long() * used << 8 * lanes).sum(2, keepdim=True)
        code = (words >> widths[..., None] * lanes).flatten(1) & 2**widths - 1
        if bounds is None:
            assert scheme.levels is not None
            values = scheme.levels[code]
        else:
            low, high = bounds[groups].float().split(1, 1)
            position = code + (0.5 - _dither(groups, scheme.seed))
            values = low + position * ((high - low) / (2**widths - 1 - SLACK))
            if scheme.centres is not None and scheme.factors is not None:
                channel = index // scheme.inner % len(scheme.centres)
                values = values / scheme.factors[channel] + scheme.centres[channel]
                if scheme.row_centres is not None and scheme.row_factors is not None:
                    row = index // len(scheme.centres) % len(scheme.row_centres)
                    values = values / scheme.row_factors[row] + scheme.row_centres[row]
        if mask is not None:
            values = values.where(
                mask[index // GROUP * RUNS + run_byte(index // RUN % RUNS)] >> index % RUN & 1 == 1, 0.0
            )
        part.copy_(values.flatten()[: len(part)])


def _index(groups: Tensor) -> Tensor:
    return groups[:, None] * GROUP + torch.arange(GROUP, device=groups.device)


def _widths(groups: Tensor, scheme: Scheme) -> Tensor:
    rows = groups[:, None] // scheme.row_groups
    return torch.full_like(rows, scheme.bits) if scheme.widths is None else scheme.widths[rows].long()


def _byte_offsets(groups: Tensor, widths: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Return the offset of each of the 8 bytes of each run's number, and whether that byte is stored."""
    first = groups[:, None] * widths
    if scheme.starts is not None:
        rows = groups[:, None] // scheme.row_groups
        first = first + (scheme.starts[rows] - rows * widths) * scheme.row_groups
    byte, run = torch.arange(RUN, device=groups.device), torch.arange(RUNS, device=groups.device)[:, None]
    return (first[..., None] + byte) * RUNS + run_byte(run), (byte < widths[..., None]).expand(-1, RUNS, -1)


def _ceil_bfloat16(x: Tensor) -> Tensor:
    """Round x up to a bfloat16, and return it as float32."""
    bits = x.contiguous().view(torch.int32)
    return (torch.where(bits > 0, bits + 0xFFFF, bits) & -0x10000).view(torch.float32)


def _dither(groups: Tensor, seed: int) -> Tensor:
    """Return u, (groups, 256), uniform in [0, 1)."""
    word = 0xFFFFFFFF
    mixed = (groups[:, None] * RUNS + torch.arange(RUNS, device=groups.device)) * MIXERS[0] + seed & word
    mixed = (mixed ^ mixed >> 16) * MIXERS[1] & word
    mixed = (mixed ^ mixed >> 13) * MIXERS[2] & word
    mixed = mixed ^ mixed >> 16
    spread = torch.stack([mixed * factor & word for factor in LANES], 2).flatten(1)
    return (spread >> 9).float() * 2.0**-23


def row_scales(x: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    """Return each row's mean and inverse deviation, as float32. x is dense, with its channels innermost."""
    rows = x.numel() // channels
    centres, factors = x.new_empty(rows, dtype=torch.float32), x.new_empty(rows, dtype=torch.float32)
    row_scales_into(centres, factors, x)
    return centres, factors


@falls_back
def row_scales_into(centres: Tensor, factors: Tensor, x: Tensor) -> None:
    getattr(backend_for(x), "row_scales_into", _row_scales_into)(centres, factors, x)


def _row_scales_into(centres: Tensor, factors: Tensor, x: Tensor) -> None:
    rows = x.as_strided((len(centres), x.numel() // len(centres)), (x.numel() // len(centres), 1)).float()
    torch.mean(rows, 1, out=centres)
    torch.rsqrt((rows - centres[:, None]).square_().mean(1) + MIN_VARIANCE, out=factors)


def channel_scales(x: Tensor, channels: int, by_row: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Return float32 centres and factors that bring the channels to a similar range, estimated from a sample.

    x is dense, with its channels innermost. A group then spans channels, and without this the widest one would set the
    step for all. `by_row` gives centres and factors that standardize the rows first.
    """
    centres, factors = x.new_empty(channels, dtype=torch.float32), x.new_empty(channels, dtype=torch.float32)
    channel_scales_into(centres, factors, x, *(by_row or (None, None)))
    return centres, factors


@falls_back
def channel_scales_into(
    centres: Tensor, factors: Tensor, x: Tensor, row_centres: Tensor | None, row_factors: Tensor | None
) -> None:
    rows = x.numel() // len(centres)
    step = -(-rows // SAMPLE_ROWS) | 1  # odd, so that the sample is not confined to a few columns of an image
    getattr(backend_for(x), "channel_scales_into", _channel_scales_into)(
        centres, factors, x, -(-rows // step), step, row_centres, row_factors
    )


def channel_factors(widths: Tensor) -> Tensor:
    """Return the factor for each channel, given the widths of their ranges. If all are flat, nothing is scaled."""
    mean = widths.mean()
    return (1 / (widths + mean * DAMPING)).where(mean > MIN_RANGE, 1.0)


def _channel_scales_into(
    centres: Tensor,
    factors: Tensor,
    x: Tensor,
    rows: int,
    step: int,
    row_centres: Tensor | None,
    row_factors: Tensor | None,
) -> None:
    sample = x.as_strided((rows, len(centres)), (step * len(centres), 1)).float()
    if row_centres is not None and row_factors is not None:
        sample = (sample - row_centres[::step, None]) * row_factors[::step, None]
    low, high = sample.amin(0), sample.amax(0)
    centres.copy_(low)
    factors.copy_(channel_factors(high - low))
