"""`kernels.pointwise` on the GPU. Each list of steps gets its own kernel, written from the formulas."""

import linecache
from collections.abc import Sequence
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from ..pointwise import FORMULAS, Step
from .common import as_stored, cdiv, narrow, vector_width
from .launch import Kernel, Launch, launch_cache

_TILE, _COLUMNS = 4096, 512
_START = """
    width = runs * V
    tiles = (width + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < width)
    offsets = row * width + column
"""
_LOADS = {
    "whole": " + offsets, inside, other=0",
    "row": " + row, row < rows, other=1",
    "column": " + column, column < width, other=1",
    "single": "",
}


@triton.jit
def tanh(x):
    """Near 0, where the sigmoid would cancel, take the series."""
    return tl.where(tl.abs(x) < 0.05, x - x * x * x / 3, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def standardized(x, inside, width, eps):
    count = width.to(tl.float32)
    centred = tl.where(inside, x - tl.sum(tl.where(inside, x, 0.0), 1, keep_dims=True) / count, 0.0)
    return centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / count + eps)


@cache
def _kernel(steps: tuple[Step, ...], tensors: int, numbers: int) -> Kernel:
    lines, outputs = [], [f"out{index}" for index, step in enumerate(steps) if step.is_output]
    for kind, index in sorted({each for step in steps for each in step.operands if each[0] in _LOADS}):
        lines.append(f"{kind}{index} = tl.load(tensor{index}{_LOADS[kind]}).to(tl.float32)")
    for index, step in enumerate(steps):
        value = FORMULAS[step.formula].format(*(f"{kind}{position}" for kind, position in step.operands))
        dtype = str(step.dtype).replace("torch", "tl")
        lines.append(f"step{index} = as_stored({value}, {dtype})")
        if step.is_output:
            lines.append(f"tl.store(out{index} + offsets, narrow(step{index}, {dtype}), inside)")
    names = [*outputs, *(f"tensor{index}" for index in range(tensors)), "rows: tl.int64", "runs: tl.int64"]
    names += [
        *(f"number{index}" for index in range(numbers)),
        *(f"{each}: tl.constexpr" for each in ("V", "ROWS", "BLOCK")),
    ]
    source = f"def _chain({', '.join(names)}):{_START}" + "".join(f"    {line}\n" for line in lines)
    # Triton reads a kernel's source as a debugger would.
    file = f"<bitwright chain {_kernel.cache_info().misses}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    helpers = {"tl": tl, "as_stored": as_stored, "narrow": narrow, "tanh": tanh, "standardized": standardized}
    exec(compile(source, file, "exec"), scope := {"__name__": __name__, **helpers})
    return Kernel(scope["_chain"])


@launch_cache
def _launch(
    steps: tuple[Step, ...], rows: int, width: int, numbers: tuple[float, ...], device: object, *dtypes: object
) -> Launch:
    block, v = 1 << (width - 1).bit_length(), vector_width(width)
    if all(step.formula != "layer_norm" for step in steps):
        block = min(block, _COLUMNS if width % _COLUMNS == 0 else _COLUMNS // 2)
    tile_rows = max(_TILE // block, 1)
    programs = cdiv(rows, tile_rows) * cdiv(width, block)
    return Launch(
        _kernel(steps, len(dtypes), len(numbers)), programs, rows, width // v, *numbers, v, tile_rows, block, warps=8
    )


def fused_into(
    outputs: Sequence[Tensor], steps: tuple[Step, ...], tensors: Sequence[Tensor], numbers: tuple[float, ...]
) -> None:
    first = outputs[0]
    width = first.size(-1)
    _launch(steps, first.numel() // width, width, numbers, first.device, *[x.dtype for x in tensors])(
        *outputs, *tensors
    )
