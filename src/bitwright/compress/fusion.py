"""Compute a chain's values in one kernel. Op by op, GPT-2's GELU would read and write its tensor ten times."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..kernels.pointwise import MAX_NORM_WIDTH, Kind, Operand, Step, fused_into
from ..saved_tensors import Saved
from .calls import callee_of
from .codecs import FLOATS
from .op_facts import variant_name
from .replay import Computed, Memo, Value, View, drop

_BINARY = {"add", "sub", "rsub", "mul", "div"}
_UNARY = {"neg", "square", "exp", "erf", "sigmoid", "tanh", "silu", "gelu"}
_POWERS = {2: "square", 3: "cube"}


def compute_fused(target: Computed, memo: Memo) -> Tensor | None:
    """Return the value, and hand the values before it to their readers. Return None if one kernel gains nothing."""
    program = _Program(target)
    if program.add(target) is None or len(program.steps) < 2:
        return None
    tensors = [(each.read(memo) if type(each) is View else each.restore()).contiguous() for each in program.sources]
    outputs = [tensors[0].new_empty(each.shape, dtype=each.dtype) for each in program.outputs]
    if not fused_into(outputs, tuple(program.steps), tensors, tuple(program.numbers)):
        return None
    for value, x in zip(program.outputs[:-1], outputs, strict=False):
        value.cache = x
    return outputs[-1]


class _Program:
    def __init__(self, target: Computed) -> None:
        self.target, self.shape = target, target.shape
        self.steps: list[Step] = []
        self.outputs: list[Computed] = []
        self.sources: list[Any] = []  # each a `View` or a `Saved`
        self.numbers: list[float] = []
        self._known: dict[Any, Operand] = {}

    def add(self, value: Value) -> Operand | None:
        """Add the steps for a value. Return None, with nothing added, if its op has no formula."""
        if not isinstance(value, Computed) or value.cache is not None or value.dtype not in FLOATS:
            return None
        if not self._is_alike(value.shape) or not value.is_contiguous or (found := _formula(value)) is None:
            return None
        formula, args = found
        kinds = [self._kind(each) for each in args]
        if None in kinds:
            return None
        operands = tuple(map(self._operand, args, kinds))
        is_output = value is self.target or value.reads < value.readers
        self.steps.append(Step(formula, operands, value.dtype, is_output))
        self.outputs += [value] * is_output
        return "step", len(self.steps) - 1

    def _kind(self, argument: Any) -> Kind | None:
        if type(argument) is View:
            return "whole" if self._is_alike(argument.shape) else None
        if not isinstance(argument, Saved):
            return "number" if type(argument) in (int, float) else None
        x = argument.tensor
        shape = argument.shape if x is None else x.shape
        if x is not None and x.device != self.target.device:
            return None
        if shape.numel() == 1:
            return "single"
        if self._is_alike(shape):
            return "whole"
        if shape.numel() == shape[-1] == self.shape[-1]:
            return "column"
        return "row" if (shape.numel() * self.shape[-1], shape[-1]) == (self.target.numel, 1) else None

    def _is_alike(self, shape: torch.Size) -> bool:
        """The kernel sees rows alone, however they are grouped."""
        return shape.numel() == self.target.numel and shape[-1] == self.shape[-1]

    def _operand(self, argument: Any, kind: Any) -> Operand:
        if kind == "number":
            self.numbers.append(float(argument))
            return kind, len(self.numbers) - 1
        if (found := self._known.get(argument)) is None:
            is_whole = type(argument) is View and _is_in_order(argument.shape, argument.strides, argument.value.numel)
            if not is_whole or (found := self.add(argument.value)) is None:
                found = kind, len(self.sources)
                self.sources.append(argument)
            self._known[argument] = found
        return found


@lru_cache(maxsize=1024)
def _is_in_order(shape: torch.Size, strides: tuple[int, ...] | None, count: int) -> bool:
    """Return whether a view is contiguous, and has all `count` elements of its value."""
    filled = 1
    for size, stride in zip(shape[::-1], (strides or (0,))[::-1], strict=False):
        if size > 1 and stride != filled:
            return False
        filled *= size
    return filled == count


def _formula(value: Computed) -> tuple[str, tuple[Any, ...]] | None:
    """Return the formula for a value's op, and its arguments."""
    function: Callable[..., Any] | None = value.function
    args, kwargs = value.args, value.kwargs or {}
    if function is None:
        return "copy", args
    if function is drop:
        return "drop", args
    name = callee_of(function).name.strip("_")
    if name == "layer_norm" and function is torch.nn.functional.layer_norm and len(args) == 2:
        weight, bias = kwargs["weight"] or 1, kwargs["bias"] or 0
        is_last_axis = args[1] == value.shape[-1:] and value.shape[-1] <= MAX_NORM_WIDTH
        return (name, (args[0], weight, bias, kwargs["eps"])) if is_last_axis else None
    if name == "gelu" and kwargs.keys() == {"approximate"}:
        return variant_name(name, kwargs["approximate"]), args
    if kwargs:
        return None
    if name == "pow" and len(args) == 2 and type(args[1]) in (int, float) and args[1] in _POWERS:
        return _POWERS[args[1]], args[:1]
    return (name, args) if name in {1: _UNARY, 2: _BINARY}.get(len(args), ()) else None
