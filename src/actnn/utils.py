"""Helpers that ActNN's scripts use to measure and manage their memory."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_UNCACHED = "PYTORCH_NO_CUDA_MEMORY_CACHING"


def swap_to_cpu(tensor: Tensor) -> Tensor:
    """Return a copy on the host. A GPU's goes to pinned memory, and is complete when its stream has caught up."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)


def empty_cache(ratio: float | None) -> None:
    """Give CUDA's cached memory back, if less than this share of what is reserved is in use."""
    if ratio and torch.cuda.is_initialized() and torch.cuda.memory_allocated() < ratio * torch.cuda.memory_reserved():
        torch.cuda.empty_cache()


def disable_cache_allocator() -> None:
    """Make each CUDA tensor take its memory from the driver, in this process and in those that it starts."""
    _switch_caching(False)
    os.environ[_UNCACHED] = "1"


def enable_cache_allocator() -> None:
    os.environ.pop(_UNCACHED, None)
    _switch_caching(True)


def _switch_caching(enabled: bool) -> None:
    if torch.cuda.is_available():
        torch.empty(1, device="cuda")  # torch reads the variable at its first allocation, and would keep to it for good
        torch.cuda.memory.caching_allocator_enable(enabled)


def get_memory_usage(print_info: bool = False) -> int:
    """Bytes allocated on the current GPU; 0 without one."""
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    if print_info:
        print(f"allocated: {allocated / 2**20:.2f} MB\nreserved:  {reserved / 2**20:.2f} MB", flush=True)
    return allocated


def compute_tensor_bytes(tensors: Tensor | Sequence[Tensor]) -> int:
    return tensors.nbytes if isinstance(tensors, Tensor) else sum(x.nbytes for x in tensors)


class GlobalExpRecorder:
    def __init__(self) -> None:
        self.val_dict: dict[str, Any] = {}

    def record(self, key: str, value: Any, float_round: int = 6) -> None:
        plain = value.tolist() if isinstance(value, Tensor | np.generic | np.ndarray) else value
        self.val_dict[key] = round(plain, float_round) if isinstance(plain, float) else plain

    def dump(self, filename: str | os.PathLike[str]) -> None:
        """Appends one line of JSON."""
        line = json.dumps(self.val_dict)
        with Path(filename).open("a") as file:
            print(line, file=file)

    def clear(self) -> None:
        self.val_dict.clear()


exp_recorder = GlobalExpRecorder()
