"""What the Numba kernels share: their decorators, and running them on as many threads as torch uses."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ..epilogue import PER_BYTE
from ..strides import rows
from .cache import cached

TILE = 2048  # elements that stay in cache
NO_FLOATS, NO_BYTES = np.empty(0, np.float32), np.empty(0, np.uint8)  # Numba would compile again for a None
_GRAIN = 1 << 15  # fewer elements than this are not worth waking the other threads

_process = os.getpid()
_lock = threading.Lock()  # Numba's portable thread pool aborts on concurrent callers

# Numba's pool shares OpenMP with torch, and starting it resets torch's thread count.
_torch_threads = torch.get_num_threads()
_max_threads = numba.get_num_threads()
if torch.get_num_threads() != _torch_threads:
    torch.set_num_threads(_torch_threads)

# `fastmath` stays off: the kernels must round as torch does.
inline = numba.njit(inline="always", error_model="numpy")


def serial(function: Callable[..., Any]) -> Any:
    return cached(numba.njit(function, nogil=True, error_model="numpy"))


def parallel(function: Callable[..., Any]) -> Any:
    return cached(numba.njit(function, nogil=True, error_model="numpy", parallel=True))


@serial
def zeroed_words(shape: Any) -> Any:
    """Return int32 zeros. In a `parallel` kernel `np.zeros` is a parallel loop, and would wake the threads for them."""
    return np.zeros(shape, np.int32)


def run_parallel(kernel: Callable[..., Any], elements: int, *args: Any) -> Any:
    """Call `kernel(parts, *args)`. A kernel must not enter its parallel loop when `parts` is 1."""
    parts = min(torch.get_num_threads(), _max_threads)
    if parts == 1 or elements < _GRAIN or os.getpid() != _process:  # OpenMP does not survive a fork
        return kernel(1, *args)
    with _lock:
        numba.set_num_threads(parts)
        return kernel(parts, *args)


@inline
def part_start(count: int, part: int, parts: int) -> int:
    """Return the first element of a thread's part. No two parts share a byte of a gate."""
    return count if part == parts else count * part // parts // PER_BYTE * PER_BYTE


def flat(x: Tensor | None, absent: Any = None) -> Any:
    """View a dense tensor's memory as a flat array. Return `absent` for None."""
    return absent if x is None else rows(x).numpy()[0]
