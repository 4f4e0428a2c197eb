"""Runs Numba's parallel loops on as many threads as torch uses."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

_GRAIN = 1 << 15  # fewer elements than this are not worth waking the other threads

_process = os.getpid()
_lock = threading.Lock()  # Numba's portable thread pool aborts on concurrent callers

# Numba's pool shares OpenMP with torch, and starting it resets torch's thread count.
_torch_threads = torch.get_num_threads()
_most_threads = numba.get_num_threads()
if torch.get_num_threads() != _torch_threads:
    torch.set_num_threads(_torch_threads)

# `fastmath` stays off: the kernels must round as torch does.
serial = numba.njit(nogil=True, cache=True, error_model="numpy")
inline = numba.njit(inline="always", error_model="numpy")
parallel = numba.njit(nogil=True, cache=True, error_model="numpy", parallel=True)


@serial
def zeroed_words(shape: Any) -> Any:
    """Inside a `parallel` kernel, `np.zeros` is a parallel loop too, and would wake the threads for a few numbers."""
    return np.zeros(shape, np.int32)


def spread(kernel: Callable[..., Any], elements: int, *args: Any) -> Any:
    """Call `kernel(parts, *args)`. A kernel must not enter its parallel loop when `parts` is 1."""
    parts = min(torch.get_num_threads(), _most_threads)
    if parts == 1 or elements < _GRAIN or os.getpid() != _process:  # OpenMP does not survive a fork
        return kernel(1, *args)
    with _lock:
        numba.set_num_threads(parts)
        return kernel(parts, *args)
