"""The gradients of 1x1 convolutions as matrix products, with the decoding and the masking inside them.

Tensors are channels-last and of a half type, so each is a matrix with a row for each pixel. Widths are passed in runs
of 8 channels, which tells the compiler that wide loads are safe. The forward has no such kernel: its epilogue is too
much arithmetic to hide behind a product.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..epilogue import BackwardPass
from .common import as_stored, cdiv, dot, gather, narrow
from .epilogue import gate_tile, row_pitch, tile_flags
from .launch import Kernel, Launch, launch_cache
from .sums import PROGRAMS, sum_parts


@Kernel
def _input_gradient(
    grad,
    weight,
    twin,
    codes,
    gate,
    slopes,
    out,
    shared,
    sums,
    pixels: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    twin_pitch: tl.int64,
    slope_row: tl.int64,
    slope,
    LEAKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """gate_gradient(grad @ weight + twin)"""
    dtype: tl.constexpr = grad.dtype.element_ty
    depth, width = outputs.to(tl.int32) * 8, inputs.to(tl.int32) * 8
    across = tl.cdiv(width, COLUMNS)
    band = tl.program_id(0) // across
    first, row, step = band.to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)
    column = ((tl.program_id(0) - band * across) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_row = row < tl.minimum(pixels - first, ROWS).to(tl.int32)
    offsets, inside = first * width + (row * width + column), is_row & (column < width)
    # These two loads are under way while the product runs.
    if twin is not None:
        other = tl.load(twin + (first + row) * (twin_pitch * 8) + column, inside, other=0.0)
    code = None
    if codes is not None:
        code = tl.load(codes + offsets, inside, other=0)
    grad += first * depth + (row * depth + step[None, :])
    weight += step[:, None] * width + column
    g = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        left = tl.load(grad, is_row & (start + step[None, :] < depth), other=0.0)
        g = dot(left, tl.load(weight, (start + step[:, None] < depth) & (column < width), other=0.0), g)
        grad += DEPTH
        weight += DEPTH * width
    g = as_stored(g, dtype)
    if twin is not None:
        g = as_stored(g + other.to(tl.float32), dtype)
    flags = None
    if gate is not None:
        flags = tile_flags(gate, first + row, column, pixels, inputs, 8)
    g = gate_tile(g, code, flags, slopes, out, shared, offsets, inside, slope_row, slope, LEAKS)
    if sums is not None:
        tl.store(sums + band.to(tl.int64) * width + column, tl.sum(g, 0)[None, :], column < width)


@launch_cache
def _input_launch(
    pixels: int, shape: torch.Size, pitch: int, row: int, slope: float, *variant: object
) -> tuple[Launch, int]:
    (outputs, inputs), tile = shape[:2], (128, 32, 32) if min(shape[:2]) <= 32 else (64, 64, 64)
    sizes, bands = (pixels, inputs // 8, outputs // 8, pitch // 8, row, slope, slope != 0), cdiv(pixels, tile[0])
    return Launch(_input_gradient, bands * cdiv(inputs, tile[1]), *sizes, *tile, stages=2), bands


def gated_input_gradient(grad: Tensor, weight: Tensor, back: BackwardPass) -> list[Tensor] | None:
    (_, twin, codes, gate, slopes), out, pixels = back[:5], back.empty(), grad.numel() // grad.shape[1]
    pitch = 0 if twin is None else row_pitch(out.shape, out.stride(), twin.stride(), out.shape[1])
    if pitch is None or pitch % 8 or not out.is_contiguous(memory_format=torch.channels_last):
        return None
    absent = twin is None, codes is None, gate is None, slopes is None, back.splits, back.axis
    launch, bands = _input_launch(pixels, weight.shape, pitch, back.row, back.slope, grad.device, grad.dtype, *absent)
    sums = grad.new_empty((bands, weight.shape[1]) if back.axis >= 0 else (1, 0), dtype=torch.float32)
    shared = torch.empty_like(out) if back.splits else None
    launch(grad, weight, twin, codes, gate, slopes, out, shared, sums if back.axis >= 0 else None)
    return [sums, out] if shared is None else [sums, out, shared]


@Kernel
def _weight_gradient(
    parts,
    grad,
    codes,
    tables,
    pixels: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    share: tl.int64,
    table_row: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """grad.T @ tables[table_row][codes], as a partial sum over each `share` of the pixels."""
    height, width = outputs.to(tl.int32) * 8, inputs.to(tl.int32) * 8
    across = tl.cdiv(width, COLUMNS)
    tiles = across * tl.cdiv(height, ROWS)
    part, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    row, column = tile // across * ROWS + tl.arange(0, ROWS), tile % across * COLUMNS + tl.arange(0, COLUMNS)
    first, step = part * share, tl.arange(0, DEPTH)[:, None]
    count = tl.minimum(pixels - first, share).to(tl.int32)
    grad += first * height + (step * height + row[None, :])
    codes += first * width + (step * width + column[None, :])
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, count, DEPTH):
        g = tl.load(grad, (start + step < count) & (row[None, :] < height), other=0.0)
        code = tl.load(codes, (start + step < count) & (column[None, :] < width), other=0).to(tl.int32)
        total = dot(tl.trans(g), narrow(gather(tables + table_row * 256, code), g.dtype), total)
        grad += DEPTH * height
        codes += DEPTH * width
    inside = (row[:, None] < height) & (column[None, :] < width)
    tl.store(parts + part.to(tl.int64) * height * width + (row[:, None] * width + column[None, :]), total, inside)


@launch_cache
def _weight_launch(pixels: int, inputs: int, outputs: int, row: int, *variant: object) -> tuple[Launch, int]:
    rows, columns = (64 if width <= 64 else 128 for width in (outputs, inputs))
    tiles, depth = cdiv(outputs, rows) * cdiv(inputs, columns), 128 if rows == columns == 64 else 64
    share = cdiv(cdiv(pixels, max(PROGRAMS // tiles, 1)), depth) * depth
    parts, sizes = cdiv(pixels, share), (pixels, inputs // 8, outputs // 8, share, row, rows, columns, depth)
    return Launch(_weight_gradient, parts * tiles, *sizes, warps=8 if rows == columns == 128 else 4), parts


def weight_gradient(grad: Tensor, codes: Tensor, tables: Tensor, row: int) -> Tensor:
    inputs, outputs = codes.shape[1], grad.shape[1]
    launch, count = _weight_launch(grad.numel() // outputs, inputs, outputs, row, grad.device, grad.dtype)
    parts = grad.new_empty((count, outputs * inputs), dtype=torch.float32)
    launch(parts, grad, codes, tables)
    return sum_parts(parts).view(outputs, inputs, 1, 1)
