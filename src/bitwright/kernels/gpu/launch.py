"""Launching Triton kernels with little Python. A training step is often limited by the host, not by the GPU."""

import inspect
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from ...torch_internals import current_device, current_stream, triton_launcher
from ..ladder import octave

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# For functions that turn shapes and types into a Launch. Bounded, since image sizes may never stop changing.
remembered = lru_cache(maxsize=4096)


class Kernel:
    """A Triton kernel whose parameters are pointers, then `tl.int64` sizes and floats, then `tl.constexpr` options."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        sizes = [each.name for each in parameters if each.annotation is triton.language.int64]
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
        """`varying` holds the kernel's first sizes, if those change from call to call."""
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


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def vector(count: int, most: int = 8) -> int:
    """The widest run of elements, a power of two up to `most`, that divides `count`."""
    return min(count & -count, most)


@cache
def octave_on(device: torch.device, steps: int) -> Tensor:
    """`ladder.octave`, with each entry lowered so that adding rung * 2^23 / steps gives it for any rung."""
    lowered = octave(steps) - np.arange(steps, dtype=np.int32) * ((1 << 23) // steps)
    # Made in another thread, which is in no inference mode, and whose memory is not that of a CUDA graph's pool.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: torch.from_numpy(lowered).to(device)).result()
