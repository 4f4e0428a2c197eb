"""The fused pass between two convolutions, on the CPU, for float32. `kernels.epilogue` states what it computes.

Each step is a loop of its own over a tile that stays in cache, so one compiled kernel serves every combination.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..ladder import BLOCKED, FLUSHED, PASSED, octave
from ..layout import channel_stride, channel_sums, laid_out_like, rows
from .rounding import raise_reach, span_reach
from .scalar import INFINITY, MAGNITUDE, nearest8, window_bits
from .threads import parallel, serial, spread

_TILE = 2048
_NO_FLOATS, _NO_BYTES = np.empty(0, np.float32), np.empty(0, np.uint8)


def _flat(x: Tensor | None, absent: Any) -> Any:
    return absent if x is None else rows(x).numpy()[0]


@serial
def _load(t: Any, x: Any, start: int, bias: Any, inner: int) -> None:
    """t = x[start:] + bias, a run of one channel, or of consecutive channels, at a time."""
    done = 0
    while done < t.size:
        at = start + done
        count = t.size - done
        if bias.size:
            count = min(count, bias.size - at % bias.size if inner == 1 else inner - at % inner)
        target, source = t[done : done + count], x[at : at + count]
        if not bias.size:
            for i in range(count):
                target[i] = source[i]
        elif inner == 1:
            shifts = bias[at % bias.size :]
            for i in range(count):
                target[i] = source[i] + shifts[i]
        else:
            shift = bias[at // inner % bias.size]
            for i in range(count):
                target[i] = source[i] + shift
        done += count


@serial
def _round(bits: Any, codes: Any, z: int, table: Any, rectified: bool) -> None:
    window, offset = window_bits(table, z, 127), np.int32(z)
    for i in range(bits.size):
        level, code = nearest8(bits[i], offset, window)
        codes[i] = FLUSHED if rectified & (code == BLOCKED) & (bits[i] & MAGNITUDE != 0) else code
        bits[i] = level


@serial
def _span(start: int, stop: int, reach: Any, arrays: Any, numbers: Any) -> None:
    out, codes, gate, source, bias, residual, values, table = arrays
    inner, sum_z, out_z, rounds, activates, slope = numbers
    tile, tile_codes = np.empty(_TILE, np.float32), np.empty(_TILE, np.uint8)
    for first in range(start, stop, _TILE):
        last = min(first + _TILE, stop)
        t = tile[: last - first]
        bits, made = t.view(np.int32), codes[first:last] if codes.size else tile_codes
        _load(t, source, first, bias, inner)
        if residual.size:
            span_reach(bits, reach[0])
            _round(bits, tile_codes, sum_z, table, False)
            other = residual[first:last]
            for i in range(t.size):
                t[i] += other[i]
        if gate.size:
            mask = gate[first:last]
            for i in range(t.size):
                mask[i] = BLOCKED if t[i] <= 0 else PASSED
        if activates:
            for i in range(t.size):
                t[i] = (t[i] * slope if slope else np.float32(0)) if t[i] <= 0 else t[i]
        if rounds:
            span_reach(bits, reach[1])
            _round(bits, made, out_z, table, activates and not slope)
        target = out[first:last]
        if values.size:
            for i in range(t.size):
                target[i] = values[made[i]] if bits[i] & MAGNITUDE < INFINITY else t[i]
        else:
            for i in range(t.size):
                target[i] = t[i]


@parallel
def _forward(
    parts: int,
    count: int,
    out: Any,
    codes: Any,
    gate: Any,
    source: Any,
    bias: Any,
    residual: Any,
    values: Any,
    table: Any,
    numbers: Any,
) -> Any:
    reach = np.zeros((parts, 2, 2), np.int32)
    if parts == 1:
        _span(0, count, reach[0], (out, codes, gate, source, bias, residual, values, table), numbers)
    else:
        for part in prange(parts):
            arrays = (out, codes, gate, source, bias, residual, values, table)
            _span(count * part // parts, count * (part + 1) // parts, reach[part], arrays, numbers)
    return reach


def epilogue_into(
    out: Tensor,
    codes: Tensor | None,
    gate: Tensor | None,
    seen: Tensor | None,
    source: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    z: Tensor,
    tables: Tensor | None,
    axis: int,
    sum_row: int,
    out_row: int,
    table_row: int,
    measure_out: bool,
    slope: float | None,
) -> bool:
    if source.dtype != torch.float32:
        return False
    windows, count = z.numpy(), source.numel()
    inner = 1 if bias is None else channel_stride(source.shape, source.stride(), axis)
    numbers = (
        inner,
        int(windows[sum_row]),
        int(windows[out_row]),
        out_row >= 0,
        slope is not None,
        np.float32(slope or 0),
    )
    floats = [
        _flat(each, _NO_FLOATS) for each in (source, bias, residual, None if tables is None else tables[table_row])
    ]
    written = (_flat(out, None), _flat(codes, _NO_BYTES), _flat(gate, _NO_BYTES))
    reach = spread(_forward, count, count, *written, *floats, octave(16), numbers)
    if seen is not None and residual is not None:
        raise_reach(seen, sum_row, reach[:, 0])
    if seen is not None and out_row >= 0 and measure_out:
        raise_reach(seen, out_row, reach[:, 1])
    return True


@serial
def _gate_span(out: Any, grad: Any, codes: Any, slopes: Any, slope: Any) -> None:
    if slopes.size:
        for i in range(grad.size):
            out[i] = grad[i] * slopes[codes[i]]
    else:
        for i in range(grad.size):
            out[i] = (grad[i] * slope if slope else np.float32(0)) if codes[i] == BLOCKED else grad[i]


@parallel
def _backward(parts: int, out: Any, grad: Any, codes: Any, slopes: Any, slope: Any) -> None:
    if parts == 1:
        _gate_span(out, grad, codes, slopes, slope)
    else:
        for part in prange(parts):
            start, stop = grad.size * part // parts, grad.size * (part + 1) // parts
            _gate_span(out[start:stop], grad[start:stop], codes[start:stop], slopes, slope)


def gate_gradient(
    grad: Tensor, twin: Tensor | None, codes: Tensor, slopes: Tensor | None, row: int, slope: float, axis: int
) -> tuple[Tensor, Tensor] | None:
    if grad.dtype != torch.float32:
        return None
    out = torch.empty_like(codes, dtype=grad.dtype)
    grad = laid_out_like(grad, codes) if twin is None else torch.add(grad, twin, out=out)
    factors = _NO_FLOATS if slopes is None else slopes[row].numpy()
    spread(_backward, out.numel(), _flat(out, None), _flat(grad, None), _flat(codes, None), factors, np.float32(slope))
    return out, channel_sums(out, axis)
