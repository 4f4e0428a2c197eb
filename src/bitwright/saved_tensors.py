"""What autograd keeps in place of an activation.

A codec packs a tensor into something smaller that can `restore` it. Quantized activations are packed without loss,
since they already lie on 256 levels. The lossy codecs are in `compress`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .kernels.epilogue import lookup
from .torch_internals import eager_version, packed_by, saved_tensor_hooks


class Packed(Protocol):
    def restore(self, dtype: torch.dtype) -> Tensor:
        """Return a dense tensor with the saved one's values, in the order that they had in memory."""


class Coded(NamedTuple):
    """One byte an element, which picks its value from a row of `tables`."""

    codes: Tensor
    tables: Tensor
    row: int

    def restore(self, dtype: torch.dtype) -> Tensor:
        return lookup(self.codes, self.tables, self.row, dtype)


class Saved:
    """One tensor that autograd saved. It is kept as it is, until it is given a packed form."""

    __slots__ = ("__weakref__", "dtype", "form", "shape", "strides", "tensor", "version")

    def __init__(self, x: Tensor) -> None:
        self.tensor: Tensor | None = x.detach()
        self.version = eager_version(x)
        self.form: Packed | None = None

    def replace(self, form: Packed, strides: Sequence[int] | None) -> None:
        """Keep the packed form in place of the tensor. Without `strides`, what it restores is taken as it comes."""
        assert self.tensor is not None
        self.dtype, self.shape, self.strides = self.tensor.dtype, self.tensor.shape, strides
        self.tensor, self.form = None, form

    def is_intact(self) -> bool:
        return self.tensor is not None and eager_version(self.tensor) == self.version

    def restore(self) -> Tensor:
        if self.form is not None:
            x = self.form.restore(self.dtype)
            return x if self.strides is None else x.as_strided(self.shape, self.strides)
        if self.tensor is None or eager_version(self.tensor) != self.version:  # hooks switch off autograd's own check
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace operation."
            )
        return self.tensor


def saved_by(node: Any) -> dict[str, Saved]:
    """Return the tensors that an autograd node saved through our pack hooks, by slot."""
    return packed_by(node, Saved)


class Packer:
    """A pack hook of this library's. It never runs code again in backward, and it gives way to lossless forms."""

    def __call__(self, x: Tensor) -> Saved:
        raise NotImplementedError

    def installed(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self, Saved.restore)


def foreign_hooks() -> Any:
    """Return the innermost saved-tensor hooks if they are someone else's, such as a checkpoint's; or None."""
    hooks = saved_tensor_hooks()
    return None if hooks is None or isinstance(hooks[0], Packer) else hooks


def saving_codes(packed: Sequence[tuple[Tensor, Packed]]) -> AbstractContextManager[Any]:
    """Return a context in which an op that saves one of these dense tensors, or a view of it, saves its packed form.

    Only the innermost saved-tensor hooks apply, so the caller's own, such as offloading, are left in charge.
    """
    if not packed or torch.compiler.is_compiling() or foreign_hooks() is not None:
        return nullcontext()
    return _Known(packed).installed()


class _Known(Packer):
    def __init__(self, packed: Sequence[tuple[Tensor, Packed]]) -> None:
        # A saved tensor holds on to its hooks, so they must not hold the floats.
        self.by_address = {(x.data_ptr(), x.dtype): (x.numel(), form) for x, form in packed}

    def __call__(self, x: Tensor) -> Saved:
        saved, (count, form) = Saved(x), self.by_address.get((x.data_ptr(), x.dtype), (None, None))
        if form is not None and count == x.numel():
            saved.replace(form, x.stride())
        return saved
