"""Which back end runs a device's tensors. Numba and Triton are imported at first use."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from shutil import which
from typing import Any

from torch import Tensor

_MODULES = {"reference": "reference", "numba": "cpu", "triton": "gpu"}
_forced: str | None = None


def backend_name(device_type: str) -> str:
    return _forced or _default(device_type)


def backend_for(x: Tensor) -> Any:
    return _load(_forced or _default("cuda" if x.is_cuda else x.device.type))


@contextmanager
def forced_backend(name: str) -> Iterator[None]:
    """Run every kernel on one back end, in every thread. Tests and benchmarks compare back ends with this."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


@cache
def _default(device_type: str) -> str:
    if device_type == "cpu":
        return "numba"
    return "triton" if device_type == "cuda" and _triton_usable() else "reference"


def _triton_usable() -> bool:
    # Triton builds a small launcher with the C compiler when a kernel first runs.
    has_compiler = "CC" in os.environ or any(which(name) for name in ("gcc", "clang"))
    return has_compiler and importlib.util.find_spec("triton") is not None


@cache
def _load(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{_MODULES[name]}")
