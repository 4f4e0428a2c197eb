"""Launching Triton kernels with little Python. A training step is often limited by the host, not by the GPU."""

import inspect
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from ...torch_internals import current_device, current_stream
from ..ladder import octave

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class Kernel:
    """A Triton kernel whose parameters are pointers, then `tl.int64` sizes and floats, then `tl.constexpr` options.

    Triton works out on every call which compiled variant the arguments need. Here sizes never select a variant, so
    types, alignment and options are the whole key, and a variant is launched directly once it is known.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        sizes = [each.name for each in parameters if each.annotation is triton.language.int64]
        self.function = triton.jit(function, do_not_specialize=sizes)
        self.variants: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self, programs: int, tensors: tuple[Tensor | None, ...], sizes: tuple[float, ...], options: tuple[Any, ...], warps: int = 4
    ) -> None:
        """`tensors[0]` decides the device."""
        if INTERPRETED:
            self.function[(programs,)](*tensors, *sizes, *options)
            return
        device = tensors[0].get_device()  # type: ignore[union-attr]
        if device != current_device():
            with torch.cuda.device(device):
                self(programs, tensors, sizes, options, warps)
            return
        pointers = [None if x is None else x.data_ptr() for x in tensors]
        key = (device, options, warps, *[x if x is None else x.dtype for x in tensors], *[p and p & 15 for p in pointers])
        variant = self.variants.get(key)
        if variant is None:
            self.variants[key] = self.function[(programs,)](*tensors, *sizes, *options, num_warps=warps, enable_fp_fusion=False)
        else:
            variant[(programs, 1, 1)](*pointers, *sizes, *options, stream=current_stream(device))


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def vector(count: int, most: int = 8) -> int:
    """The widest run of elements, a power of two up to `most`, that divides `count`."""
    return min(count & -count, most)


@cache
def octave_on(device: torch.device, steps: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(octave(steps)).to(device)
