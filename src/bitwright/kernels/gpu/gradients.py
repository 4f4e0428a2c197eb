"""The epilogue's backward on the GPU: the activation's derivative and the bias's gradient in one read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gradients import BackwardPass
from ..strides import channel_stride, dense, laid_out_like
from .common import (
    INTERPRETED,
    Kernel,
    Launch,
    as_stored,
    cdiv,
    gather,
    launch_cache,
    narrow,
    vector_width,
    where_flagged,
)
from .epilogue import STOPPED, SUMMAND_CLIPPED
from .gfpq import BLOCKED

# Elements of a tile, and about how many programs share a large tensor.
BLOCK, PROGRAMS = (1 << 13, 2) if INTERPRETED else (2048, 8192)


@triton.jit
def _flags(gate, r, c, rows, width, V: tl.constexpr):
    """Return a tile's flags, in the low bits. If its rows are whole bytes, each byte is read once."""
    start = tl.minimum(r, rows - 1) * width * V
    if V % 4 == 0:
        fours = tl.min(tl.reshape(c, (1, c.shape[1] // 4, 4)), 2)
        packed = gather(gate, (start + tl.minimum(fours, width * V - 4)) >> 2).to(tl.int32)
        flags = tl.reshape(packed[:, :, None] >> 2 * tl.arange(0, 4)[None, None, :], (r.shape[0], c.shape[1]))
    else:
        offsets = start + tl.minimum(c, width * V - 1)
        flags = gather(gate, offsets >> 2).to(tl.int32) >> 2 * (offsets.to(tl.int32) & 3)
    return flags


@Kernel
def _backward(
    grad,
    twin,
    codes,
    gate,
    slopes,
    out,
    shared,
    sums,
    rows: tl.int64,
    width: tl.int64,
    pitch: tl.int64,
    twin_pitch: tl.int64,
    steps: tl.int64,
    across: tl.int64,
    slope_row: tl.int64,
    slope,
    LEAKS: tl.constexpr,
    DOWN: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Mask and sum `steps` tiles of a (rows, width * V) gradient, going DOWN the rows or else along them.

    Each program writes its own partial sums, with no atomics, so the result is the same on every run.
    """
    dtype: tl.constexpr = grad.dtype.element_ty
    band = tl.program_id(0) // across.to(tl.int32)
    part = tl.program_id(0) - band * across.to(tl.int32)
    row = band.to(tl.int64) * (steps if DOWN else 1) * ROWS + tl.arange(0, ROWS)
    column = part.to(tl.int64) * (1 if DOWN else steps) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    step = 0
    while step < steps:
        r = (row + step * ROWS if DOWN else row)[:, None]
        c = (column if DOWN else column + step * COLUMNS)[None, :]
        offsets, inside = r * (width * V) + c, (r < rows) & (c < width * V)
        g = tl.load(grad + r * (pitch * V) + c, inside, other=0.0).to(tl.float32)
        if out is not None:
            if twin is not None:
                g = as_stored(g + tl.load(twin + r * (twin_pitch * V) + c, inside, other=0.0).to(tl.float32), dtype)
            if codes is not None:
                code = tl.load(codes + offsets, inside, other=0).to(tl.int32)
                if slopes is not None:
                    g = g * tl.load(slopes + slope_row * 256 + code)
                else:
                    g = tl.where(code == BLOCKED, g * slope if LEAKS else 0.0, g)
            if gate is not None:
                flags = _flags(gate, r, c, rows, width, V)
                g = where_flagged(flags, STOPPED, g * slope if LEAKS else tl.zeros_like(g), g)
                if shared is not None:
                    tl.store(shared + offsets, narrow(g, dtype), inside)
                    g = where_flagged(flags, SUMMAND_CLIPPED, tl.zeros_like(g), g)
            stored = narrow(g, dtype)
            tl.store(out + offsets, stored, inside)
            g = stored.to(tl.float32)
        total += g
        step += 1
    if sums is not None:
        if DOWN:
            tl.store(sums + band * (width * V) + column, tl.sum(total, 0), column < width * V)
        else:
            tl.store(sums + part * rows + row, tl.sum(total, 1), row < rows)


def _tiling(rows: int, width: int, down: bool) -> tuple[int, int, int, int, int]:
    """Return a tile's rows and columns, the tiles per program, and the programs across the width and down the rows."""
    if down:
        columns = min((128, 64, 32, 16), key=lambda size: cdiv(width, size) * (size + 4))
        tall, across = BLOCK // columns, cdiv(width, columns)
        steps = max(cdiv(cdiv(rows, tall) * across, PROGRAMS), 2)
        return tall, columns, steps, across, cdiv(rows, tall * steps)
    columns = min(triton.next_power_of_2(width), BLOCK)
    tall, steps = BLOCK // columns, min(cdiv(width, columns), 8)
    return tall, columns, steps, cdiv(width, columns * steps), cdiv(rows, tall)


def _pitch(shape: torch.Size, wanted: tuple[int, ...], strides: tuple[int, ...], width: int) -> int | None:
    """Return the distance between rows if only that differs from `wanted`, as in the gradient of a `cat`'s input."""
    axes = [(want, have) for length, want, have in zip(shape, wanted, strides, strict=True) if length > 1]
    pitch = next((have for want, have in axes if want == width), width)
    return pitch if all(have == (want if want < width else want // width * pitch) for want, have in axes) else None


@launch_cache
def _launch(
    shape: torch.Size,
    strides: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...] | None],
    numbers: tuple[int, float, int],
    dtype: torch.dtype,
    device: int,
    *absent: bool,
) -> tuple[Launch, tuple[int, int]] | None:
    """Return the launch and the shape of its sums, or None if the gradients must be copied first.

    `strides` are those of the result and of the two gradients.
    """
    (wanted, first, second), (row, slope, axis), count = strides, numbers, shape.numel()
    by = axis if axis >= 0 else min(1, len(shape) - 1)
    inner = channel_stride(shape, wanted, by)
    down = inner == 1
    width = shape[by] if down else inner
    pitch, twin_pitch = _pitch(shape, wanted, first, width), _pitch(shape, wanted, second or wanted, width)
    if pitch is None or twin_pitch is None:
        return None
    tall, columns, steps, across, bands = _tiling(count // width, width, down)
    v = vector_width(width | pitch | twin_pitch, 16 // dtype.itemsize)
    sizes = (count // width, width // v, pitch // v, twin_pitch // v, steps, across, row, slope)
    sums = (bands if down else across * (count // width // shape[by]), shape[by]) if axis >= 0 else (1, 0)
    return Launch(_backward, bands * across, *sizes, slope != 0, down, v, tall, columns), sums


def gate_gradient(back: BackwardPass) -> list[Tensor]:
    (grad, twin, codes, gate, slopes), out = back[:5], back.empty()
    strides = (out.stride(), grad.stride(), None if twin is None else twin.stride())
    absent = (codes is None, gate is None, slopes is None, back.splits)
    found = _launch(out.shape, strides, (back.row, back.slope, back.axis), grad.dtype, grad.get_device(), *absent)
    if found is None:
        twin = None if twin is None else laid_out_like(twin, out)
        return gate_gradient(back._replace(grad=laid_out_like(grad, out), twin=twin))
    sums, shared = grad.new_empty(found[1], dtype=torch.float32), torch.empty_like(out) if back.splits else None
    found[0](grad, twin, codes, gate, slopes, out, shared, sums if back.axis >= 0 else None)
    return [sums, out] if shared is None else [sums, out, shared]


def partial_sums(grad: Tensor, axis: int) -> Tensor:
    grad = dense(grad)
    found = _launch(grad.shape, (grad.stride(), grad.stride(), None), (0, 0.0, axis), grad.dtype, grad.get_device())
    assert found is not None
    sums = grad.new_empty(found[1], dtype=torch.float32)
    found[0](grad, None, None, None, None, None, None, sums)
    return sums
