"""Helpers that ActNN's scripts use to measure themselves."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


def get_memory_usage(print_info: bool = False) -> int:
    """Bytes allocated on the current GPU; 0 without one."""
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    if print_info:
        print(f"allocated: {allocated / 2**20:.2f} MB\nreserved:  {reserved / 2**20:.2f} MB", flush=True)
    return allocated


def compute_tensor_bytes(tensors: Tensor | Sequence[Tensor]) -> int:
    return tensors.nbytes if isinstance(tensors, Tensor) else sum(x.nbytes for x in tensors)


class _Recorder:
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


exp_recorder = _Recorder()
