"""A torch call as the function mode sees it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_internals import view_base
from .codecs import MIN_ELEMENTS
from .op_facts import traits_of


class Callee(NamedTuple):
    name: str
    traits: int
    writes: bool  # its name says that it works in place


@lru_cache(maxsize=4096)
def callee_of(function: Callable[..., Any]) -> Callee:
    """Return what is known of a function. One that is not torch's own gets a name that no table holds."""
    name, module = getattr(function, "__name__", "other"), getattr(function, "__module__", None) or "torch"
    if name == "__get__":  # an attribute
        name = getattr(getattr(function, "__self__", None), "__name__", name)
    elif module.partition(".")[0] != "torch" or module.startswith("torch._ops"):
        name = f"{module}.{name}"
    return Callee(name, traits_of(name), name.endswith("_") and not name.startswith("_"))


class Call:
    __slots__ = ("args", "function", "in_place", "kwargs", "name", "traits")

    def __init__(self, function: Callable[..., Any], callee: Callee, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name, self.traits, writes = callee
        self.in_place = writes or ("inplace" in kwargs and kwargs["inplace"])

    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Tensor)]


def is_large(x: Any) -> bool:
    """Return whether x is an ordinary tensor that is worth a codec. A column of rows' statistics is not."""
    if type(x) is not Tensor or x.numel() < MIN_ELEMENTS or x.layout is not torch.strided or x.is_nested or x.is_meta:
        return False
    return x.size(-1) > 1 or x.ndim > 3


def is_activation(x: Any) -> bool:
    """Return whether x is large, and no view of a parameter."""
    return is_large(x) and type(view_base(x)) is Tensor
