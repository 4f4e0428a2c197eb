"""Makes a kernel one opaque op for `torch.compile`, while eager calls skip the dispatcher and its cost."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def opaque(
    fake: Callable[..., Any], mutates: tuple[str, ...] = (), fields_of: type | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`fake` gives the shapes, types and strides of the result, and `mutates` names the arguments written to.

    A kernel that takes `*fields` names the NamedTuple that they are the `fields_of`.
    """

    def register(kernel: Callable[P, R]) -> Callable[P, R]:
        name = f"bitwright::{kernel.__name__}"
        schema = torch.library.infer_schema(
            kernel if fields_of is None else _spelled_out(kernel, fields_of), mutates_args=mutates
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


def _spelled_out(kernel: Callable[..., Any], fields_of: type) -> Callable[..., Any]:
    def prototype() -> None: ...

    returned = inspect.signature(kernel).return_annotation
    vars(prototype)["__signature__"] = inspect.signature(fields_of).replace(return_annotation=returned)
    return prototype
