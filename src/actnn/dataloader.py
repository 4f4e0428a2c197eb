"""A DataLoader that yields `(indices, batch)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils import data

from bitwright.errors import ArgumentError


class _Indexed(data.Dataset[Any]):
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return index, self._inner[index]

    def __getattr__(self, name: str) -> Any:
        """Scripts read `loader.dataset.classes` and the like."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)


def _collate(collate: Callable[[Any], Any], pairs: Any) -> tuple[Any, Any]:
    indices, samples = pairs if isinstance(pairs, tuple) else map(list, zip(*pairs, strict=True))
    return torch.as_tensor(indices), collate(samples)


class DataLoader(data.DataLoader[Any]):
    def __init__(self, dataset: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(dataset, data.IterableDataset):
            raise ArgumentError("An IterableDataset has no indices. Use torch's own DataLoader; none are needed here.")
        super().__init__(_Indexed(dataset), *args, **kwargs)
        self.collate_fn = partial(_collate, self.collate_fn)
