"""Find what is known of a tensor of the forward: its memory's entry, and the `Value` that it is a view of."""

from typing import Any

from torch import Tensor

from ..kernels.strides import is_dense
from ..torch_internals import eager_version, has_storage
from .codecs import MAX_CHAIN_STEPS
from .replay import Computed, Input, View
from .sharing import Memory, TensorInfo

_ROLE, _ATTENDED = "value", "attention's output"


class Values:
    """One block's tensors, with the chains that computed them. An entry lasts until its memory changes or is freed."""

    def __init__(self) -> None:
        table: dict[int, Memory] = {}
        self._table, self._remove = table, lambda memory: table.pop(memory.key, None)
        self._attended: TensorInfo | None = None

    def of(self, x: Tensor) -> Memory:
        storage, now = x.untyped_storage(), eager_version(x)
        memory = self._table.get(id(storage))
        if memory is None or memory.version != now:
            memory = self._table[id(storage)] = Memory(storage, self._remove)
            memory.key, memory.version, memory.infos = id(storage), now, {}
            memory.computed = memory.projection = memory.upcast_from = None
        return memory

    def info(self, x: Tensor) -> TensorInfo:
        return self.of(x).info(x)

    def is_exact(self, x: Tensor) -> bool:
        """Return whether an op keeps x as it is."""
        return id(x.untyped_storage()) in self._table and self.of(x).info(x).is_exact

    def computed(self) -> set[Any]:
        """Return the chains' values that are still in memory."""
        return {memory.computed for memory in list(self._table.values())} - {None}

    def clear(self) -> None:
        self._table.clear()

    def known(self, x: Tensor) -> View | None:
        """Return x as a view of a value, if some chain has it."""
        memory = self._table.get(id(x.untyped_storage()))
        if memory is None or memory.version != eager_version(x):
            return None
        if (value := memory.computed) is not None and value.dtype == x.dtype:
            return View(value, x.shape, x.stride(), x.storage_offset())
        root = (info := memory.info(x)).form(_ROLE)
        return None if root is None else View(root, x.shape, x.stride() if info.is_dense else None)

    def offer_to_layers(self, output: Input) -> None:
        """Let a layer read attention's output from its second run, until the next attention comes.

        Backward holds that run's tensors from the layer until the attention, so never those of two.
        """
        self._attended = output.info
        output.info.keep(_ATTENDED, output)

    def for_layer(self, x: Tensor) -> View | None:
        """Return a layer's input as a view of a value, if a chain has it or attention offers it."""
        if (view := self.known(x)) is not None or self._attended is None or self.info(x) is not self._attended:
            return view
        output = self._attended.form(_ATTENDED)
        return None if output is None else View(output, x.shape, x.stride())

    def view(self, x: Tensor, source: Any = None, starts: bool = False) -> View:
        """Return x as a view of a value. If it is no op's result, or with `starts`, a chain starts here."""
        memory, strides = self.of(x), x.stride()
        if (value := memory.computed) is not None and value.dtype == x.dtype and not starts:
            return View(value, x.shape, strides, x.storage_offset())
        own = x
        if 0 in strides:  # it is expanded
            own = x.detach().as_strided(
                [size if step else 1 for size, step in zip(x.shape, strides, strict=True)], strides
            )
        info = memory.info(own)
        if (root := info.form(_ROLE)) is None:
            root = info.keep(_ROLE, Input(own, info, source or x.grad_fn))
            root.needs_gradient, root.projection = root.needs_gradient or x.requires_grad, memory.projection
        return View(root, x.shape, strides if info.is_dense else None)

    def forget(self, x: Tensor) -> None:
        """Trust nothing that was noted of x's memory, since it may be written to without a change in its version."""
        if type(x) is Tensor and has_storage(x) and (memory := self._table.get(id(x.untyped_storage()))) is not None:
            memory.computed = memory.projection = memory.upcast_from = self._attended = None
            for info in memory.infos.values():
                if (root := info.form(_ROLE)) is not None and root.bits is None:
                    root.saved.version = -1

    def record(self, x: Tensor, value: Computed) -> None:
        """Note how x was computed, unless that would hold more memory than x takes, as in a residual sum."""
        inputs = value.inputs
        if (
            value.steps <= MAX_CHAIN_STEPS
            and (len(inputs) == 1 or all(map(Input.is_needed, inputs)))
            and fills_storage(x)
        ):
            memory = self.of(x)
            memory.computed = value
            value.info = memory.infos.setdefault((0, x.numel(), value.dtype), value.info)


def fills_storage(x: Tensor) -> bool:
    return x.nbytes == x.untyped_storage().nbytes() and (x.is_contiguous() or is_dense(x))
