"""Rounding, coding and measuring on the CPU. Half types pass through float32 in pieces."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from .. import reference
from ..ladder import LEVEL, Ladder, octave
from ..layout import pieces, rows
from .scalar import nearest8, rung_bits, widen_reach, window_bits
from .threads import parallel, serial, spread, zeroed_words

_NO_LEVELS, _NO_CODES = np.empty(0, np.int32), np.empty(0, np.uint8)


@serial
def _span8(x: Any, out: Any, codes: Any, z: int, table: Any) -> None:
    window, offset = window_bits(table, z, 127), np.int32(z)
    if out.size:
        for i in range(x.size):
            out[i] = nearest8(x[i], offset, window)[0]
    else:
        for i in range(x.size):
            codes[i] = nearest8(x[i], offset, window)[1]


@parallel
def _quantize8(parts: int, x: Any, out: Any, codes: Any, z: int, table: Any) -> None:
    if parts == 1:
        _span8(x, out, codes, z, table)
    else:
        for part in prange(parts):
            start, stop = x.size * part // parts, x.size * (part + 1) // parts
            _span8(x[start:stop], out[start:stop], codes[start:stop], z, table)


@cache
def _search_tables(steps: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Float64 mantissas of the thresholds, and how many lie below each 256th of an octave. None holds two."""
    thresholds = np.exp2((np.arange(steps) + 0.5) / steps).view(np.int64) & (1 << 52) - 1
    return np.append(thresholds, 1 << 52), np.searchsorted(thresholds, np.arange(256) << 44)


@serial
def _span_wide(x: Any, out: Any, codes: Any, z: int, top: int, sign: int, table: Any, search: Any) -> None:
    """16-bit GFPQ, and float64 at either width: two look-ups find the rung."""
    thresholds, below = search
    steps = table.shape[1]
    flushed, negative_flushed = 2.0 ** ((z - steps) / steps), 2.0 ** ((z + 1 - steps) / steps)
    for i in range(x.size):
        value = np.float64(x[i])
        negative = np.int64(value < 0)
        bits = np.float64(abs(value)).view(np.int64)
        mantissa = bits & (1 << 52) - 1
        k = below[mantissa >> 44]
        rung = ((bits >> 52) - 1023) * steps + k + (mantissa >= thresholds[k])
        code = min(max(rung - z, negative), top)
        kept = (value > flushed) | (value < -negative_flushed)
        if out.size:
            level = np.int32(rung_bits(table, LEVEL, code + z) - (negative << 31)).view(np.float32)
            out[i] = (level if kept else 0.0) if abs(value) < np.inf else value
        else:
            codes[i] = code + negative * sign if kept else sign


@parallel
def _quantize_wide(
    parts: int, x: Any, out: Any, codes: Any, z: int, top: int, sign: int, table: Any, search: Any
) -> None:
    if parts == 1:
        _span_wide(x, out, codes, z, top, sign, table, search)
    else:
        for part in prange(parts):
            start, stop = x.size * part // parts, x.size * (part + 1) // parts
            _span_wide(x[start:stop], out[start:stop], codes[start:stop], z, top, sign, table, search)


@serial
def _span_lookup(codes: Any, out: Any, table: Any) -> None:
    last = table.size - 1  # sizes are powers of two, so masking keeps any code inside the table
    for i in range(codes.size):
        out[i] = table[np.uint64(codes[i] & last)]


@parallel
def _lookup(parts: int, codes: Any, out: Any, table: Any) -> None:
    if parts == 1:
        _span_lookup(codes, out, table)
    else:
        for part in prange(parts):
            start, stop = codes.size * part // parts, codes.size * (part + 1) // parts
            _span_lookup(codes[start:stop], out[start:stop], table)


@serial
def span_reach(x: Any, reach: Any) -> None:
    below, above = reach[0], reach[1]
    for i in range(x.size):
        below, above = widen_reach(x[i], below, above)
    reach[0], reach[1] = below, above


@parallel
def _reach(parts: int, x: Any) -> Any:
    found = zeroed_words((parts, 2))
    if parts == 1:
        span_reach(x, found[0])
    else:
        for part in prange(parts):
            span_reach(x[x.size * part // parts : x.size * (part + 1) // parts], found[part])
    return found


def _quantize(out: Tensor, x: Tensor, z: Tensor, ladder: Ladder) -> None:
    """Fills `out` with levels if it is floating, else with codes. Both are (rows, n), and x is float32 or float64."""
    table = octave(ladder.steps)
    for target, source, offset in zip(out.numpy(), x.numpy(), z.reshape(-1).tolist(), strict=True):
        if ladder.steps == 16 and x.dtype == torch.float32:
            outputs = (target.view(np.int32), _NO_CODES) if out.is_floating_point() else (_NO_LEVELS, target)
            spread(_quantize8, source.size, source.view(np.int32), *outputs, offset, table)
        else:
            outputs = (target, _NO_CODES) if out.is_floating_point() else (source[:0], target)
            search = _search_tables(ladder.steps)
            spread(_quantize_wide, source.size, source, *outputs, offset, ladder.top, ladder.sign, table, search)


def _any_type(kernel: Callable[..., None]) -> Callable[[Tensor, Tensor, Tensor, Ladder], None]:
    def run(out: Tensor, x: Tensor, z: Tensor, ladder: Ladder) -> None:
        if x.element_size() > 2:
            kernel(rows(out, z.numel()), rows(x, z.numel()), z, ladder)
            return
        for target, source in pieces(z.numel(), out, x):
            result = torch.empty(target.shape, dtype=torch.float32 if out.is_floating_point() else out.dtype)
            kernel(result, source.float(), z, ladder)
            target.copy_(result)

    return run


round_into = encode_into = _any_type(_quantize)

_SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def lookup_into(out: Tensor, codes: Tensor, tables: Tensor, row: int) -> None:
    raw = _SAME_SIZE_INTEGER[out.element_size()]  # NumPy has no bfloat16, and a copy needs no float type
    table = tables[row].to(out.dtype).view(raw).numpy()
    spread(_lookup, codes.numel(), rows(codes)[0].numpy(), rows(out)[0].view(raw).numpy(), table)


def decode_into(out: Tensor, codes: Tensor, z: Tensor, ladder: Ladder) -> None:
    every_code = torch.arange(2 * ladder.sign).repeat(z.numel(), 1)
    tables = torch.empty(every_code.shape, dtype=torch.float32)
    reference.decode_into(tables, every_code, z, ladder)
    for row, (target, source) in enumerate(zip(rows(out, z.numel()), rows(codes, z.numel()), strict=True)):
        lookup_into(target, source, tables, row)


def raise_reach(reach: Tensor, row: int, found: NDArray[np.int32]) -> None:
    """Merge the (parts, 2) bit patterns that a kernel found into `reach[row]`."""
    stored = reach.numpy()[row]
    np.maximum(stored, found.max(axis=0).view(np.float32), out=stored)


def observe(reach: Tensor, row: int, x: Tensor) -> None:
    for (piece,) in [(rows(x),)] if x.dtype == torch.float32 else pieces(1, x):
        bits = piece[0].float().numpy().view(np.int32)
        raise_reach(reach, row, spread(_reach, bits.size, bits))
