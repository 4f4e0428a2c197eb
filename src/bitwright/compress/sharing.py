"""Track each saved tensor by its memory, so that its readers share one form and it is counted once."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ..kernels.strides import is_dense
from ..torch_internals import version


class TensorInfo:
    """What a forward has done with one tensor."""

    __slots__ = ("_casts", "_forms", "is_counted", "is_exact")

    def __init__(self) -> None:
        self.is_counted = self.is_exact = False
        self._forms: dict[str, weakref.ref[Any]] = {}  # held weakly, so that autograd decides when they are freed
        self._casts: dict[Hashable, dict[str, weakref.ref[Any]]] = {}

    def form(self, role: str) -> Any:
        found = self._forms.get(role)
        return None if found is None else found()

    def keep(self, role: str, form: Any) -> Any:
        self._forms[role] = weakref.ref(form)
        return form

    def share_among_casts(self, cast: "TensorInfo", dtype: Hashable) -> None:
        """Give all casts of this tensor to one dtype the same forms. Autocast makes a cast for each reader."""
        cast._forms = self._casts.setdefault(dtype, cast._forms)


class TensorInfos:
    """Looks up a `TensorInfo` by storage."""

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, dict[Hashable, TensorInfo]] = weakref.WeakKeyDictionary()

    def of(self, x: Tensor) -> TensorInfo:
        """Return x's info. Dense tensors with the same values in the same memory share one, whatever their shapes."""
        infos = self._by_storage.setdefault(x.untyped_storage(), {})
        key = (version(x), x.storage_offset(), x.numel() if is_dense(x) else (x.shape, x.stride()), x.dtype)
        return infos.get(key) or infos.setdefault(key, TensorInfo())
