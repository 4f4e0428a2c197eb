"""Kernel dispatch: picks a device's back end, and registers kernels as custom ops for `torch.compile`.

Numba and Triton are imported at first use.
"""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .choice import PACKAGES, BuildError, choose, give_up

P = ParamSpec("P")
R = TypeVar("R")

_forced: str | None = None
_by_device: dict[torch.device, Any] = {}


def backend_name(device_type: str) -> str:
    """Return "reference", "numba" or "triton", for a device such as "cpu" or "cuda:1". "cuda" is the current GPU."""
    device = torch.device(device_type)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return _forced or choose(device)


def backend_for(x: Tensor) -> Any:
    """Return the module that holds the kernels for x's device, or None for the reference back end.

    A back end need not have every kernel, so callers use `getattr` and fall back to their plain-torch code.
    """
    if _forced:
        return _load(_forced)
    try:
        return _by_device[x.device]
    except KeyError:
        pass
    return _by_device.setdefault(x.device, _load(choose(x.device)))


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
def _load(name: str) -> Any:
    return None if name == "reference" else importlib.import_module(PACKAGES[name])


def falls_back(kernel: Callable[P, R]) -> Callable[P, R]:
    """Run an entry point again in plain torch if Triton fails to build for it. `opaque` includes this."""

    @wraps(kernel)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return kernel(*args, **kwargs)
        except BuildError as error:
            _leave_triton(error)
        return kernel(*args, **kwargs)

    return call


def _leave_triton(error: BuildError) -> None:
    if _forced:
        raise error
    _by_device[error.device] = None
    give_up(error)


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
        torch.library.impl(name, "default", falls_back(kernel))
        torch.library.register_fake(name, fake)
        op = getattr(torch.ops.bitwright, kernel.__name__).default

        @wraps(kernel)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                with torch.no_grad():
                    return op(*args, **kwargs)
            try:  # as `falls_back` does, without one more call
                return kernel(*args, **kwargs)
            except BuildError as error:
                _leave_triton(error)
            return kernel(*args, **kwargs)

        return call

    return register


def _with_fields_as_parameters(kernel: Callable[..., Any], fields_of: type) -> Callable[..., Any]:
    """Return a stub whose signature `infer_schema` can read."""

    def prototype() -> None: ...

    returned = inspect.signature(kernel).return_annotation
    vars(prototype)["__signature__"] = inspect.signature(fields_of).replace(return_annotation=returned)
    return prototype
