"""Values that backward computes again from a chain's input.

A chain is a run of cheap ops: pointwise ones, row norms and copies. An `Input` is a tensor that it starts from, and a
`Computed` is the result of one op. Small operands, such as a norm's weight and its rows' statistics, are kept exact,
so a row norm that is written out needs no reduction to run again.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..saved_tensors import Saved
from .sharing import TensorInfo

EXACT = 32  # in place of a bit width
Memo = dict["Value", Tensor]


class Value:
    """A large tensor of the forward. In backward it is computed once, and held until its last reader has had it."""

    def __init__(self, inputs: tuple["Input", ...], steps: int) -> None:
        self._inputs, self.steps = inputs, steps
        self.users = 0  # the recorded ops that read it
        self.readers = self.reads = 0  # the saved tensors that it stands for, and how many backward has asked for
        self.cache: Tensor | None = None
        self.is_reduced = False
        self.casts_to: dict[Hashable, weakref.ref[Computed]] = {}

    @property
    def inputs(self) -> tuple["Input", ...]:
        return self._inputs

    def read(self, memo: Memo) -> Tensor:
        x = memo.get(self) if self.cache is None else self.cache
        if x is None:
            x = self.compute(memo)
            if self.reads < self.readers:
                self.cache = x
            elif self.users > 1:
                memo[self] = x
        return x

    def secure(self) -> bool:
        """Return whether all that it needs besides its inputs is still there, and see that it stays so."""
        return True

    def compute(self, memo: Memo) -> Tensor:
        raise NotImplementedError


class Input(Value):
    """A tensor that a chain starts from. It is held as it is until `bits` is set."""

    def __init__(self, x: Tensor, info: TensorInfo, source: Any = None) -> None:
        super().__init__((), 0)
        self.saved, self.info, self.numel = Saved(x), info, x.numel()
        self.source = source  # its `grad_fn`, until it is kept
        self.needs_gradient = x.requires_grad
        self.projection: View | None = None  # the same tensor as a wide Linear's result
        self.is_wanted = False  # an op has saved something that is computed from it
        self.bits: float | None = None

    @property
    def inputs(self) -> tuple["Input", ...]:
        return (self,)

    def keep(self, bits: float) -> None:
        self.bits, self.source, self.projection = bits, None, None

    def compute(self, memo: Memo) -> Tensor:
        return self.saved.restore()


class View(NamedTuple):
    """A value as one op sees it."""

    value: Value
    shape: torch.Size
    strides: tuple[int, ...] | None  # None if the value has gaps, and so is seen in one way only
    offset: int = 0

    def read(self, memo: Memo) -> Tensor:
        x = self.value.read(memo)
        if self.strides is None:
            return x if x.shape == self.shape else x.expand(self.shape)
        if not self.offset and x.shape == self.shape and x.stride() == self.strides:
            return x
        return x.as_strided(self.shape, self.strides, x.storage_offset() + self.offset)


class Constant(Saved):
    """A small operand."""

    __slots__ = ("is_buffer",)

    def __init__(self, x: Tensor, may_be_buffer: bool = True) -> None:
        super().__init__(x)
        self.is_buffer = may_be_buffer and not (x.requires_grad or type(x) is nn.Parameter)


class Computed(Value):
    """The result of `function`, whose tensor arguments are given as `View` or `Saved`. With no function it is a cast.

    With `casts`, the floats among them are first cast to the result's dtype, as autocast does.
    """

    def __init__(
        self,
        like: Tensor,
        function: Callable[..., Tensor] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        *,
        casts: bool = False,
        in_place: bool = False,
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs or {}
        self.arguments = (*args, *kwargs.values()) if kwargs else args
        self.operands = [each for each in self.arguments if type(each) is View]
        inputs: tuple[Input, ...] = ()
        steps = 1
        for each in self.operands:
            value = each.value
            value.users += 1
            inputs, steps = inputs + value.inputs, steps + value.steps
        super().__init__(tuple(dict.fromkeys(inputs)) if len(inputs) > 1 else inputs, steps)
        self.shape, self.strides, self.dtype = like.shape, like.stride(), like.dtype
        self.casts, self.in_place = casts, in_place
        self.curve: Any = ...  # what `smoothness` has found
        self.is_safe = True  # whether noise in its operands does its derivative no harm, whatever they are
        self.repeats = False  # whether it copies a smaller tensor
        self._is_secured = False

    def secure(self) -> bool:
        if self._is_secured:
            return True
        constants = [each for each in self.arguments if type(each) is Constant]
        # FSDP frees a parameter's memory after its module's forward, and fills it again only for that one's backward.
        if not all(each.is_intact() and _has_memory(each.restore()) for each in constants):
            return False
        if not all(each.value.secure() for each in self.operands):
            return False
        for each in constants:
            if each.is_buffer:  # which may change at any time
                each.tensor, each.version = each.restore().clone(), 0
        self._is_secured = True
        return True

    def compute(self, memo: Memo) -> Tensor:
        args = [self._given(each, memo) for each in self.args]
        if self.in_place:
            args[0] = args[0].clone()
        kwargs = {name: self._given(each, memo) for name, each in self.kwargs.items()}
        x = args[0] if self.function is None else self.function(*args, **kwargs)
        if self.function is not None and x.dtype == self.dtype and x.stride() == self.strides:
            return x
        if self.function is None and x.stride() == self.strides:
            return x.to(self.dtype, copy=True)
        return x.new_empty_strided(self.shape, self.strides, dtype=self.dtype).copy_(x)

    def _given(self, argument: Any, memo: Memo) -> Any:
        if type(argument) is View:
            x = argument.read(memo)
        elif isinstance(argument, Saved):
            x = argument.restore()
        else:
            return argument
        return (
            x.to(self.dtype)
            if self.casts and x.dtype != self.dtype and x.is_floating_point() and self.dtype.is_floating_point
            else x
        )


def _has_memory(x: Tensor) -> bool:
    return x.untyped_storage().nbytes() > 0


class Replayed:
    """The form of a saved tensor that is computed again. Without `caches`, each read starts from the inputs."""

    def __init__(self, view: View, caches: bool = True) -> None:
        self.view, self.caches = view, caches
        view.value.readers += caches

    def restore(self, dtype: torch.dtype) -> Tensor:
        value = self.view.value
        x = self.view.read({})  # of detached tensors, so it needs no `no_grad`
        value.reads += self.caches
        if value.reads >= value.readers:
            value.reads, value.cache = 0, None
        return x
