"""The fused epilogue on the CPU, for float32. `kernels.epilogue` states what it computes.

Each step is a loop of its own over a tile that stays in cache, so one compiled kernel serves every combination.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from ..epilogue import PER_BYTE, STOPPED, SUMMAND_CLIPPED, BackwardPass, EpilogueArgs
from ..gfpq import BLOCKED, FLUSHED, octave
from ..strides import channel_stride, channel_sums, laid_out_like, pieces, rows
from .affine import affine_quantize
from .common import NO_BYTES, NO_FLOATS, TILE, flat, inline, parallel, part_start, run_parallel, serial, zeroed_words
from .gfpq import INFINITY, MAGNITUDE, limit_bits, nearest8


@inline
def _widen_amax(bits: Any, below: Any, above: Any) -> Any:
    """Widen (-min, max) to a value. Finite magnitudes' bit patterns sort as integers, and integer maxima vectorize."""
    size = np.int32(bits & MAGNITUDE)
    size = size if size < INFINITY else np.int32(0)
    return max(below, size if bits < 0 else np.int32(0)), max(above, size if bits >= 0 else np.int32(0))


@serial
def _span_amax(x: Any, amax: Any) -> None:
    below, above = amax[0], amax[1]
    for i in range(x.size):
        below, above = _widen_amax(x[i], below, above)
    amax[0], amax[1] = below, above


