"""Remembers what a forward has done with each tensor, so that its readers share one form and it is counted once."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ..torch_internals import version


class Record:
    __slots__ = ("_forms", "is_counted", "is_exact")

    def __init__(self) -> None:
        self.is_counted = self.is_exact = False
        self._forms: dict[str, weakref.ref[Any]] = {}  # held weakly, so that autograd decides when they go

    def form(self, role: str) -> Any:
        found = self._forms.get(role)
        return None if found is None else found()

    def keep(self, role: str, form: Any) -> Any:
        self._forms[role] = weakref.ref(form)
        return form


class Records:
    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, dict[Hashable, Record]] = weakref.WeakKeyDictionary()

    def of(self, x: Tensor) -> Record:
        """Dense tensors with the same values in the same memory have one record, whatever their shapes."""
        records = self._by_storage.setdefault(x.untyped_storage(), {})
        key = (version(x), x.storage_offset(), x.numel(), x.dtype)
        return records.get(key) or records.setdefault(key, Record())
