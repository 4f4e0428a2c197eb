"""Values that backward computes again from a chain's input.

A chain is a run of cheap ops: pointwise ones, row norms and copies. An `Input` is a tensor that it starts from, and a
`Computed` is the result of one op. Small operands, such as a norm's weight and its rows' statistics, are kept exact,
so a row norm that is written out needs no reduction to run again.

A forward makes a few of these objects for each torch call, so they are kept light.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..saved_tensors import Packed, Saved
from ..torch_internals import eager_version, view_base
from .sharing import TensorInfo

EXACT = 32  # in place of a bit width
INPUT_ROLE = "chain input"  # of the codes that a chain may start from
Memo = dict["Value", Tensor]


class Value:
    """A large tensor of the forward. In backward it is computed once, and held until its last reader has had it."""

    info: TensorInfo
    numel: int
    inputs: tuple["Input", ...]
    constants: tuple["Constant", ...] = ()  # its own and its operands'
    steps = 0
    is_safe = True  # whether it is known that noise in its inputs does its derivative no harm
    is_reduced = False
    users = 0  # the recorded ops that read it
    readers = reads = 0  # the saved tensors that it stands for, and how many of them backward has asked for
    cache: Tensor | None = None
    last_cast: Callable[[], "Computed | None"] | None = None

    def read(self, memo: Memo) -> Tensor:
        x = memo.get(self) if self.cache is None else self.cache
        if x is None:
            x = self.compute(memo)
            if self.reads < self.readers:
                self.cache = x
            elif self.users > 1:
                memo[self] = x
        return x

    def are_constants_intact(self) -> bool:
        """Return whether its small operands are still as they were."""
        for each in self.constants:
            # FSDP frees a parameter's memory after its module's forward, and refills it only for that one's backward.
            if (x := each.tensor) is None or eager_version(x) != each.version or not x.untyped_storage().nbytes():
                return False
        return True

    def compute(self, memo: Memo) -> Tensor:
        raise NotImplementedError


class Input(Value):
    """A tensor that a chain starts from. It is held as it is until `bits` is set."""

    is_wanted = False  # an op has saved something that is computed from it
    bits: float | None = None
    row_length: int | None = None  # if a norm reads it; 0 if its rows are no runs in memory
    line: tuple[str, str] | None = None  # of the summary, in which its form is counted
    projection: "Projection | None" = None  # the wide Linear that filled its memory

    def __init__(self, x: Tensor, info: TensorInfo, source: Any = None) -> None:
        self.saved, self.info, self.numel = Saved(x), info, x.numel()
        self.source = source  # its `grad_fn`, until it is kept
        self.needs_gradient = source is not None or x.requires_grad

    @property
    def inputs(self) -> tuple["Input", ...]:  # type: ignore[override]
        return (self,)

    def is_needed(self) -> bool:
        """Return whether backward will keep it in some form."""
        return self.is_wanted or self.bits is not None or self.info.is_exact

    def is_kept(self) -> bool:
        """Return whether it has its final form. It takes the one that another op has kept of it, if there is one."""
        if self.saved.tensor is None:
            return True
        if not self.saved.is_intact():
            return False
        if self.bits is None and (codes := self.info.form(INPUT_ROLE)) is not None:
            self.keep(codes.bits, codes, self.info.strides_of_codes(self.saved.tensor))
        elif self.info.is_exact:
            self.keep(EXACT)
        return self.bits is not None

    def keep(self, bits: float, form: Packed | None = None, strides: tuple[int, ...] | None = None) -> None:
        self.bits, self.source, self.projection = bits, None, None
        if form is not None:
            self.saved.replace(form, strides)

    def compute(self, memo: Memo) -> Tensor:
        return self.saved.restore()


class View(NamedTuple):
    """A value as one op sees it. It is also the form of a saved tensor that is computed again."""

    value: Value
    shape: torch.Size
    strides: tuple[int, ...] | None  # None if the value has gaps, and so is seen in one way only
    offset: Any = 0

    def read(self, memo: Memo) -> Tensor:
        value, shape, strides, offset = self
        x = value.read(memo)
        if strides is None:
            return x if x.shape == shape else x.expand(shape)
        if not offset and x.shape == shape and x.stride() == strides:
            return x
        return x.as_strided(shape, strides, x.storage_offset() + offset)

    def restore(self, dtype: torch.dtype) -> Tensor:
        x, value = self.read({}), self.value
        value.reads += 1
        if value.reads >= value.readers:
            value.reads, value.cache = 0, None
        return x


class Constant(Saved):
    """A small operand, or a weight."""

    __slots__ = ()

    def restore(self) -> Tensor:
        if self.tensor is None or eager_version(self.tensor) != self.version:
            raise RuntimeError(
                "A weight that compress_activations reads again in backward has been modified by an inplace operation. "
                "Change it after backward, or run its layer in a block with bits=None."
            )
        return self.tensor


class CastAgain(NamedTuple):
    """The form of autocast's copy of a frozen weight."""

    weight: Constant

    def restore(self, dtype: torch.dtype) -> Tensor:
        return self.weight.restore().to(dtype)


