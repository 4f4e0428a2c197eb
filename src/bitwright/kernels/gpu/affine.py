"""`kernels.affine` on the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import affine
from .common import INFINITY, ROUNDER, cdiv, finite, gather, narrow, vector_width
from .launch import INTERPRETED, Kernel, Launch, launch_cache

MIN_SCALE, ZERO_RANGE_SCALE = tl.constexpr(affine.MIN_SCALE), tl.constexpr(affine.ZERO_RANGE_SCALE)
MIN_SYMMETRIC_SCALE = tl.constexpr(affine.MIN_SYMMETRIC_SCALE)
# Elements of a program, by their size. The interpreter pays for each program, not each element.
BLOCKS = {2: 1 << 14, 4: 1 << 14} if INTERPRETED else {2: 2048, 4: 1024}


@triton.jit
def load_qparams(qparams):
    return tl.load(qparams), tl.load(qparams + 1), tl.load(qparams + 2), tl.load(qparams + 3)


@triton.jit
def gather_qparams(qparams, rows):
    return (
        gather(qparams, 4 * rows),
        gather(qparams, 4 * rows + 1),
        gather(qparams, 4 * rows + 2),
        gather(qparams, 4 * rows + 3),
    )


@triton.jit
def affine_quantize(x, qparams):
    """Return the level, the code, and whether x was clipped, for float32 x and loaded qparams."""
    scale, inverse, qmin, qmax = qparams
    nearest = x * inverse + ROUNDER - ROUNDER
    steps = tl.minimum(tl.maximum(tl.where(nearest == nearest, nearest, 0.0), qmin), qmax)
    code = (steps + (ROUNDER - qmin)).to(tl.int32, bitcast=True) & 0xFF
    is_finite = tl.abs(x) < INFINITY
    return tl.where(is_finite, steps * scale, x), code, is_finite & (steps != nearest)


@Kernel
def _affine(
    out,
    passes,
    source,
    qparams,
    runs: tl.int64,
    width: tl.int64,
    ROW_BITS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Round, encode or decode `runs` runs of V elements. A row is `width` runs, and a block can span many rows."""
    first = tl.program_id(0).to(tl.int64) * (BLOCK // V)
    local = tl.minimum(tl.arange(0, BLOCK // V)[:, None], tl.minimum(runs - first, BLOCK // V).to(tl.int32) - 1)
    inside = tl.arange(0, BLOCK // V)[:, None] == local
    offsets = first * V + (tl.arange(0, BLOCK // V)[:, None] * V + tl.arange(0, V)[None, :])
    x = tl.load(source + offsets, inside, other=0)
    if ROW_BITS == 0:
        loaded = load_qparams(qparams)
    else:
        kind: tl.constexpr = tl.uint32 if ROW_BITS == 32 else tl.uint64
        loaded = gather_qparams(qparams, ((first.to(kind) + local.to(kind)) // width.to(kind)).to(tl.int64))
    if x.dtype == tl.uint8:
        tl.store(out + offsets, narrow((x.to(tl.float32) + loaded[2]) * loaded[0], out.dtype.element_ty), inside)
    else:
        level, code, clipped = affine_quantize(x.to(tl.float32), loaded)
        if out.dtype.element_ty == tl.uint8:
            tl.store(out + offsets, code, inside)
        else:
            tl.store(out + offsets, narrow(level, out.dtype.element_ty), inside)
        if passes is not None:
            tl.store(passes + offsets, tl.where(clipped, 0, 1), inside)


@launch_cache
def _affine_launch(count: int, rows: int, source: torch.dtype, out: torch.dtype, *variant: object) -> Launch:
    size = max(source.itemsize, out.itemsize)
    v = vector_width(count // rows, 16 // size)
    row_bits = 0 if rows == 1 else 32 if count // v < 1 << 32 else 64  # of the division that finds a row
    return Launch(_affine, cdiv(count, BLOCKS[size]), count // v, count // rows // v, row_bits, v, BLOCKS[size])


def affine_into(out: Tensor, passes: Tensor | None, x: Tensor, qparams: Tensor) -> None:
    launch = _affine_launch(x.numel(), qparams.numel() // 4, x.dtype, out.dtype, x.get_device(), passes is None)
    launch(out, None if passes is None else passes.view(torch.uint8), x, qparams)


@Kernel
def _qparams(out, low, high, count: tl.int64, TOP: tl.constexpr, SYMMETRIC: tl.constexpr):
    index = tl.program_id(0) * 128 + tl.arange(0, 128)
    exists = index < count
    below = tl.maximum(-finite(_as_double(tl.load(low + index, exists, other=0))), 0.0)
    above = tl.maximum(finite(_as_double(tl.load(high + index, exists, other=0))), 0.0)
    scale = ((tl.maximum(below, above) if SYMMETRIC else below + above) / TOP).to(tl.float32)
    if SYMMETRIC:
        qmin = tl.full((128,), -TOP, tl.float32)
    else:
        whole = tl.full((128,), 2.0**52, tl.float64)  # adding it rounds to even
        zero = below / tl.where(scale > 0, scale, 1.0).to(tl.float64) + whole - whole
        qmin = -tl.minimum(zero.to(tl.float32), TOP)
    floor: tl.constexpr = MIN_SYMMETRIC_SCALE if SYMMETRIC or TOP > 255 else MIN_SCALE
    scale = tl.where(scale > 0, tl.maximum(scale, floor), ZERO_RANGE_SCALE)
    tl.store(out + 4 * index, scale, exists)
    tl.store(out + 4 * index + 1, tl.math.div_rn(tl.full((128,), 1, tl.float32), scale), exists)
    tl.store(out + 4 * index + 2, qmin, exists)
    tl.store(out + 4 * index + 3, -qmin if SYMMETRIC else qmin + TOP, exists)


@triton.jit
def _as_double(x):
    return x if x.dtype == tl.float64 else x.to(tl.float32).to(tl.float64)


@launch_cache
def _qparams_launch(count: int, top: int, symmetric: bool, *variant: object) -> Launch:
    return Launch(_qparams, cdiv(count, 128), count, top, symmetric)


def affine_qparams_into(out: Tensor, low: Tensor, high: Tensor, top: int, symmetric: bool) -> None:
    _qparams_launch(low.numel(), top, symmetric, low.dtype, low.get_device())(out, low, high)
