"""A DataLoader that yields `(indices, batch)`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils import data
from torch.utils.data import default_collate, get_worker_info

__all__ = ["DataLoader", "default_collate", "get_worker_info"]


class _Indexed(data.Dataset[Any]):
    """A dataset that gives each index along with its sample. Workers see it, so attributes are the inner one's."""

    def __init__(self, inner: Any) -> None:
        vars(self)["_inner"] = inner

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return index, self._inner[index]

    def __getitems__(self, indices: Any) -> tuple[list[Any], Any]:
        at_once = getattr(self._inner, "__getitems__", None)
        return list(indices), at_once(indices) if at_once else [self._inner[index] for index in indices]

    def __getattr__(self, name: str) -> Any:
        if name == "_inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)


def _collate(collate: Callable[[Any], Any], fetched: tuple[Any, Any]) -> tuple[Any, Any]:
    return fetched[0], collate(fetched[1])


class DataLoader(data.DataLoader[Any]):
    """The indices are a list. An `IterableDataset` has none, so there each is None."""

    _indexing: Any = None

    def __iter__(self) -> Any:
        if isinstance(self.dataset, data.IterableDataset):
            count = self.batch_size
            return ((None if count is None else [None] * count, batch) for batch in super().__iter__())
        # A copy does the work, so that `dataset` and `collate_fn` stay the script's own.
        if self._indexing is None or not self.persistent_workers:
            twin = copy.copy(self)
            vars(twin).update(
                dataset=_Indexed(self.dataset), collate_fn=partial(_collate, self.collate_fn), _indexing=None
            )
            self._indexing = twin
        return data.DataLoader.__iter__(self._indexing)
