"""Kernel dispatch: picks a device's back end, and registers kernels as custom ops for `torch.compile`.

Numba and Triton are imported at first use.
"""

import importlib
import importlib.util
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from shutil import which
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

_MODULES = {"numba": "cpu", "triton": "gpu"}
_forced: str | None = None


def backend_name(device_type: str) -> str:
    """Return "reference", "numba" or "triton"."""
    return _forced or _default(device_type)


def backend_for(x: Tensor) -> Any:
    """Return the module that holds the kernels for x's device, or None for the reference back end.

    A back end need not have every kernel, so callers use `getattr` and fall back to their plain-torch code.
    """
    return _load(_forced or _default("cuda" if x.is_cuda else x.device.type))


@contextmanager
def forced_backend(name: str) -> Iterator[None]:
    """Run every kernel on one back end, in every thread. Tests compare back ends with this."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def as_double(x: Tensor) -> Tensor:
    """Return x as float64, on a device that supports it."""
    return (x.cpu() if x.device.type == "mps" else x).double()  # Apple's GPUs have no float64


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
    return None if name == "reference" else importlib.import_module(f"{__package__}.{_MODULES[name]}")


def opaque(
    fake: Callable[..., Any], mutates: tuple[str, ...] = (), fields_of: type | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a kernel as a custom op for `torch.compile`. Eager calls skip the dispatcher and its cost.

    `fake` returns the result's shapes, dtypes and strides, and `mutates` names the arguments that are written to.
    For a kernel that takes `*fields`, `fields_of` is the NamedTuple that gives their names and types.
    """

    def register(kernel: Callable[P, R]) -> Callable[P, R]:
        name = f"bitwright::{kernel.__name__}"
        schema = torch.library.infer_schema(
            kernel if fields_of is None else _with_fields_as_parameters(kernel, fields_of), mutates_args=mutates
        )
        torch.library.define(name, schema, tags=[torch.Tag.needs_exact_strides])
        torch.library.impl(name, "default", kernel)
        torch.library.register_fake(name, fake)
        op = getattr(torch.ops.bitwright, kernel.__name__).default

        @wraps(kernel)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                with torch.no_grad():
                    return op(*args, **kwargs)
            return kernel(*args, **kwargs)

        return call

    return register


def _with_fields_as_parameters(kernel: Callable[..., Any], fields_of: type) -> Callable[..., Any]:
    """Return a stub whose signature `infer_schema` can read."""

    def prototype() -> None: ...

    returned = inspect.signature(kernel).return_annotation
    vars(prototype)["__signature__"] = inspect.signature(fields_of).replace(return_annotation=returned)
    return prototype
