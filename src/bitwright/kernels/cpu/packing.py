"""`kernels.packing` on the CPU. Half types pass through float32."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..packing import CURVE_BINS, CURVE_LIMIT, GROUP, LANES, MIXERS, RUN, RUNS, SLACK, Scheme, run_byte
from .common import inline, parallel, run_parallel, serial

_LANES = np.array(LANES, np.uint32)
_BYTES = run_byte(np.arange(RUNS))
_f32, _u32, _u64 = np.float32, np.uint32, np.uint64


@inline
def _fill_dither(dither: Any, group: int, seed: int) -> None:
    for run in range(RUNS):
        mixed = _u32((group * RUNS + run) * MIXERS[0] + seed)
        mixed = _u32((mixed ^ mixed >> 16) * MIXERS[1])
        mixed = _u32((mixed ^ mixed >> 13) * MIXERS[2])
        mixed = _u32(mixed ^ mixed >> 16)
        for lane in range(RUN):
            dither[run * RUN + lane] = _f32(np.int32(_u32(mixed * _LANES[lane]) >> 9)) * _f32(2.0**-23)


@inline
def _width_and_start(group: int, bits: int, widths: Any, starts: Any, row_groups: int) -> tuple[int, int]:
    """Return the group's bit width and its first byte."""
    if not widths.size:
        return bits, group * bits * RUNS
    row = group // row_groups
    width = int(widths[row])
    return width, (starts[row] * row_groups + (group - row * row_groups) * width) * RUNS


@inline
def _standardize(values: Any, start: int, centres: Any, factors: Any, inner: int, undo: bool) -> None:
    channel, within = start // inner % centres.size, start % inner
    for i in range(values.size):
        centre, factor = centres[channel], factors[channel]
        values[i] = values[i] / factor + centre if undo else (values[i] - centre) * factor
        within += 1
        if within == inner:
            channel, within = 0 if channel + 1 == centres.size else channel + 1, 0


@inline
def _upper_half(value: Any) -> Any:
    """Round the value up to a bfloat16, and return its bit pattern."""
    bits = np.int64(_f32(value).view(np.int32))
    return np.int16((bits + 0xFFFF if bits > 0 else bits) >> 16)


@inline
def _widened(half: Any) -> Any:
    return np.int32(np.int64(half) << 16).view(np.float32)


@serial
def _pack_span(first: int, last: int, codes: Any, bounds: Any, x: Any, scheme: Any) -> None:
    (
        bits,
        seed,
        widths,
        starts,
        row_groups,
        centres,
        factors,
        inner,
        _,
        curve,
        below,
        above,
        row_centres,
        row_factors,
    ) = scheme
    values, dither, code = np.empty(GROUP, _f32), np.empty(GROUP, _f32), np.empty(GROUP, np.int32)
    for group in range(first, last):
        source = x[group * GROUP : (group + 1) * GROUP]
        for i in range(source.size):
            values[i] = source[i]
        if row_centres.size:
            _standardize(values[: source.size], group * GROUP, row_centres, row_factors, centres.size, False)
        if centres.size:
            _standardize(values[: source.size], group * GROUP, centres, factors, inner, False)
        values[source.size :] = values[source.size - 1]
        width, byte = _width_and_start(group, bits, widths, starts, row_groups)
        top = _f32((1 << width) - 1)
        if bounds.size:
            minimum, maximum = _f32(np.inf), _f32(-np.inf)
            for i in range(GROUP):
                value = values[i] if values[i] == values[i] else _f32(np.inf)
                minimum, maximum = value if value < minimum else minimum, value if value > maximum else maximum
            bounds[group, 0], bounds[group, 1] = np.int16(_upper_half(-minimum) ^ -0x8000), _upper_half(maximum)
            if not codes.size:
                continue
            low = _widened(bounds[group, 0])
            scale = (top - _f32(SLACK)) / (_widened(bounds[group, 1]) - low)
            _fill_dither(dither, group, seed)
            for i in range(GROUP):
                position = (values[i] - low) * scale
                code[i] = (position if position < np.inf else _f32(0)) + dither[i]
        elif curve.size:
            _fill_dither(dither, group, seed)
            for i in range(GROUP):
                value = values[i] if values[i] == values[i] else _f32(0)
                position = (value + _f32(CURVE_LIMIT)) * _f32(CURVE_BINS / CURVE_LIMIT / 2)
                code[i] = min(curve[int(min(max(position, 0), CURVE_BINS - 1))] + dither[i], top)
        else:
            for i in range(GROUP):
                code[i] = not ((values[i] <= below) | (values[i] >= above))
        for run in range(RUNS):
            word = _u64(0)
            for lane in range(RUN):
                word |= _u64(code[run * RUN + lane]) << _u64(lane * width)
            for plane in range(width):
                codes[byte + plane * RUNS + _BYTES[run]] = word >> _u64(8 * plane)


