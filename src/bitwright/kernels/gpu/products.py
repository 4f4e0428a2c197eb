"""1x1 convolutions as matrix products, with our passes inside them. `kernels.products` states what they compute.

Tensors are channels-last and of a half type, so each is a matrix with a row for each pixel. Widths are passed in runs
of 8 channels, which tells the compiler that wide loads are safe.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..epilogue import BackwardPass
from .common import as_stored, cdiv, dot, gather, narrow
from .epilogue import gate_tile, row_pitch, tile_flags
from .launch import Kernel, Launch, launch_cache
from .sums import sum_parts


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # of one step of the sum
    warps: int
    stages: int


@triton.jit
def _place(pixels, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return this program's band of rows, that band's first row, and the tile's rows within it and columns."""
    across = tl.cdiv(width.to(tl.int32) * 8, COLUMNS)
    band = tl.program_id(0) // across
    column = (tl.program_id(0) - band * across) * COLUMNS + tl.arange(0, COLUMNS)
    return band, band.to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None], column[None, :]


@triton.jit
def _product(a, b, row, is_row, column, depth, width, TRANSPOSED: tl.constexpr, DEPTH: tl.constexpr):
    """Return a tile of a @ b, or of a @ b.T, rounded to their type."""
    dtype: tl.constexpr = a.dtype.element_ty
    step = tl.arange(0, DEPTH)
    a += row * depth + step[None, :]
    b += column * depth + step[:, None] if TRANSPOSED else step[:, None] * width + column
    total = tl.zeros((row.shape[0], column.shape[1]), tl.float32)
    for start in range(0, depth, DEPTH):
        left = tl.load(a, is_row & (start + step[None, :] < depth), other=0.0)
        right = tl.load(b, (start + step[:, None] < depth) & (column < width), other=0.0)
        total = dot(left, right, total)
        a += DEPTH
        b += DEPTH if TRANSPOSED else DEPTH * width
    return narrow(total, dtype)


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
    depth, width = outputs.to(tl.int32) * 8, inputs.to(tl.int32) * 8
    band, first, row, column = _place(pixels, inputs, ROWS, COLUMNS)
    is_row = row < tl.minimum(pixels - first, ROWS).to(tl.int32)
    offsets, inside = first * width + (row * width + column), is_row & (column < width)
    if twin is not None:
        other = tl.load(twin + (first + row) * (twin_pitch * 8) + column, inside, other=0.0)
    code = None
    if codes is not None:
        code = tl.load(codes + offsets, inside, other=0)
    g = _product(grad + first * depth, weight, row, is_row, column, depth, width, False, DEPTH).to(tl.float32)
    if twin is not None:
        g = as_stored(g + other.to(tl.float32), grad.dtype.element_ty)
    flags = None
    if gate is not None:
        flags = tile_flags(gate, first + row, column, pixels, inputs, 8)
    g = gate_tile(g, code, flags, slopes, out, shared, offsets, inside, slope_row, slope, LEAKS)
    if sums is not None:
        tl.store(sums + band.to(tl.int64) * width + column, tl.sum(g, 0)[None, :], column < width)


@launch_cache
def _input_launch(
    pixels: int, shape: torch.Size, pitch: int, row: int, slope: float, tile: Tile, *variant: object
) -> Launch:
    sizes = pixels, shape[1] // 8, shape[0] // 8, pitch // 8, row, slope, slope != 0
    programs = cdiv(pixels, tile.rows) * cdiv(shape[1], tile.columns)
    return Launch(_input_gradient, programs, *sizes, *tile[:3], warps=tile.warps, stages=tile.stages)


