"""`kernels.packing` on the GPU. A block is (groups, runs, 8), so a thread holds whole runs and packs them alone."""

import triton
import triton.language as tl
from torch import Tensor

from .. import packing as spec
from ..packing import Scheme, group_count
from .launch import INTERPRETED, Kernel, Launch, blocks, remembered
from .scalar import INFINITY, narrow

_GROUPS = 64 if INTERPRETED else 32  # that a program takes
GROUP, RUN, RUNS, BINS, REACH = (
    tl.constexpr(each) for each in (spec.GROUP, spec.RUN, spec.RUNS, spec.CURVE_BINS, spec.CURVE_REACH)
)
MIXERS, LANES = tl.constexpr(spec.MIXERS), tl.constexpr(spec.LANES)
# How a run's elements fall into channels: 8 neighbouring ones, at most two, or in any way.
ACROSS, ALONG, ANYHOW = (tl.constexpr(each) for each in range(3))


@triton.jit
def _dither(runs, lane, seed):
    mixed = runs.to(tl.uint32) * MIXERS[0] + seed.to(tl.uint32)
    mixed = (mixed ^ mixed >> 16) * MIXERS[1]
    mixed = (mixed ^ mixed >> 13) * MIXERS[2]
    factor = tl.zeros_like(lane).to(tl.uint32)
    for each in tl.static_range(RUN):
        factor = tl.where(lane == each, LANES[each], factor)
    spread = (mixed ^ mixed >> 16) * factor
    return (spread >> 9 | 0x3F800000).to(tl.float32, bitcast=True) - 1.0


