"""The fused pass between two convolutions, on the CPU, for float32. `kernels.epilogue` states what it computes.

Each step is a loop of its own over a tile that stays in cache, so one compiled kernel serves every combination.
"""

from typing import Any

import numpy as np
import torch
from numba import prange

from ..epilogue import Pass
from ..gates import PER_BYTE, STOPPED, SUMMAND_CLIPPED
from ..ladder import BLOCKED, FLUSHED, octave
from ..layout import channel_stride
from .affine import on_grid
from .rounding import raise_reach, span_reach
from .scalar import INFINITY, MAGNITUDE, nearest8, window_bits
from .spans import NO_BYTES, NO_FLOATS, TILE, border, flat
from .threads import parallel, serial, spread, zeroed_words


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
def _round_on_grid(t: Any, codes: Any, flags: Any, flag: int, numbers: Any) -> None:
    grid = (numbers[0], numbers[1], numbers[2], numbers[3])
    for i in range(t.size):
        t[i], codes[i], clipped = on_grid(t[i], grid)
        flags[i] |= flag if clipped else 0


@serial
def _span(start: int, stop: int, reach: Any, arrays: Any, numbers: Any) -> None:
    out, codes, gate, source, bias, residual, values, table, grids = arrays
    inner, sum_z, out_z, rounds, activates, slope, ceiling = numbers
    tile, tile_codes, flags = np.empty(TILE, np.float32), np.empty(TILE, np.uint8), np.empty(TILE, np.uint8)
    for first in range(start, stop, TILE):
        last = min(first + TILE, stop)
        t = tile[: last - first]
        bits, made = t.view(np.int32), codes[first:last] if codes.size else tile_codes
        flags[:] = 0
        _load(t, source, first, bias, inner)
        if residual.size:
            span_reach(bits, reach[0])
            if grids.size:
                _round_on_grid(t, tile_codes, flags, SUMMAND_CLIPPED, grids[4 * sum_z :])
            else:
                _round(bits, tile_codes, sum_z, table, False)
            other = residual[first:last]
            for i in range(t.size):
                t[i] += other[i]
        if activates:
            for i in range(t.size):
                flags[i] |= STOPPED if (t[i] <= 0) | (t[i] >= ceiling) else 0
                t[i] = (t[i] * slope if slope else np.float32(0)) if t[i] <= 0 else ceiling if t[i] >= ceiling else t[i]
        if rounds:
            span_reach(bits, reach[1])
            if grids.size:
                _round_on_grid(t, made, flags, STOPPED, grids[4 * out_z :])
            else:
                _round(bits, made, out_z, table, activates and not slope)
        if gate.size:
            packed, words = gate[first // PER_BYTE : -(-last // PER_BYTE)], flags.view(np.uint32)
            for i in range(packed.size):
                packed[i] = words[i] | words[i] >> 6 | words[i] >> 12 | words[i] >> 18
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
    grids: Any,
    numbers: Any,
) -> Any:
    reach = zeroed_words((parts, 2, 2))
    if parts == 1:
        _span(0, count, reach[0], (out, codes, gate, source, bias, residual, values, table, grids), numbers)
    else:
        for part in prange(parts):
            arrays = (out, codes, gate, source, bias, residual, values, table, grids)
            _span(border(count, part, parts), border(count, part + 1, parts), reach[part], arrays, numbers)
    return reach


def epilogue_into(step: Pass) -> bool:
    source, seen, count = step.source, step.seen, step.source.numel()
    if source.dtype != torch.float32:
        return False
    inner = 1 if step.bias is None else channel_stride(source.shape, source.stride(), step.axis)
    is_affine, both = step.z.is_floating_point(), (step.sum_row, step.out_row)
    # For affine grids, the kernel gets their rows in place of the windows.
    windows = both if is_affine else tuple(int(step.z.numpy()[row]) for row in both)
    bounds = np.float32(step.slope or 0), np.float32(np.nan if step.ceiling is None else step.ceiling)
    numbers = (inner, *windows, step.out_row >= 0, step.slope is not None, *bounds)
    values = None if step.tables is None else step.tables[step.table_row]
    floats = [flat(each, NO_FLOATS) for each in (source, step.bias, step.residual, values)]
    written = (flat(step.out), flat(step.codes, NO_BYTES), flat(step.gate, NO_BYTES))
    grids = flat(step.z if is_affine else None, NO_FLOATS)
    reach = spread(_forward, count, count, *written, *floats, octave(16), grids, numbers)
    if seen is not None and step.residual is not None:
        raise_reach(seen, step.sum_row, reach[:, 0])
    if seen is not None and step.out_row >= 0 and step.measure_out:
        raise_reach(seen, step.out_row, reach[:, 1])
    return True
