"""What is noted of a tensor and its memory, so that the readers of one share a form, and it is counted once."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ..kernels.strides import dense_strides, fills_block


class TensorInfo:
    """What a forward has done with one tensor."""

    __slots__ = ("_forms", "is_counted", "is_dense", "is_exact")

    def __init__(self, is_dense: bool = True) -> None:
        self.is_dense, self.is_counted, self.is_exact = is_dense, False, False
        self._forms: dict[Hashable, Any] = {}  # held weakly, so that autograd decides when they are freed

    def form(self, role: str) -> Any:
        found = self._forms.get(role)
        return None if found is None else found()

    def keep(self, role: str, form: Any) -> Any:
        self._forms[role] = weakref.ref(form)
        return form

    def strides_of_codes(self, x: Tensor) -> tuple[int, ...]:
        """Return the strides with which x, which this describes, is restored from codes."""
        return x.stride() if self.is_dense else dense_strides(x)

    def share_among_casts(self, cast: "TensorInfo", dtype: Hashable) -> None:
        """Give all casts of this tensor to one dtype the same forms. Autocast makes a cast for each reader."""
        cast._forms = self._forms.setdefault(dtype, cast._forms)


class Memory(weakref.ref[Any]):
    """One version of one storage, which it refers to weakly."""

    __slots__ = ("computed", "infos", "key", "projection", "upcast_from", "version")
    key: int
    version: int
    infos: dict[Hashable, TensorInfo]
    computed: Any  # how a chain filled it
    projection: Any  # or how a wide Linear did
    upcast_from: tuple[Tensor, int] | None  # the tensor that it is the float32 copy of, and that one's version

    def info(self, x: Tensor) -> TensorInfo:
        """Return x's info. Dense tensors with the same values in this memory share one, whatever their shapes."""
        dense = x.is_contiguous() or fills_block(x.shape, x.stride())
        key = (x.storage_offset(), x.numel() if dense else (x.shape, x.stride()), x.dtype)
        return self.infos.get(key) or self.infos.setdefault(key, TensorInfo(dense))