@parallel
def _amax(parts: int, x: Any) -> Any:
    found = zeroed_words((parts, 2))
    if parts == 1:
        _span_amax(x, found[0])
    else:
        for part in prange(parts):
            _span_amax(x[x.size * part // parts : x.size * (part + 1) // parts], found[part])
    return found


def _merge_amax(amax: Tensor, row: int, found: NDArray[np.int32]) -> None:
    """Merge the (parts, 2) bit patterns that a kernel found into `amax[row]`."""
    stored = amax.numpy()[row]
    np.maximum(stored, found.max(axis=0).view(np.float32), out=stored)


def observe(amax: Tensor, row: int, x: Tensor) -> None:
    for (piece,) in [(rows(x),)] if x.dtype == torch.float32 else pieces(1, x):
        bits = piece[0].float().numpy().view(np.int32)
        _merge_amax(amax, row, run_parallel(_amax, bits.size, bits))


@serial
def _load(t: Any, x: Any, start: int, bias: Any, inner: int) -> None:
    """Set t = x[start:] + bias, one run at a time. A run is one channel, or consecutive channels if `inner` is 1."""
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
def _round_gfpq(bits: Any, codes: Any, z: int, table: Any, rectified: bool) -> None:
    limits, offset = limit_bits(table, z, 127), np.int32(z)
    for i in range(bits.size):
        level, code = nearest8(bits[i], offset, limits)
        codes[i] = FLUSHED if rectified & (code == BLOCKED) & (bits[i] & MAGNITUDE != 0) else code
        bits[i] = level


@serial
def _round_affine(t: Any, codes: Any, flags: Any, flag: int, numbers: Any) -> None:
    qparams = (numbers[0], numbers[1], numbers[2], numbers[3])
    for i in range(t.size):
        t[i], codes[i], clipped = affine_quantize(t[i], qparams)
        flags[i] |= flag if clipped else 0


@serial
def _span(start: int, stop: int, amax: Any, arrays: Any, numbers: Any) -> None:
    out, codes, gate, source, bias, residual, values, table, qparams = arrays
    inner, sum_z, out_z, rounds, activates, slope, ceiling = numbers
    tile, tile_codes, flags = np.empty(TILE, np.float32), np.empty(TILE, np.uint8), np.empty(TILE, np.uint8)
    for first in range(start, stop, TILE):
        last = min(first + TILE, stop)
        t = tile[: last - first]
        bits, out_codes = t.view(np.int32), codes[first:last] if codes.size else tile_codes
        flags[:] = 0
        _load(t, source, first, bias, inner)
        if residual.size:
            _span_amax(bits, amax[0])
            if qparams.size:
                _round_affine(t, tile_codes, flags, SUMMAND_CLIPPED, qparams[4 * sum_z :])
            else:
                _round_gfpq(bits, tile_codes, sum_z, table, False)
            other = residual[first:last]
            for i in range(t.size):
                t[i] += other[i]
        if activates:
            for i in range(t.size):
                flags[i] |= STOPPED if (t[i] <= 0) | (t[i] >= ceiling) else 0
                t[i] = (t[i] * slope if slope else np.float32(0)) if t[i] <= 0 else ceiling if t[i] >= ceiling else t[i]
        if rounds:
            _span_amax(bits, amax[1])
            if qparams.size:
                _round_affine(t, out_codes, flags, STOPPED, qparams[4 * out_z :])
            else:
                _round_gfpq(bits, out_codes, out_z, table, activates and not slope)
        if gate.size:
            packed, words = gate[first // PER_BYTE : -(-last // PER_BYTE)], flags.view(np.uint32)
            for i in range(packed.size):
                packed[i] = words[i] | words[i] >> 6 | words[i] >> 12 | words[i] >> 18
        target = out[first:last]
        if values.size:
            for i in range(t.size):
                target[i] = values[out_codes[i]] if bits[i] & MAGNITUDE < INFINITY else t[i]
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
    qparams: Any,
    numbers: Any,
) -> Any:
    amax = zeroed_words((parts, 2, 2))
    if parts == 1:
        _span(0, count, amax[0], (out, codes, gate, source, bias, residual, values, table, qparams), numbers)
    else:
        for part in prange(parts):
            arrays = (out, codes, gate, source, bias, residual, values, table, qparams)
            _span(part_start(count, part, parts), part_start(count, part + 1, parts), amax[part], arrays, numbers)
    return amax


def epilogue_into(args: EpilogueArgs) -> bool:
    """Run the epilogue, or return False if this kernel does not support the dtype."""
    source, observed, count = args.source, args.observed, args.source.numel()
    if source.dtype != torch.float32:
        return False
    inner = 1 if args.bias is None else channel_stride(source.shape, source.stride(), args.axis)
    is_affine, both = args.qparams.is_floating_point(), (args.sum_row, args.out_row)
    # The kernel gets each rounding's z for GFPQ, and its row of qparams for affine.
    z_or_rows = both if is_affine else tuple(int(args.qparams.numpy()[row]) for row in both)
    bounds = np.float32(args.slope or 0), np.float32(np.nan if args.ceiling is None else args.ceiling)
    numbers = (inner, *z_or_rows, args.out_row >= 0, args.slope is not None, *bounds)
    values = None if args.tables is None else args.tables[args.table_row]
    # Repeated, so that a run of channels is as long as a tile.
    bias = args.bias.repeat(TILE // len(args.bias) + 1) if args.bias is not None and inner == 1 else args.bias
    floats = [flat(each, NO_FLOATS) for each in (source, bias, args.residual, values)]
    written = (flat(args.out), flat(args.codes, NO_BYTES), flat(args.gate, NO_BYTES))
    qparams = flat(args.qparams if is_affine else None, NO_FLOATS)
    amax = run_parallel(_forward, count, count, *written, *floats, octave(16), qparams, numbers)
    if observed is not None and args.residual is not None:
        _merge_amax(observed, args.sum_row, amax[:, 0])
    if observed is not None and args.out_row >= 0 and args.measure_out:
        _merge_amax(observed, args.out_row, amax[:, 1])
    return True


@serial
def _gate_span(start: int, stop: int, arrays: Any, slope: Any) -> None:
    out, shared, grad, codes = (
        arrays[0][start:stop],
        arrays[1][start:stop],
        arrays[2][start:stop],
        arrays[3][start:stop],
    )
    gate, slopes = arrays[4][start // PER_BYTE :], arrays[5]
    if slopes.size:
        for i in range(grad.size):
            out[i] = grad[i] * slopes[codes[i]]
    elif codes.size:
        for i in range(grad.size):
            out[i] = (grad[i] * slope if slope else np.float32(0)) if codes[i] == BLOCKED else grad[i]
    if gate.size:
        tile = np.empty(TILE, np.uint8)
        for first in range(0, grad.size, TILE):
            last = min(first + TILE, grad.size)
            given, target, words = (out if codes.size else grad)[first:last], out[first:last], tile.view(np.uint32)
            packed = gate[first // PER_BYTE : -(-last // PER_BYTE)]
            for i in range(packed.size):
                byte = np.uint32(packed[i])
                words[i] = byte | byte >> 2 << 8 | byte >> 4 << 16 | byte >> 6 << 24
            for i in range(given.size):
                target[i] = (given[i] * slope if slope else np.float32(0)) if tile[i] & STOPPED else given[i]
            other = shared[first:last]
            for i in range(other.size):
                other[i] = target[i]
                target[i] = np.float32(0) if tile[i] & SUMMAND_CLIPPED else target[i]


@parallel
def _backward(parts: int, out: Any, shared: Any, grad: Any, codes: Any, gate: Any, slopes: Any, slope: Any) -> None:
    if parts == 1:
        _gate_span(0, grad.size, (out, shared, grad, codes, gate, slopes), slope)
    else:
        for part in prange(parts):
            arrays = (out, shared, grad, codes, gate, slopes)
            _gate_span(part_start(grad.size, part, parts), part_start(grad.size, part + 1, parts), arrays, slope)


def gate_gradient(back: BackwardPass) -> list[Tensor] | None:
    if back.grad.dtype != torch.float32:
        return None
    out = back.empty()
    shared = torch.empty_like(out) if back.splits else None
    grad = laid_out_like(back.grad, out) if back.twin is None else torch.add(back.grad, back.twin, out=out)
    floats = [flat(each, NO_FLOATS) for each in (out, shared, grad)]
    factors = NO_FLOATS if back.slopes is None else back.slopes[back.row].numpy()
    marks = flat(back.codes, NO_BYTES), flat(back.gate, NO_BYTES)
    run_parallel(_backward, out.numel(), *floats, *marks, factors, np.float32(back.slope))
    return [channel_sums(out, back.axis), out, *([] if shared is None else [shared])]
