"""GFPQ on the CPU, and the table look-up that decodes it. Half types pass through float32 in chunks.

The 8-bit rounding has no branch and no table look-up, so it vectorizes. Numba widens integer arithmetic to 64 bits; the
`np.int32` casts let LLVM narrow it again, to twice as many lanes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from ..gfpq import FLOOR, LEVEL, THRESHOLD, GFPQSpec, octave, reference_decode_into
from ..strides import pieces, rows
from .common import inline, parallel, run_parallel, serial

MAGNITUDE, MANTISSA, INFINITY = 0x7FFFFFFF, 0x7FFFFF, 0x7F800000
_NO_LEVELS, _NO_CODES = np.empty(0, np.int32), np.empty(0, np.uint8)

_OCTAVE = octave(16)
_THRESHOLDS = _OCTAVE[THRESHOLD] & MANTISSA
# What lies past threshold k: the next level's mantissa (which carries into the exponent at the end), and k + 1.
_PAST = (np.append(_OCTAVE[LEVEL, 1:] & MANTISSA, 1 << 23) << 5 | np.arange(1, 17)).astype(np.int32)


@inline
def exponent_bits(table: Any, row: int, exponent: int) -> Any:
    """Return the entry of `table[row]` for any exponent, as a float32 bit pattern."""
    steps = table.shape[1]
    return np.int32(table[row, exponent % steps] + (exponent // steps << 23))


@inline
def limit_bits(table: Any, z: int, top: int) -> Any:
    """Return the bit patterns of each sign's lowest level, the top level, and each sign's largest flushed value."""
    steps = table.shape[1]
    return (
        exponent_bits(table, LEVEL, z),
        exponent_bits(table, LEVEL, z + 1),
        exponent_bits(table, LEVEL, z + top),
        exponent_bits(table, FLOOR, z - steps),
        exponent_bits(table, FLOOR, z + 1 - steps),
    )


@inline
def nearest8(bits: Any, z: Any, limits: Any) -> Any:
    """Round a float32 bit pattern to 8-bit GFPQ. Return the level's bit pattern and the code."""
    bottom, negative_bottom, top, flushed, negative_flushed = limits
    size = np.int32(bits & MAGNITUDE)
    negative = bits < 0
    clamped = min(max(size, negative_bottom if negative else bottom), top)
    mantissa = np.int32(clamped & MANTISSA)
    past = np.int32(0)
    for k in range(16):
        past = _PAST[k] if mantissa >= _THRESHOLDS[k] else past
    level = np.int32(np.int32(clamped - mantissa + (past >> 5)) | np.int32(bits - size))
    code = np.int32(((clamped >> 23) - 127) * 16 + (past & 31) - z + (0x80 if negative else 0))
    kept = (size > (negative_flushed if negative else flushed)) & (size <= INFINITY)
    level = level if kept else np.int32(0)
    return (level if size < INFINITY else bits), (code if kept else np.int32(0x80))


@serial
def _span8(x: Any, out: Any, codes: Any, z: int, table: Any) -> None:
    limits, offset = limit_bits(table, z, 127), np.int32(z)
    if out.size:
        for i in range(x.size):
            out[i] = nearest8(x[i], offset, limits)[0]
    else:
        for i in range(x.size):
            codes[i] = nearest8(x[i], offset, limits)[1]


@parallel
def _quantize8(parts: int, x: Any, out: Any, codes: Any, z: int, table: Any) -> None:
    if parts == 1:
        _span8(x, out, codes, z, table)
    else:
        for part in prange(parts):
            start, stop = x.size * part // parts, x.size * (part + 1) // parts
            _span8(x[start:stop], out[start:stop], codes[start:stop], z, table)


@parallel
def _quantize8_rows(parts: int, x: Any, out: Any, codes: Any, zs: Any, table: Any) -> None:
    width = x.size // zs.size
    if parts == 1:
        for row in range(zs.size):
            start, stop = row * width, (row + 1) * width
            _span8(x[start:stop], out[start:stop], codes[start:stop], np.int64(zs[row]), table)
    else:
        for row in prange(zs.size):
            start, stop = row * width, (row + 1) * width
            _span8(x[start:stop], out[start:stop], codes[start:stop], np.int64(zs[row]), table)


@serial
def _decode8_rows(codes: Any, out: Any, zs: Any, table: Any) -> None:
    levels = np.empty(256, np.int32)
    for row in range(zs.size):
        for code in range(128):
            levels[code] = table[LEVEL, (zs[row] + code) & 15] + ((zs[row] + code) >> 4 << 23)
            levels[code + 128] = levels[code] - (1 << 31) if code else 0
        _span_lookup(codes[row], out[row], levels)