class Computed(Value):
    """The result of `function`, whose tensor arguments are given as `View` or `Saved`. None is a cast."""

    promotes = False  # if not, its arguments are first cast to the result's dtype, as autocast may have done
    in_place = False
    repeats = False  # whether it copies a smaller tensor
    fuse: Callable[["Computed", Memo], Tensor | None] | None = None  # tries one kernel for it and its operands
    curve: Any = ...  # what `smoothness` has found

    def __init__(
        self,
        like: Tensor,
        function: Callable[..., Tensor] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        is_safe_op: bool = True,
    ) -> None:
        self.function, self.args, self.kwargs, self.is_safe_op = function, args, kwargs, is_safe_op
        self.shape, self.strides, self.dtype, self.info = like.shape, like.stride(), like.dtype, TensorInfo()
        self.device, self.is_contiguous, self.numel = like.device, like.is_contiguous(), like.numel()
        self.operands: list[Value] = []
        inputs: tuple[Input, ...] = ()
        constants: tuple[Constant, ...] = ()
        steps, is_safe = 1, is_safe_op
        for each in (*args, *kwargs.values()) if kwargs else args:
            if type(each) is View:
                self.operands.append(value := each.value)
                value.users += 1
                inputs, constants = inputs + value.inputs, constants + value.constants
                steps, is_safe = steps + value.steps, is_safe and value.is_safe
            elif type(each) is Constant:
                constants += (each,)
        self.inputs = tuple(dict.fromkeys(inputs)) if len(inputs) > 1 else inputs
        self.constants, self.steps, self.is_safe = constants, steps, is_safe

    def is_cast_of_all(self) -> bool:
        """Return whether it is a cast of its operand's whole memory, in the same order."""
        return self.function is None and self.args[0].strides == self.strides and self.operands[0].numel == self.numel

    def compute(self, memo: Memo) -> Tensor:
        if self.fuse is not None and self.steps > 1 and (fused := self.fuse(self, memo)) is not None:
            return fused
        if self.function is None:
            x = self.args[0].read(memo)
            if x.stride() == self.strides:
                return x.to(self.dtype, copy=True)
        else:
            args = [self._given(each, memo) for each in self.args]
            if self.in_place:
                args[0] = args[0].clone()
            kwargs = {name: self._given(each, memo) for name, each in self.kwargs.items()} if self.kwargs else {}
            x = self.function(*args, **kwargs)
            if x.dtype == self.dtype and x.stride() == self.strides:
                return x
        return x.new_empty_strided(self.shape, self.strides, dtype=self.dtype).copy_(x)

    def _given(self, argument: Any, memo: Memo) -> Any:
        if type(argument) is View:
            x = argument.read(memo)
        elif isinstance(argument, Saved):
            x = argument.restore()
        else:
            return argument
        is_as_given = (
            self.promotes or x.dtype == self.dtype or not (x.is_floating_point() and self.dtype.is_floating_point)
        )
        return x if is_as_given else x.to(self.dtype)


class Projection(Value):
    """The result of a Linear that widens, which a loss computes again from its exact input."""

    inputs = ()
    is_counted = False

    def __init__(self, like: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.dtype, self.classes, self.numel = like.dtype, like.shape[-1], like.numel()
        self.constants = (
            (Constant(x), Constant(weight)) if bias is None else (Constant(x), Constant(weight), Constant(bias))
        )
        self._is_parameter = type(view_base(weight)) is not Tensor

    def copy_operands(self) -> Tensor:
        """Copy what the caller may change before backward, unknown to autograd. Return the input."""
        x, weight, *bias = self.constants
        x = Constant(x.restore().to(self.dtype, copy=True))
        weight = weight if self._is_parameter else Constant(weight.restore().to(self.dtype))  # as autograd holds it
        self.constants = (x, weight, *bias)
        return x.restore()

    def compute(self, memo: Memo, padding: int = 0) -> Tensor:
        """With `padding`, each row gets that many more elements."""
        x, *weights = (each.restore().to(self.dtype) for each in self.constants)
        if padding:
            weights = [torch.cat([each, each.new_zeros(padding, *each.shape[1:])]) for each in weights]
        with torch.autocast(x.device.type, enabled=False):
            return torch.nn.functional.linear(x, *weights).contiguous()


def drop(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Dropout, with its mask given."""
    return (x * mask).mul_(scale)
