"""Where a replayed backward leaves the parameters' gradients.

Inside the pool they would be copied out after each backward, and so be held twice. They would also lie scattered
between the activations, whose memory could then not be reused in large pieces.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..torch_internals import clone_all, copy_all, storage_users

_BUCKET = 4 << 20  # bytes that are copied in one launch


class Gradient:
    """The memory for one parameter's gradient. All of a model's graphs write to it, and autograd gets it as it is."""

    def __init__(self, parameter: Tensor) -> None:
        self.tensor = torch.empty_like(parameter)
        self.storage = self.tensor.untyped_storage()
        self.own_users = storage_users(self.storage)

    def is_held(self) -> bool:
        """Return whether anyone still has the last gradient, as `.grad` does while gradients accumulate."""
        return self.own_users is None or storage_users(self.storage) != self.own_users


class Gradients:
    """Keeps each parameter's `Gradient` while some graph uses it."""

    def __init__(self) -> None:
        self._by_layout: weakref.WeakValueDictionary[object, Gradient] = weakref.WeakValueDictionary()

    def of(self, parameter: Tensor) -> Gradient:
        key = id(parameter), parameter.shape, parameter.stride(), parameter.dtype, parameter.device
        return self._by_layout.get(key) or self._by_layout.setdefault(key, Gradient(parameter))


class Collector:
    """During a capture, moves gradients out of the pool as they are made."""

    def __init__(self) -> None:
        self.counts: dict[Gradient, int] = {}
        self.has_sparse = False
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []

    def take(self, target: Gradient, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        self.counts[target] = self.counts.get(target, 0) + 1
        self.has_sparse |= gradient.layout != torch.strided
        if not self.has_sparse:
            self._targets.append(target.tensor)
            self._sources.append(gradient)
            if sum(x.nbytes for x in self._sources) >= _BUCKET:
                self.flush()

    def flush(self) -> None:
        if self._sources:
            copy_all(self._targets, self._sources)
        self._targets, self._sources = [], []


def written_by(replay: Callable[[], None], gradients: Sequence[Gradient]) -> list[Tensor]:
    """Return the gradients that `replay` writes. One that is still held keeps its values, and the new one is a copy."""
    held = {place: each.tensor for place, each in enumerate(gradients) if each.is_held()}
    before = clone_all(list(held.values()))
    try:
        replay()
        copies = dict(zip(held, clone_all(list(held.values())), strict=True))
    finally:
        if held:
            copy_all([x.data for x in held.values()], before)
    return [copies.get(place, each.tensor.data) for place, each in enumerate(gradients)]