@cache
def _search_tables(steps: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the thresholds' float64 mantissas, and how many lie below each 256th of an octave. No 256th holds two."""
    thresholds = np.exp2((np.arange(steps) + 0.5) / steps).view(np.int64) & (1 << 52) - 1
    return np.append(thresholds, 1 << 52), np.searchsorted(thresholds, np.arange(256) << 44)


@serial
def _span_wide(x: Any, out: Any, codes: Any, z: int, top: int, sign: int, table: Any, search: Any) -> None:
    """Round or encode 16-bit GFPQ, or float64 at either width. Two look-ups find the exponent."""
    thresholds, below = search
    steps = table.shape[1]
    flushed, negative_flushed = 2.0 ** ((z - steps) / steps), 2.0 ** ((z + 1 - steps) / steps)
    for i in range(x.size):
        value = np.float64(x[i])
        negative = np.int64(value < 0)
        bits = np.float64(abs(value)).view(np.int64)
        mantissa = bits & (1 << 52) - 1
        k = below[mantissa >> 44]
        exponent = ((bits >> 52) - 1023) * steps + k + (mantissa >= thresholds[k])
        code = min(max(exponent - z, negative), top)
        kept = (value > flushed) | (value < -negative_flushed)
        if out.size:
            level = np.int32(exponent_bits(table, LEVEL, code + z) - (negative << 31)).view(np.float32)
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


def _quantize(out: Tensor, x: Tensor, z: Tensor, spec: GFPQSpec) -> None:
    """Fill `out` with levels if it is floating, else with codes. Both are (rows, n), and x is float32 or float64."""
    table, is_quick = octave(spec.steps), spec.steps == 16 and x.dtype == torch.float32
    if is_quick and z.numel() > 1 and x.is_contiguous() and out.is_contiguous():  # a weight, with a z for each channel
        target, source = out.numpy().reshape(-1), x.numpy().reshape(-1).view(np.int32)
        outputs = (target.view(np.int32), _NO_CODES) if out.is_floating_point() else (_NO_LEVELS, target)
        run_parallel(_quantize8_rows, source.size, source, *outputs, z.contiguous().numpy().reshape(-1), table)
        return
    for target, source, offset in zip(out.numpy(), x.numpy(), z.reshape(-1).tolist(), strict=True):
        if is_quick:
            outputs = (target.view(np.int32), _NO_CODES) if out.is_floating_point() else (_NO_LEVELS, target)
            run_parallel(_quantize8, source.size, source.view(np.int32), *outputs, offset, table)
        else:
            outputs = (target, _NO_CODES) if out.is_floating_point() else (source[:0], target)
            search = _search_tables(spec.steps)
            run_parallel(_quantize_wide, source.size, source, *outputs, offset, spec.top, spec.sign, table, search)


def _any_dtype(kernel: Callable[..., None]) -> Callable[[Tensor, Tensor, Tensor, GFPQSpec], None]:
    """Extend a float32 and float64 kernel to half types."""

    def run(out: Tensor, x: Tensor, z: Tensor, spec: GFPQSpec) -> None:
        if x.element_size() > 2:
            kernel(rows(out, z.numel()), rows(x, z.numel()), z, spec)
            return
        for target, source in pieces(z.numel(), out, x):
            result = torch.empty(target.shape, dtype=torch.float32 if out.is_floating_point() else out.dtype)
            kernel(result, source.float(), z, spec)
            target.copy_(result)

    return run


gfpq_round_into = gfpq_encode_into = _any_dtype(_quantize)

_SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def lookup_into(out: Tensor, codes: Tensor, tables: Tensor, row: int) -> None:
    raw = _SAME_SIZE_INTEGER[out.element_size()]  # NumPy has no bfloat16, and a copy needs no float type
    table = tables[row].to(out.dtype).view(raw).numpy()
    run_parallel(_lookup, codes.numel(), rows(codes)[0].numpy(), rows(out)[0].view(raw).numpy(), table)


def gfpq_decode_into(out: Tensor, codes: Tensor, z: Tensor, spec: GFPQSpec) -> None:
    if z.numel() > 1 and (spec.steps, codes.dtype, out.dtype) == (16, torch.uint8, torch.float32):
        zs, levels = z.contiguous().numpy().reshape(-1), rows(out, z.numel()).numpy().view(np.int32)
        _decode8_rows(rows(codes, z.numel()).numpy(), levels, zs, _OCTAVE)
        return
    if codes.numel() < 2 * spec.sign * z.numel():  # the tables would be larger than the result
        reference_decode_into(out, codes, z, spec)
        return
    every_code = torch.arange(2 * spec.sign).repeat(z.numel(), 1)
    tables = torch.empty(every_code.shape, dtype=torch.float32)
    reference_decode_into(tables, every_code, z, spec)
    for row, (target, source) in enumerate(zip(rows(out, z.numel()), rows(codes, z.numel()), strict=True)):
        lookup_into(target, source, tables, row)
