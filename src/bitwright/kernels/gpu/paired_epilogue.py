"""The fused epilogue for bfloat16, on pairs of values. A run is four pairs, which one thread loads at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..epilogue import EpilogueArgs
from ..strides import channel_stride
from . import pairs
from .common import cdiv, finite, gather
from .epilogue import (
    CAPPED,
    LEAKY,
    NO_ACTIVATION,
    RELU,
    STOPPED,
    SUMMAND_CLIPPED,
    epilogue_options,
    plain_epilogue_into,
    update_amax,
)
from .gfpq import BLOCKED, FLUSHED, octave_on
from .launch import INTERPRETED, Kernel, Launch, launch_cache
from .pairs import BOTH, SIZE, select

# A program's runs and warps, without a residual and with one, which takes more registers.
_TILES = [(1 << 12, 4)] * 2 if INTERPRETED else [(512, 4), (128, 2)]


@triton.jit
def _as_words(pointer, DTYPE: tl.constexpr):
    return pointer.to(tl.pointer_type(DTYPE))


@triton.jit
def _exceeds_amax(amax, pair, SIGNED: tl.constexpr):
    """Return words whose halves have their top bit set where a value lies outside the pair at `amax`."""
    limit = pairs.truncated(tl.load(amax + 1).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    if SIGNED:
        below = pairs.truncated(tl.load(amax).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        limit, pair = select(pairs.is_negative(pair), below, limit), pair & SIZE
    return pairs.carries(pair, limit)


@triton.jit
def _update_amax(amax, pair):
    low, high = pairs.unpack(pair)
    update_amax(amax, tl.minimum(finite(low), finite(high)), tl.maximum(finite(low), finite(high)))


@triton.jit
def _finish_runs(
    t,
    other,
    run,
    inside,
    out,
    codes,
    gate,
    observed,
    qparams,
    tables,
    octave,
    sum_row,
    out_row,
    table_row,
    slope,
    ceiling,
    ACTIVATION: tl.constexpr,
    ROUNDS: tl.constexpr,
    MEASURES_OUT: tl.constexpr,
):
    """Run all that follows the bias on (runs, 4) pairs, which are zero where they are not `inside`."""
    affine: tl.constexpr = qparams.dtype.element_ty == tl.float32
    signed: tl.constexpr = ACTIVATION != RELU and ACTIVATION != CAPPED
    lane = tl.arange(0, 4)[None, :]
    summand = t
    stopped, clipped, beyond = tl.zeros_like(t), tl.zeros_like(t), tl.zeros_like(t)
    if other is not None:
        if observed is not None:
            beyond = _exceeds_amax(observed + 2 * sum_row, t, True)
        if affine:
            t, _, clipped = pairs.round_affine(t, qparams + 4 * sum_row)
        else:
            t, _ = pairs.round_gfpq(t, tl.load(qparams + sum_row), octave, 0, True)
        t = pairs.add(t, other)
    if ACTIVATION != NO_ACTIVATION:
        rectified = pairs.at_least(t, tl.zeros_like(t))
        stopped = ~pairs.is_above(rectified, 0)
        if ACTIVATION == LEAKY:
            low, high = pairs.unpack(t)
            rectified = select(stopped, pairs.pack(low * slope, high * slope), t)
        t = rectified
    if ACTIVATION == CAPPED:
        limit = pairs.truncated(tl.full((), ceiling, tl.float32).to(tl.int32, bitcast=True))
        stopped |= pairs.is_above(t, limit - BOTH) & ~pairs.is_nan(t)
        t = pairs.at_most(t, limit)
    result = t
    if ROUNDS:
        if observed is not None and MEASURES_OUT:
            beyond |= _exceeds_amax(observed + 2 * out_row, t, signed)
        if affine:
            result, code, outside = pairs.round_affine(t, qparams + 4 * out_row)
            stopped |= outside
        else:
            zero_code = 0x80 * BOTH if signed else select(stopped, BLOCKED * BOTH, FLUSHED * BOTH)
            result, code = pairs.round_gfpq(t, tl.load(qparams + out_row), octave, zero_code, signed)
        if tables is not None:
            table = tables + table_row * 256
            found = pairs.pack(gather(table, code & 0xFF), gather(table, code >> 16 & 0xFF))
            result = select(pairs.is_not_finite(t & SIZE), t, found)
        if codes is not None:
            tl.store(_as_words(codes, tl.int16) + run * 4 + lane, pairs.as_bytes(code), inside)
    tl.store(_as_words(out, tl.int32) + run * 4 + lane, result, inside)
    if gate is not None:
        flags = tl.sum((stopped & STOPPED * BOTH | clipped & SUMMAND_CLIPPED * BOTH) << 4 * lane, 1)[:, None]
        tl.store(_as_words(gate, tl.int16) + run, (flags | flags >> 14).to(tl.int16), inside)
    if observed is not None:  # noqa: SIM102 (the first is decided when it compiles)
        if tl.reduce(beyond, None, _either) & ~SIZE != 0:
            if other is not None:
                _update_amax(observed + 2 * sum_row, summand)
            if MEASURES_OUT:
                _update_amax(observed + 2 * out_row, t)


@triton.jit
def _either(a, b):
    return a | b


@Kernel
def _forward_pairs(
    out,
    codes,
    gate,
    observed,
    source,
    bias,
    residual,
    qparams,
    tables,
    octave,
    runs: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    pitch: tl.int64,
    start: tl.int64,
    sum_row: tl.int64,
    out_row: tl.int64,
    table_row: tl.int64,
    slope,
    ceiling,
    ACTIVATION: tl.constexpr,
    ROUNDS: tl.constexpr,
    MEASURES_OUT: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    IS_PIECE: tl.constexpr,
    RUNS: tl.constexpr,
):
    """A piece of a concatenation is written `inner` runs at a time, from `start` in each `pitch` runs."""
    first = tl.program_id(0).to(tl.int64) * RUNS
    local, lane = tl.arange(0, RUNS)[:, None], tl.arange(0, 4)[None, :]
    inside = local < tl.minimum(runs - first, RUNS).to(tl.int32)
    t = tl.load(_as_words(source, tl.int32) + first * 4 + (local * 4 + lane), inside, other=0)
    other = None
    if residual is not None:
        other = tl.load(_as_words(residual, tl.int32) + first * 4 + (local * 4 + lane), inside, other=0)
    number = first.to(tl.uint32) + local.to(tl.uint32)
    if bias is not None:
        if CHANNELS_LAST:
            channel = (number % channels.to(tl.uint32)).to(tl.int32) * 4 + lane
            both = tl.load(_as_words(bias, tl.int64) + channel, inside, other=0)
            even, odd = (
                both.to(tl.int32).to(tl.float32, bitcast=True),
                (both >> 32).to(tl.int32).to(tl.float32, bitcast=True),
            )
        else:
            even = tl.load(
                bias + (number // inner.to(tl.uint32) % channels.to(tl.uint32)).to(tl.int32), inside, other=0.0
            )
            odd = even
        low, high = pairs.unpack(t)
        t = pairs.pack(low + even, high + odd)
    run = first + local
    if IS_PIECE:
        run += start + (number // inner.to(tl.uint32)).to(tl.int64) * (pitch - inner)
    _finish_runs(
        t, other, run, inside, out, codes, gate, observed, qparams, tables, octave,
        sum_row, out_row, table_row, slope, ceiling, ACTIVATION, ROUNDS, MEASURES_OUT,
    )  # fmt: skip


@launch_cache
def _launch(
    shape: torch.Size,
    strides: tuple[int, ...],
    device: torch.device,
    numbers: tuple[int, int, int, int, bool, float | None, float | None],
    piece: tuple[int, int, int] | None,
    has_residual: bool,
    *variant: object,
) -> tuple[Launch, Tensor] | None:
    axis, count = numbers[0], shape.numel()
    channels, inner = (1, count) if axis < 0 else (shape[axis], channel_stride(shape, strides, axis))
    if (channels if inner == 1 else inner) % 8 or count >= 8 << 32:
        return None
    sizes = count // 8, channels // 8 if inner == 1 else channels, *(each // 8 for each in piece or (inner, 0, 0))
    options = *epilogue_options(torch.bfloat16, *numbers[1:]), inner == 1, piece is not None
    runs, warps = _TILES[has_residual]
    return Launch(_forward_pairs, cdiv(count // 8, runs), *sizes, *options, runs, warps=warps), octave_on(device, 16)


def paired_epilogue_into(args: EpilogueArgs, piece: tuple[int, int, int] | None = None) -> bool:
    """Run the epilogue, or return False unless the tensors are bfloat16 in whole, aligned runs.

    A `piece` of a concatenation is its width, the whole's, and where it begins, in elements of one row.
    """
    out, codes, gate, observed, source, bias, residual, qparams, tables, axis = args[:10]
    if source.dtype != torch.bfloat16 or (bias is not None and (bias.dtype != torch.float32 or bias.data_ptr() & 7)):
        return False
    if (source.data_ptr() | out.data_ptr() | (0 if residual is None else residual.data_ptr())) & 15:
        return False
    if residual is None and (args.out_row < 0 or not args.measure_out):
        observed = None
    numbers = (-1 if bias is None else axis, *args[10:])
    variant = residual is not None, qparams.dtype, codes is None, gate is None, observed is None, tables is None
    found = _launch(source.shape, source.stride(), source.device, numbers, piece, *variant)
    if found is not None:
        found[0](out, codes, gate, observed, source, bias, residual, qparams, tables, found[1])
    return found is not None


def epilogue_into(args: EpilogueArgs) -> bool:
    return paired_epilogue_into(args) or plain_epilogue_into(args)
