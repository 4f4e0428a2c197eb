"""`kernels.packing` on the GPU.

A block is (pieces, groups, runs, 8). Triton then gives a thread the same run of all four pieces, so it packs whole
words alone, and a group's bounds are found within one warp. With half types, the count of instructions sets the speed.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import packing
from ..packing import Scheme, group_count
from .common import HAS_PTX, INFINITY, cdiv, gather, narrow, where_flagged
from .launch import INTERPRETED, Kernel, Launch, launch_cache

_GROUPS = 64 if INTERPRETED else 16  # per program
GROUP, RUN, RUNS, PIECES = (tl.constexpr(each) for each in (packing.GROUP, packing.RUN, packing.RUNS, packing.PIECES))
WORDS = tl.constexpr(packing.RUNS // packing.PIECES)  # for each bit of a group's width
BINS, LIMIT = tl.constexpr(packing.CURVE_BINS), tl.constexpr(packing.CURVE_LIMIT)
SLACK = tl.constexpr(packing.SLACK)
MIXERS, LANES = tl.constexpr(packing.MIXERS), tl.constexpr(packing.LANES)
# How a run's elements fall into channels: 8 neighbouring ones, one, at most two, or in any way.
ACROSS, WITHIN, ALONG, ANYHOW = (tl.constexpr(each) for each in range(4))
# From here on a float32's low bits count whole numbers, which spares the slow conversions.
WHOLE, WHOLE_BITS = tl.constexpr(2.0**23), tl.constexpr(0x4B000000)


@triton.jit
def _axes(GROUPS: tl.constexpr):
    piece, group = tl.arange(0, PIECES)[:, None, None, None], tl.arange(0, GROUPS)[None, :, None, None]
    return piece, group, tl.arange(0, WORDS)[None, None, :, None], tl.arange(0, RUN)[None, None, None, :]


@triton.jit
def _by_run(x):
    """Reshape to (runs, -1) for memory access, since Triton's versions lay out more axes differently."""
    return tl.reshape(x, (x.numel // x.shape[3], x.shape[3]))


@triton.jit
def _load_runs(source, runs):
    offsets = _by_run(runs) * RUN + tl.arange(0, RUN)[None, :]
    return tl.reshape(tl.load(source + offsets), (PIECES, runs.shape[1], WORDS, RUN))


@triton.jit
def _dither(runs, lane, seed):
    """Return 1 + u."""
    mixed = runs.to(tl.uint32) * MIXERS[0] + seed.to(tl.uint32)
    mixed = (mixed ^ mixed >> 16) * MIXERS[1]
    mixed = (mixed ^ mixed >> 13) * MIXERS[2]
    factor = tl.zeros_like(lane).to(tl.uint32)
    for each in tl.static_range(RUN):
        factor = tl.where(lane == each, LANES[each], factor)
    return (((mixed ^ mixed >> 16) * factor >> 9) + 0x3F800000).to(tl.float32, bitcast=True)


@triton.jit
def _floor_less_one(x):
    """Return floor(x) - 1 + WHOLE_BITS, as uint32."""
    if HAS_PTX:
        return tl.inline_asm_elementwise("add.rm.f32 $0, $1, 0f4AFFFFFE;", "=r,r", [x], tl.uint32, True, 1)
    return (tl.floor(x) + (WHOLE - 1)).to(tl.uint32, bitcast=True)


@triton.jit
def _reciprocal(x):
    if HAS_PTX:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return 1 / x


@triton.jit
def _greater(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _group_max(x):
    """Return each group's maximum, or infinity if it has a NaN."""
    if HAS_PTX:
        x = tl.reduce(tl.reduce(tl.reduce(x, 0, _greater, True), 3, _greater, True), 2, _greater, True)
        x = tl.where(x == x, x, INFINITY)
    else:  # the interpreter is slow with a reduction of our own
        x = tl.where(x == x, x, INFINITY)
        x = tl.max(tl.max(tl.max(x, 0, keep_dims=True), 3, keep_dims=True), 2, keep_dims=True)
    return x


@triton.jit
def _width_and_start(group, widths, starts, row_groups, BITS: tl.constexpr):
    """Return the group's bit width and its first word."""
    if widths is None:
        width = tl.full(group.shape, BITS, tl.int32)
        word = group * (BITS * WORDS)
    else:
        row = (group.to(tl.uint32) // row_groups.to(tl.uint32)).to(tl.int64)
        width = tl.load(widths + row)
        word = (tl.load(starts + row) * row_groups + (group - row * row_groups) * width) * WORDS
    return width, word


@triton.jit
def _centre_and_factor(
    centres, factors, start, local, lane, channels, inner, ORDER: tl.constexpr, INVERT: tl.constexpr
):
    """Return each element's centre and factor. The block begins at `start`, and each run `local` elements later."""
    width, count = inner.to(tl.uint32), channels.to(tl.uint32)
    within = (start % (inner * channels)).to(tl.uint32) + local.to(tl.uint32)
    if ORDER == ACROSS:
        runs = (within // RUN % (count // RUN)).to(tl.int32)
        centre, factor = _load_runs(centres, runs), _load_runs(factors, runs)
    else:
        channel = ((within + lane.to(tl.uint32) if ORDER == ANYHOW else within) // width % count).to(tl.int32)
        centre, factor = gather(centres, channel), gather(factors, channel)
    factor = _reciprocal(factor) if INVERT else factor
    if ORDER == ALONG:
        after = tl.where(channel + 1 == count.to(tl.int32), 0, channel + 1)
        stays, other = lane.to(tl.uint32) < width - within % width, gather(factors, after)
        centre = tl.where(stays, centre, gather(centres, after))
        factor = tl.where(stays, factor, _reciprocal(other) if INVERT else other)
    return centre, factor


@triton.jit
def _ceil_bfloat16(x):
    """Round x up to a bfloat16, and return it as float32."""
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
    row_centres,
    row_factors,
    curve,
    seed: tl.int64,
    count: tl.int64,
    row_groups: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    rows: tl.int64,
    below,
    above,
    BITS: tl.constexpr,
    ORDER: tl.constexpr,
    WHOLE_RUNS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    first = tl.program_id(0).to(tl.int64) * GROUPS
    last = tl.minimum(count - first * GROUP, GROUPS * GROUP).to(tl.int32) - 1
    piece, group, word, lane = _axes(GROUPS)
    exists, runs = group * GROUP <= last, group * RUNS + piece * WORDS + word
    # Past the end, the last values are read again. They leave the bounds as they are.
    if WHOLE_RUNS:
        values = _load_runs(x + first * GROUP, tl.minimum(runs, last // RUN)).to(tl.float32)
        local, within = tl.minimum(runs, last // RUN) * RUN, lane
    else:
        local, within = tl.minimum(runs * RUN + lane, last), tl.zeros_like(lane)
        values = tl.load(x + first * GROUP + local).to(tl.float32)
    width, start = _width_and_start(first + tl.minimum(group, last // GROUP), widths, starts, row_groups, BITS)
    top = ((1 << width) - 1).to(tl.float32)
    if bounds is not None:
        if row_centres is not None:
            centre, factor = _centre_and_factor(
                row_centres,
                row_factors,
                first * GROUP,
                local,
                within,
                rows,
                channels,
                WITHIN if ORDER == ACROSS else ANYHOW,
                False,
            )
            values = (values - centre) * factor
        if centres is not None:
            centre, factor = _centre_and_factor(
                centres, factors, first * GROUP, local, within, channels, inner, ORDER, False
            )
            values = (values - centre) * factor
        low, high = _ceil_bfloat16(_group_max(values * -1.0)) * -1.0, _ceil_bfloat16(_group_max(values))
        pair = low.to(tl.uint32, bitcast=True) >> 16 | high.to(tl.uint32, bitcast=True)
        tl.store(bounds.to(tl.pointer_type(tl.uint32)) + first + group, pair, exists)
        # If the range is 0 or not finite, the codes do not matter.
        scale = tl.math.div_rn(top - SLACK, high - low)
        code = _floor_less_one(tl.fma(values - low, scale, _dither(first * RUNS + runs, lane, seed))) - WHOLE_BITS
    elif curve is not None:
        position = (tl.where(values == values, values, 0.0) + LIMIT) * (BINS / LIMIT / 2)
        position = gather(curve, _floor_less_one(tl.minimum(tl.maximum(position, 0.0), BINS - 1.0) + 1) - WHOLE_BITS)
        code = _floor_less_one(tl.minimum(position + _dither(first * RUNS + runs, lane, seed), top + 1)) - WHOLE_BITS
    else:
        code = tl.where((values <= below) | (values >= above), 0, 1).to(tl.uint32)
    if codes is not None:
        kind: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
        number = tl.sum(code.to(kind) << (lane * width).to(kind), 3, keep_dims=True)
        words = codes.to(tl.pointer_type(tl.uint32)) + _by_run(start + word)
        for plane in tl.static_range(BITS):
            joined = tl.sum(((number >> 8 * plane).to(tl.uint32) & 0xFF) << 8 * piece, 0, keep_dims=True)
            stored = _by_run(tl.broadcast_to(exists & (plane < width), joined.shape))
            tl.store(words + plane * WORDS, _by_run(joined), stored)


@triton.jit
def _byte_of(words, piece):
    return gather(words.to(tl.pointer_type(tl.float32)), 0).to(tl.uint32, bitcast=True) >> 8 * piece & 0xFF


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
    row_centres,
    row_factors,
    levels,
    seed: tl.int64,
    offset: tl.int64,
    count: tl.int64,
    row_groups: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    rows: tl.int64,
    BITS: tl.constexpr,
    ORDER: tl.constexpr,
    WHOLE_RUNS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    first = tl.program_id(0).to(tl.int64) * GROUPS
    last = tl.minimum(count - first * GROUP, GROUPS * GROUP).to(tl.int32) - 1
    piece, group, word, lane = _axes(GROUPS)
    runs, source = group * RUNS + piece * WORDS + word, offset + first + tl.minimum(group, last // GROUP)
    width, start = _width_and_start(source, widths, starts, row_groups, BITS)
    kind: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
    number = tl.zeros(runs.shape, kind)
    for plane in tl.static_range(BITS):  # bytes beyond the width end up in no code
        words = codes.to(tl.pointer_type(tl.uint32)) + start + word + tl.minimum(plane, width - 1) * WORDS
        number |= _byte_of(words, piece).to(kind) << 8 * plane
    top = (1 << width) - 1
    code = (number >> (lane * width).to(kind)).to(tl.int32) & top
    if bounds is not None:
        pair = gather(bounds.to(tl.pointer_type(tl.float32)), source).to(tl.uint32, bitcast=True)
        low, high = (pair << 16).to(tl.float32, bitcast=True), (pair >> 16 << 16).to(tl.float32, bitcast=True)
        step = tl.math.div_rn(high - low, top.to(tl.float32) - SLACK)
        position = (code | WHOLE_BITS).to(tl.float32, bitcast=True)
        position = position - (WHOLE - 1.5) - _dither((offset + first) * RUNS + runs, lane, seed)
        values = tl.fma(position, step, low)
        if centres is not None:
            begin = (offset + first) * GROUP
            centre, spread = _centre_and_factor(centres, factors, begin, runs * RUN, lane, channels, inner, ORDER, True)
            values = tl.fma(values, spread, centre)
            if row_centres is not None:
                centre, spread = _centre_and_factor(
                    row_centres,
                    row_factors,
                    begin,
                    runs * RUN,
                    lane,
                    rows,
                    channels,
                    WITHIN if ORDER == ACROSS else ANYHOW,
                    True,
                )
                values = tl.fma(values, spread, centre)
    elif BITS == 1:
        values = tl.where(code != 0, tl.load(levels + 1), tl.load(levels))
    else:
        values = gather(levels, code)
    if mask is not None:
        passed = _byte_of(mask.to(tl.pointer_type(tl.uint32)) + source * WORDS + word, piece)
        values = where_flagged(passed.to(tl.int32), 1 << lane, values, tl.zeros_like(values))
    local = _by_run(runs) * RUN
    offsets = local + tl.arange(0, RUN)[None, :]
    inside = (local if WHOLE_RUNS else offsets) <= last
    tl.store(out + first * GROUP + offsets, _by_run(narrow(values, out.dtype.element_ty)), inside)


@launch_cache
def _launch(kernel: Kernel, count: int, numbers: tuple[int, ...], passes: tuple[str, ...], *variant: object) -> Launch:
    """Build the launch. `passes` comes as text, since NaN does not equal itself and would miss the cache."""
    bits, row_groups, channels, inner, rows = numbers
    whole_runs = count % packing.RUN == 0
    if not whole_runs:
        order = ANYHOW
    elif inner == 1 and channels % packing.RUN == 0:
        order = ACROSS
    else:
        order = WITHIN if inner % packing.RUN == 0 else ALONG if inner > packing.RUN else ANYHOW
    sizes = (count, row_groups, channels, inner, rows, *map(float, passes))
    return Launch(kernel, cdiv(group_count(count), _GROUPS), *sizes, bits, order.value, whole_runs, _GROUPS)


def _run(
    kernel: Kernel,
    scheme: Scheme,
    operands: tuple[Any, ...],
    table: Tensor | None,
    varying: tuple[int, ...],
    *passes: str,
) -> None:
    scales = (scheme.centres, scheme.factors, scheme.row_centres, scheme.row_factors)
    x, others = operands[0], (*operands[1:], scheme.widths, scheme.starts, *scales, table)
    channels = packing.RUN if scheme.centres is None else scheme.centres.numel()
    rows = 1 if scheme.row_centres is None else scheme.row_centres.numel()
    numbers = (scheme.bits if scheme.widths is None else 8, scheme.row_groups, channels, scheme.inner, rows)
    _launch(kernel, x.numel(), numbers, passes, x.dtype, x.get_device(), *map(type, others))(
        x, *others, varying=varying
    )


def pack_into(codes: Tensor | None, bounds: Tensor | None, x: Tensor, scheme: Scheme) -> None:
    _run(_pack, scheme, (x, codes, bounds), scheme.curve, (scheme.seed,), *map(repr, scheme.passes))


def unpack_into(
    out: Tensor, first: int, codes: Tensor, bounds: Tensor | None, mask: Tensor | None, scheme: Scheme
) -> None:
    _run(_unpack, scheme, (out, codes, bounds, mask), scheme.levels, (scheme.seed, first))