@triton.jit
def _place(group, last, widths, starts, row_groups, BITS: tl.constexpr):
    """The group's width, and its first byte."""
    if widths is None:
        width = tl.full(group.shape, BITS, tl.int32)
        byte = group * (BITS * RUNS)
    else:
        row = (tl.minimum(group, last).to(tl.uint32) // row_groups.to(tl.uint32)).to(tl.int64)
        width = tl.load(widths + row)
        byte = (tl.load(starts + row) * row_groups + (group - row * row_groups) * width) * RUNS
    return width, byte


@triton.jit
def _standard(centres, factors, start, local, lane, channels, inner, ORDER: tl.constexpr, INVERT: tl.constexpr):
    """Each element's centre and factor. The block begins at `start`, and each run `local` elements later."""
    width, count = inner.to(tl.uint32), channels.to(tl.uint32)
    within = (start % (inner * channels)).to(tl.uint32) + local.to(tl.uint32)
    if ORDER == ACROSS:
        channel = (within // RUN % (count // RUN)).to(tl.int32) * RUN + lane
    elif ORDER == ALONG:
        channel = (within // width % count).to(tl.int32)
    else:
        channel = ((within + lane.to(tl.uint32)) // width % count).to(tl.int32)
    centre, factor = tl.load(centres + channel), tl.load(factors + channel)
    factor = 1 / factor if INVERT else factor
    if ORDER == ALONG:
        after = tl.where(channel + 1 == count.to(tl.int32), 0, channel + 1)
        stays, other = within % width + lane.to(tl.uint32) < width, tl.load(factors + after)
        centre = tl.where(stays, centre, tl.load(centres + after))
        factor = tl.where(stays, factor, 1 / other if INVERT else other)
    return centre, factor


@triton.jit
def _up(x):
    """The least bfloat16 that is not below x, as float32."""
    bits = x.to(tl.int32, bitcast=True)
    return (tl.where(bits > 0, bits + 0xFFFF, bits) & -0x10000).to(tl.float32, bitcast=True)


@Kernel
def _pack(
    x,
    codes,
    bounds,
    widths,
    starts,
    centres,
    factors,
    curve,
    seed: tl.int64,
    units: tl.int64,
    row_groups: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    below,
    above,
    BITS: tl.constexpr,
    ORDER: tl.constexpr,
    V: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """The tensor has `units` times V elements."""
    first = tl.program_id(0).to(tl.int64) * GROUPS
    count = units * V
    group = first + tl.arange(0, GROUPS)[:, None, None]
    run, lane = tl.arange(0, RUNS)[None, :, None], tl.arange(0, RUN)[None, None, :]
    local = tl.arange(0, GROUPS)[:, None, None] * GROUP + run * RUN
    inside = first * GROUP + local + lane < count
    exists = group * GROUP < count
    values = tl.load(x + first * GROUP + (local + lane), inside, other=0).to(tl.float32)
    width, byte = _place(group, (count - 1) // GROUP, widths, starts, row_groups, BITS)
    top = ((1 << width) - 1).to(tl.float32)
    if bounds is not None:
        if centres is not None:
            centre, factor = _standard(centres, factors, first * GROUP, local, lane, channels, inner, ORDER, False)
            values = (values - centre) * factor
        values = tl.where(values == values, values, INFINITY)
        least = tl.min(tl.min(tl.where(inside, values, INFINITY), 2, keep_dims=True), 1, keep_dims=True)
        most = tl.max(tl.max(tl.where(inside, values, -INFINITY), 2, keep_dims=True), 1, keep_dims=True)
        low, high = _up(least * -1.0) * -1.0, _up(most)
        pair = low.to(tl.uint32, bitcast=True) >> 16 | high.to(tl.uint32, bitcast=True)
        tl.store(bounds.to(tl.pointer_type(tl.uint32)) + group, pair, exists)
        place = (values - low) * tl.math.div_rn(top, high - low)
        place = tl.where(inside & (place < INFINITY), place, 0.0)
        made = tl.minimum(place + _dither(group * RUNS + run, lane, seed), top).to(tl.uint32)
    elif curve is not None:
        place = (tl.where(values == values, values, 0.0) + REACH) * (BINS / REACH / 2)
        place = tl.load(curve + tl.minimum(tl.maximum(place, 0.0), BINS - 1.0).to(tl.int32))
        made = tl.minimum(place + _dither(group * RUNS + run, lane, seed), top).to(tl.uint32)
    else:
        made = tl.where((values <= below) | (values >= above), 0, 1).to(tl.uint32)
    if codes is not None:
        word_type: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
        word = tl.sum(made.to(word_type) << (lane * width).to(word_type), 2, keep_dims=True)
        for plane in tl.static_range(BITS):
            tl.store(codes + byte + (plane * RUNS + run), (word >> 8 * plane).to(tl.uint8), exists & (plane < width))


@Kernel
def _unpack(
    out,
    codes,
    bounds,
    mask,
    widths,
    starts,
    centres,
    factors,
    levels,
    seed: tl.int64,
    offset: tl.int64,
    units: tl.int64,
    row_groups: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    BITS: tl.constexpr,
    ORDER: tl.constexpr,
    V: tl.constexpr,
    GROUPS: tl.constexpr,
):
    first = tl.program_id(0).to(tl.int64) * GROUPS
    count = units * V
    group = offset + first + tl.arange(0, GROUPS)[:, None, None]
    run, lane = tl.arange(0, RUNS)[None, :, None], tl.arange(0, RUN)[None, None, :]
    local = tl.arange(0, GROUPS)[:, None, None] * GROUP + run * RUN
    exists = (group - offset) * GROUP < count
    width, byte = _place(group, offset + (count - 1) // GROUP, widths, starts, row_groups, BITS)
    word_type: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
    word = tl.zeros((GROUPS, RUNS, 1), word_type)
    for plane in tl.static_range(BITS):
        word |= (
            tl.load(codes + byte + (plane * RUNS + run), exists & (plane < width), other=0).to(word_type) << 8 * plane
        )
    top = (1 << width) - 1
    made = (word >> (lane * width).to(word_type)).to(tl.int32) & top
    if bounds is not None:
        pair = tl.load(bounds.to(tl.pointer_type(tl.uint32)) + group, exists, other=0)
        low, high = (pair << 16).to(tl.float32, bitcast=True), (pair >> 16 << 16).to(tl.float32, bitcast=True)
        step = tl.math.div_rn(high - low, top.to(tl.float32))
        values = low + (made.to(tl.float32) + (0.5 - _dither(group * RUNS + run, lane, seed))) * step
        if centres is not None:
            start = (offset + first) * GROUP
            centre, spread = _standard(centres, factors, start, local, lane, channels, inner, ORDER, True)
            values = values * spread + centre
    else:
        values = tl.load(levels + made)
    if mask is not None:
        passed = tl.load(mask + group * RUNS + run, exists, other=0).to(tl.int32)
        values = tl.where(passed >> lane & 1 != 0, values, 0.0)
    inside = first * GROUP + local + lane < count
    tl.store(out + first * GROUP + (local + lane), narrow(values, out.dtype.element_ty), inside)


@remembered
def _launch(
    kernel: Kernel, count: int, numbers: tuple[int, int, int, int], passes: tuple[str, ...], *variant: object
) -> Launch:
    """`passes` comes as text, since NaN does not equal itself."""
    bits, row_groups, channels, inner = numbers
    order = 0 if inner == 1 and channels % spec.RUN == 0 else 1 if inner >= spec.RUN else 2
    v = 1 if count % spec.RUN else spec.RUN
    sizes = (count // v, row_groups, channels, inner, *map(float, passes))
    return Launch(kernel, blocks(group_count(count), _GROUPS), *sizes, bits, order, v, _GROUPS)


def _run(
    kernel: Kernel, scheme: Scheme, tensors: tuple[Tensor | None, ...], varying: tuple[int, ...], *passes: float
) -> None:
    x = tensors[0]
    assert x is not None
    channels = spec.RUN if scheme.centres is None else len(scheme.centres)
    numbers = (scheme.bits if scheme.widths is None else 8, scheme.row_groups, channels, scheme.inner)
    absent = [each is None for each in tensors]
    _launch(kernel, len(x), numbers, tuple(map(repr, passes)), x.dtype, x.device, *absent)(
        x, *tensors[1:], varying=varying
    )


def pack_into(codes: Tensor | None, bounds: Tensor | None, x: Tensor, scheme: Scheme) -> None:
    tables = (scheme.widths, scheme.starts, scheme.centres, scheme.factors, scheme.curve)
    _run(_pack, scheme, (x, codes, bounds, *tables), (scheme.seed,), *scheme.passes)


def unpack_into(
    out: Tensor, first: int, codes: Tensor, bounds: Tensor | None, mask: Tensor | None, scheme: Scheme
) -> None:
    tables = (scheme.widths, scheme.starts, scheme.centres, scheme.factors, scheme.levels)
    _run(_unpack, scheme, (out, codes, bounds, mask, *tables), (scheme.seed, first))
