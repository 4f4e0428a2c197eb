"""The epilogue's backward on the CPU, for float32. `kernels.gradients` states what it computes."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..epilogue import PER_BYTE, STOPPED, SUMMAND_CLIPPED
from ..gfpq import BLOCKED
from ..gradients import BackwardPass
from ..strides import channel_sums, laid_out_like
from .common import NO_BYTES, NO_FLOATS, TILE, flat, parallel, part_start, run_parallel, serial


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
