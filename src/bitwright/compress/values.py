"""Find the `Value` that a tensor of the forward is, or is a view of."""

import weakref
from typing import Any

from torch import Tensor

from ..kernels.strides import dense_strides, is_dense
from ..torch_internals import version
from .replay import EXACT, Computed, Input, View
from .sharing import TensorInfos

INPUT_ROLE = "chain input"  # of the codes that a chain may start from
_MAX_STEPS = 64


class Values:
    """One block's record of chains. An entry lasts as long as its tensor's memory."""

    def __init__(self, infos: TensorInfos) -> None:
        self.infos = infos
        self._computed: weakref.WeakKeyDictionary[Any, tuple[int, Computed]] = weakref.WeakKeyDictionary()
        self._projections: weakref.WeakKeyDictionary[Any, tuple[int, Computed]] = weakref.WeakKeyDictionary()
        self._upcasts: weakref.WeakKeyDictionary[Any, tuple[int, int, Tensor]] = weakref.WeakKeyDictionary()

    def computed(self, x: Tensor) -> View | None:
        """Return x as a view of a recorded op's result, or None."""
        return _view_in(self._computed, x)

    def known(self, x: Tensor) -> View | None:
        """Return x as a view of a value, if some chain has it."""
        return self.computed(x) or _view_of_input(self.infos.of(x).form("value"), x)

    def view(self, x: Tensor, source: Any = None) -> View:
        """Return x as a view of a value. If it is no op's result, a chain starts here."""
        if (found := self.computed(x)) is not None:
            return found
        own = _unexpanded(x)
        info = self.infos.of(own)
        if (root := info.form("value")) is None:
            root = info.keep("value", Input(own, info, source or x.grad_fn))
            root.needs_gradient = x.requires_grad or source is not None
            if self._projections and (projected := _view_in(self._projections, own)) is not None:
                root.projection = projected
        return View(root, x.shape, x.stride() if is_dense(own) else None)

    def record(self, x: Tensor, value: Computed) -> None:
        """Note how x was computed, unless that would hold more memory than x takes, as in a residual sum."""
        inputs = value.inputs
        if value.steps <= _MAX_STEPS and (len(inputs) == 1 or all(map(is_needed, inputs))) and _fills_storage(x):
            self._computed[x.untyped_storage()] = version(x), value

    def record_projection(self, x: Tensor, value: Computed) -> None:
        if _fills_storage(x):
            self._projections[x.untyped_storage()] = version(x), value

    def record_upcast(self, x: Tensor, source: Tensor) -> None:
        self._upcasts[x.untyped_storage()] = version(x), version(source), source

    def upcast_from(self, x: Tensor) -> Tensor | None:
        """Return the tensor of a half type, with its autograd history, of which x's memory is the float32 copy."""
        found = self._upcasts.get(x.untyped_storage())
        return found[2] if found is not None and found[:2] == (version(x), version(found[2])) else None

    def is_projected(self, x: Tensor) -> bool:
        view = self.computed(x)
        return (
            _view_in(self._projections, x) is not None
            if view is None
            else all(root.projection for root in view.value.inputs)
        )

    def forget(self, x: Tensor) -> None:
        """Drop the record of a tensor that may be written to without a change in its version."""
        for table in (self._computed, self._projections, self._upcasts):
            table.pop(x.untyped_storage(), None)

    def living(self) -> set[Computed]:
        """Return the values whose tensors are still in memory."""
        return {value for _, value in self._computed.values()}

    def clear(self) -> None:
        self._computed.clear()
        self._projections.clear()
        self._upcasts.clear()


def is_needed(root: Input) -> bool:
    """Return whether backward will keep the tensor in some form."""
    return root.is_wanted or root.bits is not None or root.info.is_exact


def is_kept(root: Input) -> bool:
    """Return whether the input has its final form. It takes the one that another op has kept of it, if there is one."""
    if root.bits is None and root.saved.is_intact():
        if (codes := root.info.form(INPUT_ROLE)) is not None:
            root.saved.replace(codes, dense_strides(root.saved.restore()))
            root.keep(codes.bits)
        elif root.info.is_exact:
            root.keep(EXACT)
    return root.bits is not None and (root.saved.form is not None or root.saved.is_intact())


def _fills_storage(x: Tensor) -> bool:
    return x.nbytes == x.untyped_storage().nbytes() and is_dense(x)


def _view_in(table: "weakref.WeakKeyDictionary[Any, tuple[int, Computed]]", x: Tensor) -> View | None:
    found = table.get(x.untyped_storage())
    if found is None or found[0] != version(x) or found[1].dtype != x.dtype:
        return None
    return View(found[1], x.shape, x.stride(), x.storage_offset())


def _view_of_input(root: Input | None, x: Tensor) -> View | None:
    return None if root is None else View(root, x.shape, x.stride() if is_dense(x) else None)


def _unexpanded(x: Tensor) -> Tensor:
    if 0 not in (strides := x.stride()):
        return x
    return x.detach().as_strided(
        [size if stride else 1 for size, stride in zip(x.shape, strides, strict=True)], strides
    )
