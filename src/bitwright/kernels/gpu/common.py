"""What the Triton kernels share: a launcher, and the helpers that are inlined into them.

The launcher runs little Python, since a training step is often limited by the host and not by the GPU.
"""

import inspect
import math
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...torch_internals import current_device, current_stream, triton_launcher

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_INTERPRETED = tl.constexpr(INTERPRETED)
HAS_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)
INFINITY = tl.constexpr(float("inf"))
# Adding this leaves a float's nearest integer in the low bits of the sum, at the cost of one addition.
ROUNDER, ROUNDER_BITS = tl.constexpr(12582912.0), tl.constexpr(0x4B400000)

# For functions that turn shapes and types into a Launch. Bounded, since image sizes may never stop changing.
launch_cache = lru_cache(maxsize=4096)


class Kernel:
    """A Triton kernel whose parameters are pointers, then `tl.int64` sizes and floats, then `tl.constexpr` options."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        sizes = [each.name for each in parameters if each.annotation is tl.int64]
        self.function = triton.jit(function, do_not_specialize=sizes)  # so that a new size compiles nothing


class Launch:
    """A kernel with everything fixed but its tensors' addresses. Their device and types must not change either.

    Triton works out on every call which compiled variant the arguments need. This does so once.
    """

    def __init__(self, kernel: Kernel, programs: int, *numbers: Any, warps: int = 4) -> None:
        self.function, self.programs, self.numbers, self.warps = kernel.function, programs, numbers, warps
        self.device = -1
        self.direct: Any = None

    def __call__(self, first: Tensor, *rest: Tensor | None, varying: tuple[int, ...] = ()) -> None:
        """Launch the kernel. `varying` holds its first sizes, if those change from call to call."""
        pointers = [first.data_ptr(), *[0 if x is None else x.data_ptr() for x in rest]]
        aligned = not math.gcd(*pointers) & 15
        if aligned and self.direct is not None and self.device == current_device():
            run, handles = self.direct
            run(self.programs, 1, 1, current_stream(self.device), *handles, *pointers, *varying, *self.numbers)
            return
        self.device = first.get_device()
        with torch.cuda.device(self.device):
            options = {"num_warps": self.warps, "enable_fp_fusion": False}  # products must round as they do in torch
            compiled = self.function[(self.programs,)](first, *rest, *varying, *self.numbers, **options)
        if aligned and not INTERPRETED:
            self.direct = triton_launcher(compiled)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def vector_width(count: int, limit: int = 8) -> int:
    """Return the largest power of two, up to `limit`, that divides `count`."""
    return min(count & -count, limit)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """Convert float32 to DTYPE, rounding to nearest even."""
    if _INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter's own conversion truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def as_stored(x, DTYPE: tl.constexpr):
    """Return the float32 that x would be after a store as DTYPE and a load."""
    return narrow(x, DTYPE).to(tl.float32)


@triton.jit
def gather(table, index):
    """Load `table[index]`, float32 or uint8. `tl.load` would pick its own layout, and go through shared memory."""
    if not HAS_PTX:
        values = tl.load(table + index)
    elif table.dtype.element_ty == tl.uint8:
        values = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=r,l", [table + index], tl.int32, True, 1)
    else:
        values = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=r,l", [table + index], tl.float32, True, 1)
    return values


@triton.jit
def where_flagged(flags, bits, value, other):
    """Return `tl.where(flags & bits != 0, value, other)` for int32 flags and float32 values.

    Triton 3.6's LLVM can gather such bit tests into one vector, and then mixes its elements up. Inline PTX hides them.
    """
    if HAS_PTX:
        text: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $1, 0; selp.f32 $0, $2, $3, p;}"
        result = tl.inline_asm_elementwise(text, "=r,r,r,r", [flags & bits, value, other], tl.float32, True, 1)
    else:
        result = tl.where(flags & bits != 0, value, other)
    return result


@triton.jit
def finite(x):
    return tl.where(tl.abs(x) < INFINITY, x, 0.0)


@triton.jit
def atomic_abs_max(pointer, size):
    """Raise the float32 at `pointer` to |size| atomically, by comparing bit patterns as integers."""
    tl.atomic_max(pointer.to(tl.pointer_type(tl.int32)), size.to(tl.int32, bitcast=True) & 0x7FFFFFFF, sem="relaxed")


@triton.jit
def row_block(runs, per_row, ROWS: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr):
    """Return this program's row, its offsets, and which of them are inside the row."""
    row = tl.program_id(0) // per_row.to(tl.int32) if ROWS else 0
    first = (tl.program_id(0) - row * per_row).to(tl.int64) * BLOCK
    left = tl.minimum(runs - first // V, BLOCK // V).to(tl.int32) * V
    return row, row * runs * V + first + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < left
