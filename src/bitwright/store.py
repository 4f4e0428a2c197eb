"""What autograd keeps in place of an activation.

A codec packs a tensor into something smaller that can `restore` it. Quantized activations are packed without loss,
since they already lie on 256 levels.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .kernels.epilogue import lookup
from .torch_internals import saved_tensor_hooks, version


class Packed(Protocol):
    def restore(self, dtype: torch.dtype) -> Tensor:
        """The tensor again, with its shape and strides."""


class Coded(NamedTuple):
    """One byte an element, which picks its value from a row of `tables`."""

    codes: Tensor
    tables: Tensor
    row: int

    def restore(self, dtype: torch.dtype) -> Tensor:
        return lookup(self.codes, self.tables, self.row, dtype)


def keeping(packed: Sequence[tuple[Tensor, Packed]]) -> AbstractContextManager[Any]:
    """Inside, an op that saves one of these dense tensors, or a view of it, saves its packed form instead.

    Only the innermost saved-tensor hooks apply, so the caller's own, such as offloading, are left in charge.
    """
    if not packed or torch.compiler.is_compiling() or saved_tensor_hooks() is not None:
        return nullcontext()
    # A saved tensor holds on to its hooks, so they must not hold the floats.
    by_address = {(x.data_ptr(), x.dtype): (x.numel(), form) for x, form in packed}
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, by_address), _unpack)


def _pack(by_address: dict[Any, tuple[int, Packed]], x: Tensor) -> tuple[Any, ...]:
    count, form = by_address.get((x.data_ptr(), x.dtype), (None, None))
    if count == x.numel():
        return form, x.dtype, x.shape, x.stride()
    return x.detach(), version(x)


def _unpack(saved: tuple[Any, ...]) -> Tensor:
    if not isinstance(saved[0], Tensor):
        form, dtype, shape, strides = saved
        return form.restore(dtype).as_strided(shape, strides)
    x, expected = saved
    if version(x) != expected:  # hooks switch off autograd's own check
        raise RuntimeError(
            "One of the variables needed for gradient computation has been modified by an inplace operation."
        )
    return x