@serial
def _unpack_span(first: int, last: int, out: Any, offset: int, codes: Any, bounds: Any, mask: Any, scheme: Any) -> None:
    bits, seed, widths, starts, row_groups, centres, factors, inner, levels, _, _, _, row_centres, row_factors = scheme
    dither, code = np.empty(GROUP, _f32), np.empty(GROUP, np.int32)
    for group in range(first + offset, last + offset):
        values = out[(group - offset) * GROUP : (group - offset + 1) * GROUP]
        width, byte = _width_and_start(group, bits, widths, starts, row_groups)
        top = (1 << width) - 1
        for run in range(RUNS):
            word = _u64(0)
            for plane in range(width):
                word |= _u64(codes[byte + plane * RUNS + _BYTES[run]]) << _u64(8 * plane)
            for lane in range(RUN):
                code[run * RUN + lane] = word >> _u64(lane * width) & _u64(top)
        if bounds.size:
            low = _widened(bounds[group, 0])
            step = (_widened(bounds[group, 1]) - low) / _f32(top - SLACK)
            _fill_dither(dither, group, seed)
            for i in range(values.size):
                values[i] = low + (_f32(code[i]) + (_f32(0.5) - dither[i])) * step
            if centres.size:
                _standardize(values, group * GROUP, centres, factors, inner, True)
            if row_centres.size:
                _standardize(values, group * GROUP, row_centres, row_factors, centres.size, True)
        else:
            for i in range(values.size):
                values[i] = levels[code[i]]
        if mask.size:
            for i in range(values.size):
                values[i] = values[i] if mask[group * RUNS + _BYTES[i >> 3]] >> (i & 7) & 1 else _f32(0)


@parallel
def _pack(parts: int, codes: Any, bounds: Any, x: Any, scheme: Any) -> None:
    groups = -(-x.size // GROUP)
    if parts == 1:
        _pack_span(0, groups, codes, bounds, x, scheme)
    else:
        for part in prange(parts):
            _pack_span(groups * part // parts, groups * (part + 1) // parts, codes, bounds, x, scheme)


@parallel
def _unpack(parts: int, out: Any, first: int, codes: Any, bounds: Any, mask: Any, scheme: Any) -> None:
    groups = -(-out.size // GROUP)
    if parts == 1:
        _unpack_span(0, groups, out, first, codes, bounds, mask, scheme)
    else:
        for part in prange(parts):
            start, stop = groups * part // parts, groups * (part + 1) // parts
            _unpack_span(start, stop, out, first, codes, bounds, mask, scheme)


def _array(x: Tensor | None, dtype: Any) -> Any:
    return np.empty(0, dtype) if x is None else x.numpy()


def _bounds(bounds: Tensor | None) -> Any:
    return np.empty((0, 2), np.int16) if bounds is None else bounds.view(torch.int16).numpy()


def _as_arrays(scheme: Scheme) -> Any:
    rows = _array(scheme.widths, np.int32), _array(scheme.starts, np.int64), scheme.row_groups
    channels = _array(scheme.centres, _f32), _array(scheme.factors, _f32), scheme.inner
    tables = _array(scheme.levels, _f32), _array(scheme.curve, _f32), *map(_f32, scheme.passes)
    by_row = _array(scheme.row_centres, _f32), _array(scheme.row_factors, _f32)
    return (scheme.bits, scheme.seed, *rows, *channels, *tables, *by_row)


def pack_into(codes: Tensor | None, bounds: Tensor | None, x: Tensor, scheme: Scheme) -> None:
    run_parallel(_pack, len(x), _array(codes, np.uint8), _bounds(bounds), x.float().numpy(), _as_arrays(scheme))


def unpack_into(
    out: Tensor, first: int, codes: Tensor, bounds: Tensor | None, mask: Tensor | None, scheme: Scheme
) -> None:
    wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    run_parallel(
        _unpack,
        len(out),
        wide.numpy(),
        first,
        codes.numpy(),
        _bounds(bounds),
        _array(mask, np.uint8),
        _as_arrays(scheme),
    )
    if wide is not out:
        out.copy_(wide)
