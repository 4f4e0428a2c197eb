"""The fused epilogue on the GPU. `kernels.epilogue` states what it computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import epilogue
from ..epilogue import BackwardPass, EpilogueArgs
from ..strides import channel_stride, dense, laid_out_like
from .affine import affine_quantize, load_qparams
from .common import (
    INFINITY,
    as_stored,
    atomic_abs_max,
    cdiv,
    finite,
    gather,
    narrow,
    row_block,
    vector_width,
    where_flagged,
)
from .gfpq import BLOCKED, FLUSHED, TILES, nearest, octave_on, signed_code, signed_level
from .launch import INTERPRETED, Kernel, Launch, launch_cache

STOPPED, SUMMAND_CLIPPED = tl.constexpr(epilogue.STOPPED), tl.constexpr(epilogue.SUMMAND_CLIPPED)
# Elements that a program takes, by their size. The interpreter pays for each program, not each element.
BLOCKS = {2: 1 << 15, 4: 1 << 14} if INTERPRETED else {2: 2048, 4: 512}
LOOKUP_BLOCK = 1 << 15 if INTERPRETED else 1024
NO_ACTIVATION, RELU, CAPPED, LEAKY = (tl.constexpr(each) for each in range(4))

# Elements of a tile, and about how many programs share a large tensor.
BLOCK, PROGRAMS = (1 << 13, 2) if INTERPRETED else (2048, 8192)


@triton.jit
def _exceeds_amax(amax, x, SIGNED: tl.constexpr):
    """Return which values lie outside the pair at `amax`. Few blocks have any, so the rest skip the atomics."""
    beyond = x > tl.load(amax + 1)
    if SIGNED:
        beyond |= x < -tl.load(amax)
    return beyond


@triton.jit
def _any(flags):
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def update_amax(amax, lows, highs):
    atomic_abs_max(amax, tl.minimum(tl.min(lows), 0.0))
    atomic_abs_max(amax + 1, tl.maximum(tl.max(highs), 0.0))


@triton.jit
def _update_amax(amax, x):
    update_amax(amax, finite(x), finite(x))


@Kernel
def _observe(source, amax, row: tl.int64, runs: tl.int64, V: tl.constexpr, BLOCK: tl.constexpr):
    _, offsets, inside = row_block(runs, 0, False, V, BLOCK)
    x = tl.load(source + offsets, inside, other=0.0).to(tl.float32)
    if _any(_exceeds_amax(amax + 2 * row, x, True)):
        _update_amax(amax + 2 * row, x)


@launch_cache
def _observe_launch(count: int, row: int, device: torch.device, dtype: torch.dtype) -> Launch:
    v, block = vector_width(count), 4 * TILES[4][0]
    return Launch(_observe, cdiv(count, block), row, count // v, v, block)


def observe(amax: Tensor, row: int, x: Tensor) -> None:
    _observe_launch(x.numel(), row, x.device, x.dtype)(x, amax)


@Kernel
def _forward(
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
    sum_row: tl.int64,
    out_row: tl.int64,
    table_row: tl.int64,
    slope,
    ceiling,
    ACTIVATION: tl.constexpr,
    ROUNDS: tl.constexpr,
    MEASURES_OUT: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Process runs of V elements. A run has V consecutive channels or else one, so one division finds its channel."""
    dtype: tl.constexpr = source.dtype.element_ty
    coarse: tl.constexpr = dtype != tl.float32
    first = tl.program_id(0).to(tl.int64) * (BLOCK // V)
    local = tl.arange(0, BLOCK // V)[:, None]
    lane = tl.arange(0, V)[None, :]
    offsets = first * V + (local * V + lane)
    left = tl.minimum(runs - first, BLOCK // V).to(tl.int32)
    inside = local < left
    t = tl.load(source + offsets, inside, other=0.0).to(tl.float32)
    if residual is not None:
        other = tl.load(residual + offsets, inside, other=0.0).to(tl.float32)
    if bias is not None:
        run = first.to(tl.uint32) + local.to(tl.uint32)
        if CHANNELS_LAST:
            channel = (run % channels.to(tl.uint32)).to(tl.int32) * V + lane
        else:
            channel = (run // inner.to(tl.uint32) % channels.to(tl.uint32)).to(tl.int32)
        t = as_stored(t + tl.load(bias + channel, inside, other=0.0), dtype)
    affine: tl.constexpr = qparams.dtype.element_ty == tl.float32
    rectifies: tl.constexpr = ACTIVATION != NO_ACTIVATION and ACTIVATION != LEAKY
    flags = tl.zeros(t.shape, tl.int32)
    if residual is not None:
        summand = t
        if affine:
            t, _, clipped = affine_quantize(t, load_qparams(qparams + 4 * sum_row))
            flags = tl.where(clipped, SUMMAND_CLIPPED, 0)
        else:
            level, _, kept = nearest(t, tl.load(qparams + sum_row), octave, 16, 127, coarse, True)
            t = signed_level(t, level, kept)
        t = as_stored(as_stored(t, dtype) + other, dtype)
    stopped = t <= 0 if ACTIVATION != NO_ACTIVATION else tl.zeros(t.shape, tl.int1)
    if ACTIVATION != NO_ACTIVATION:
        t = tl.where(stopped, 0.0 if rectifies else as_stored(t * slope, dtype), t)
    if ACTIVATION == CAPPED:
        stopped |= t >= ceiling
        t = tl.where(t >= ceiling, ceiling, t)
    result = t
    if ROUNDS:
        if affine:
            result, code, clipped = affine_quantize(t, load_qparams(qparams + 4 * out_row))
            stopped |= clipped
        else:
            z = tl.load(qparams + out_row)
            level, exponent, kept = nearest(t, z, octave, 16, 127, coarse, not rectifies)
            if rectifies:
                code = tl.where(kept, exponent - z, tl.where(stopped, BLOCKED, FLUSHED))
                result = tl.where(t < INFINITY, tl.where(kept, level, 0.0), t)
            else:
                code = signed_code(t, exponent - z, kept, 0x80)
                result = signed_level(t, level, kept)
        if tables is not None:
            result = tl.where(tl.abs(t) < INFINITY, tl.load(tables + table_row * 256 + code), t)
        if codes is not None:
            tl.store(codes + offsets, code, inside)
    tl.store(out + offsets, narrow(result, dtype), inside)
    if gate is not None:
        flags = tl.reshape(flags | tl.where(stopped, STOPPED, 0), (BLOCK // 4, 4))
        byte = tl.arange(0, BLOCK // 4)
        packed = tl.sum(flags << 2 * tl.arange(0, 4)[None, :], 1)
        tl.store(gate + tl.program_id(0).to(tl.int64) * (BLOCK // 4) + byte, packed, 4 * byte < left * V)
    if observed is not None:
        beyond = inside & False
        if residual is not None:
            beyond |= _exceeds_amax(observed + 2 * sum_row, summand, True)
        if MEASURES_OUT:
            beyond |= _exceeds_amax(observed + 2 * out_row, t, not rectifies)
        if _any(beyond):
            if residual is not None:
                _update_amax(observed + 2 * sum_row, summand)
            if MEASURES_OUT:
                _update_amax(observed + 2 * out_row, t)


@launch_cache
def _forward_launch(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    numbers: tuple[int, int, int, int, bool, float | None, float | None],
    *variant: object,
) -> tuple[Launch, Tensor] | None:
    axis, count, block = numbers[0], shape.numel(), BLOCKS[dtype.itemsize]
    channels, inner = (1, count) if axis < 0 else (shape[axis], channel_stride(shape, strides, axis))
    v = vector_width(channels if inner == 1 else inner, 16 // dtype.itemsize)
    if count // v >= 1 << 32:
        return None
    sizes = count // v, channels // v if inner == 1 else channels, inner // v
    launch = Launch(_forward, cdiv(count, block), *sizes, *epilogue_options(dtype, *numbers[1:]), inner == 1, v, block)
    return launch, octave_on(device, 16)


def epilogue_options(
    dtype: torch.dtype,
    sum_row: int,
    out_row: int,
    table_row: int,
    measure_out: bool,
    slope: float | None,
    ceiling: float | None,
) -> tuple[object, ...]:
    """Turn the last fields of `EpilogueArgs` into the kernel's arguments."""
    activation = NO_ACTIVATION if slope is None else LEAKY if slope else RELU if ceiling is None else CAPPED
    bounds = slope or 0.0, float(torch.tensor(ceiling or 0.0, dtype=dtype, device="cpu"))
    return sum_row, out_row, table_row, *bounds, activation.value, out_row >= 0, out_row >= 0 and measure_out


def plain_epilogue_into(args: EpilogueArgs) -> bool:
    """Run the epilogue, or return False if the tensor is too large for this kernel."""
    out, codes, gate, observed, source, bias, residual, qparams, tables, axis = args[:10]
    if residual is None and (args.out_row < 0 or not args.measure_out):
        observed = None
    numbers = (-1 if bias is None else axis, *args[10:])
    absent = (codes is None, gate is None, observed is None, residual is None, tables is None)
    found = _forward_launch(source.shape, source.stride(), source.dtype, source.device, numbers, qparams.dtype, *absent)
    if found is not None:
        found[0](out, codes, gate, observed, source, bias, residual, qparams, tables, found[1])
    return found is not None


@Kernel
def _lookup(out, codes, tables, row: tl.int64, runs: tl.int64, V: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * (BLOCK // V)
    local = tl.arange(0, BLOCK // V)[:, None]
    offsets = first * V + (local * V + tl.arange(0, V)[None, :])
    inside = local < tl.minimum(runs - first, BLOCK // V).to(tl.int32)
    code = tl.load(codes + offsets, inside, other=0).to(tl.int32)
    tl.store(out + offsets, narrow(tl.load(tables + row * 256 + code), out.dtype.element_ty), inside)


@launch_cache
def _lookup_launch(count: int, row: int, dtype: torch.dtype, device: int) -> Launch:
    v = vector_width(count, 16 // dtype.itemsize)
    return Launch(_lookup, cdiv(count, LOOKUP_BLOCK), row, count // v, v, LOOKUP_BLOCK, warps=2)


def lookup_into(out: Tensor, codes: Tensor, tables: Tensor, row: int) -> None:
    _lookup_launch(out.numel(), row, out.dtype, out.get_device())(out, codes, tables)


@triton.jit
def tile_flags(gate, r, c, rows, width, V: tl.constexpr):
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


@triton.jit
def gate_tile(g, code, flags, slopes, out, shared, offsets, inside, slope_row, slope, LEAKS: tl.constexpr):
    """Mask or scale a tile of a gradient by its codes and flags, either of which may be None. Store and return it."""
    dtype: tl.constexpr = out.dtype.element_ty
    if code is not None:
        if slopes is not None:
            g = g * gather(slopes + slope_row * 256, code.to(tl.int32))
        else:
            g = tl.where(code.to(tl.int32) == BLOCKED, g * slope if LEAKS else 0.0, g)
    if flags is not None:
        g = where_flagged(flags, STOPPED, g * slope if LEAKS else tl.zeros_like(g), g)
        if shared is not None:
            tl.store(shared + offsets, narrow(g, dtype), inside)
            g = where_flagged(flags, SUMMAND_CLIPPED, tl.zeros_like(g), g)
    stored = narrow(g, dtype)
    tl.store(out + offsets, stored, inside)
    return stored.to(tl.float32)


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
            code = None
            if codes is not None:
                code = tl.load(codes + offsets, inside, other=0)
            flags = None
            if gate is not None:
                flags = tile_flags(gate, r, c, rows, width, V)
            g = gate_tile(g, code, flags, slopes, out, shared, offsets, inside, slope_row, slope, LEAKS)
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


def row_pitch(shape: torch.Size, wanted: tuple[int, ...], strides: tuple[int, ...], width: int) -> int | None:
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
    pitch, twin_pitch = row_pitch(shape, wanted, first, width), row_pitch(shape, wanted, second or wanted, width)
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
