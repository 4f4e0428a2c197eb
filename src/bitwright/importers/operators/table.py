"""The table of operators: ONNX's, as torch functions.

A function's parameters are the operator's inputs in order, and its attributes by name. So an attribute that a later
opset made an input needs no conversion. A parameter that is not annotated as a Tensor gets plain Python values.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = list[int]


class RefusedError(ValueError):
    """An operator cannot be run in this form. The text follows the node's name."""


@dataclass(frozen=True)
class Definition:
    """One operator."""

    function: Callable[..., Any]
    parameters: tuple[str, ...]
    tensors: frozenset[str]  # the parameters that take tensors
    numbers: frozenset[str]  # those of them that also take a number
    variadic: bool  # whether the first parameter takes all the inputs
    pointwise: bool

    def parameter_of(self, position: int) -> str:
        if not self.variadic and position >= len(self.parameters):
            raise RefusedError(f"has {position + 1} inputs")
        return self.parameters[0 if self.variadic else position]


OPERATORS: dict[str, Definition] = {}


def operator(*names: str, pointwise: bool = False) -> Callable[[Function], Function]:
    """Enter a function. With a parameter `device` or `outputs`, it gets the model's device or its count of outputs."""

    def enter(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        kinds = {name: {each.annotation, *get_args(each.annotation)} for name, each in parameters.items()}
        tensors = frozenset(name for name in parameters if Tensor in kinds[name])
        variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
        numbers = frozenset(name for name in tensors if float in kinds[name])
        definition = Definition(function, tuple(parameters), tensors, numbers, variadic, pointwise)
        OPERATORS.update(dict.fromkeys(names, definition))
        return function

    return enter