def gated_input_gradient(
    grad: Tensor, weight: Tensor, back: BackwardPass, tile: Tile | None = None
) -> list[Tensor] | None:
    (_, twin, codes, gate, slopes), out, pixels = back[:5], back.empty(), grad.numel() // grad.shape[1]
    pitch = 0 if twin is None else row_pitch(out.shape, out.stride(), twin.stride(), out.shape[1])
    if pitch is None or pitch % 8 or not out.is_contiguous(memory_format=torch.channels_last):
        return None
    tile = (
        tile or Tile(128, 32, 32, 4, 2)
        if weight.shape[1] <= 32
        else tile or Tile(64, 128, 64, 4, 2)
        if weight.shape[1] >= 256
        else tile or Tile(64, 64, 64, 4, 2)
    )
    shape = (cdiv(pixels, tile.rows), weight.shape[1]) if back.axis >= 0 else (1, 0)
    sums, shared = grad.new_empty(shape, dtype=torch.float32), torch.empty_like(out) if back.splits else None
    tensors = twin, codes, gate, slopes, out, shared, sums if back.axis >= 0 else None
    variant = grad.device, grad.dtype, *[each is None for each in tensors]
    _input_launch(pixels, weight.shape, pitch, back.row, back.slope, tile, *variant)(grad, weight, *tensors)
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
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """grad.T @ tables[table_row][codes], as a partial sum over each `share` of the pixels."""
    dtype: tl.constexpr = grad.dtype.element_ty
    height, width = outputs.to(tl.int32) * 8, inputs.to(tl.int32) * 8
    across = tl.cdiv(width, COLUMNS)
    tiles = across * tl.cdiv(height, ROWS)
    part, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    row, column = tile // across * ROWS + tl.arange(0, ROWS), tile % across * COLUMNS + tl.arange(0, COLUMNS)
    first, step = part * share, tl.arange(0, DEPTH)[:, None]
    count = tl.minimum(pixels - first, share).to(tl.int32)
    grad += first * height + (step * height + row[None, :])
    codes += first * width + (step * width + column[None, :])
    total = tl.zeros((COLUMNS, ROWS) if MODE & 1 else (ROWS, COLUMNS), tl.float32)
    z = tl.load(tables + table_row * 256)
    for start in range(0, count, DEPTH):
        g = tl.load(grad, (start + step < count) & (row[None, :] < height), other=0.0)
        code = tl.load(codes, (start + step < count) & (column[None, :] < width), other=0).to(tl.int32)
        if MODE & 2:
            x = tl.exp2(tl.fma(((code & 127) | 0x4B000000).to(tl.float32, bitcast=True), 0.0625, -524288.0)) * z
            x = narrow(tl.where(code == 128, 0.0, tl.where(code > 128, -x, x)), dtype)
        else:
            x = narrow(gather(tables + table_row * 256, code), dtype)
        if MODE & 1:
            total = dot(tl.trans(x), g, total)
        else:
            total = dot(tl.trans(g), x, total)
        grad += DEPTH * height
        codes += DEPTH * width
    if MODE & 1:
        total = tl.trans(total)
    inside = (row[:, None] < height) & (column[None, :] < width)
    tl.store(parts + part.to(tl.int64) * height * width + (row[:, None] * width + column[None, :]), total, inside)


@launch_cache
def _weight_launch(
    pixels: int, inputs: int, outputs: int, row: int, tile: Tile, mode: int, programs: int, *variant: object
) -> tuple[Launch, int]:
    tiles = cdiv(outputs, tile.rows) * cdiv(inputs, tile.columns)
    share = cdiv(cdiv(pixels, max(programs // tiles, 1)), tile.depth) * tile.depth
    parts, sizes = cdiv(pixels, share), (pixels, inputs // 8, outputs // 8, share, row)
    return Launch(_weight_gradient, parts * tiles, *sizes, mode, *tile[:3], warps=tile.warps, stages=tile.stages), parts


def weight_gradient(
    grad: Tensor, codes: Tensor, tables: Tensor, row: int, tile: Tile | None = None, mode: int = 0, programs: int = 264
) -> Tensor:
    inputs, outputs = codes.shape[1], grad.shape[1]
    tile = tile or (
        Tile(64, 128 if inputs > 64 else 64, 64, 4, 3)
        if outputs <= 64
        else Tile(128, 64, 64, 4, 3)
        if inputs <= 64
        else Tile(128, 128, 64, 8, 3)
    )
    pixels = grad.numel() // outputs
    launch, count = _weight_launch(pixels, inputs, outputs, row, tile, mode, programs, grad.device, grad.dtype)
    parts = grad.new_empty((count, outputs * inputs), dtype=torch.float32)
    launch(parts, grad, codes, tables)
    return sum_parts(parts).view(outputs, inputs, 1, 1)
