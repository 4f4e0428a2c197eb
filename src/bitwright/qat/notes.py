"""Facts attached to tensors for the length of one forward."""

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Notes(Generic[T]):
    """A map from tensors, by identity, that does not keep them alive. A note dies with its tensor."""

    def __init__(self) -> None:
        # Traced tensors have no memory to free, and `torch.compile` follows a plain dict best.
        self.traced = torch.compiler.is_compiling()
        self.entries: dict[Any, tuple[Any, T]] = {}

    def get(self, x: Tensor) -> T | None:
        entry = self.entries.get(x if self.traced else id(x))
        return None if entry is None else entry[1]

    def set(self, x: Tensor, note: T) -> None:
        if self.traced:
            self.entries[x] = (None, note)
        else:
            self.entries[id(x)] = (weakref.ref(x, partial(self.entries.pop, id(x))), note)

    def discard(self, x: Tensor) -> None:
        self.entries.pop(x if self.traced else id(x), None)

    def clear(self) -> None:
        """Each entry refers back to the dict, so without this the notes would wait for the garbage collector."""
        self.entries.clear()
