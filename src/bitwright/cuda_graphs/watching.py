"""Watch one eager forward, op by op, for what a CUDA graph cannot hold, and for the memory that it would depend on."""

import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from ..graph.inputs import tensors_in
from ..saved_tensors import foreign_hooks
from ..torch_internals import DispatchMode, written_arguments
from .python_state import is_library

_aten = torch.ops.aten
_COPIES = (_aten._to_copy.default, _aten.copy_.default)
_INDEXING = ("index", "index_put", "index_put_")


class Watcher(DispatchMode):
    """Finds the first `obstacle` to a capture, and the tensors that are neither arguments nor made by the forward."""

    def __init__(self, inputs: list[Tensor], device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.obstacle: str | None = None
        self.read: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.written: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.on_host: list[Tensor] = []  # a graph holds their values, and not their addresses
        self.is_random = False
        self._inputs = weakref.WeakSet(x.untyped_storage() for x in inputs)
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _TensorHooks(self), self:
            yield

    def refuse(self, obstacle: str | None) -> None:
        """Note the first obstacle, and the line of the model's code at which it came up."""
        if self.obstacle is None and obstacle is not None:
            lines = (each for each in traceback.walk_stack(None) if not is_library(each[0].f_globals.get("__name__")))
            places = (f" ({Path(frame.f_code.co_filename).name}, line {line})" for frame, line in lines)
            self.obstacle = obstacle + next(places, "")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if self.obstacle is None:
            given, made = tensors_in((args, kwargs)), tensors_in(result)
            if any(x.layout != torch.strided or x.is_nested for x in given + made):
                self.refuse("it uses sparse or nested tensors")
            else:
                self.refuse(self._obstacle_in(op, args, given, made) or self._note(op, args, kwargs, given, made))
        return result

    def _obstacle_in(self, op: Any, args: Any, given: list[Tensor], made: list[Tensor]) -> str | None:
        name, devices = op.overloadpacket.__name__, {x.device for x in given + made if not x.is_meta}
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.is_random = True
            if self.device not in devices:
                return f"it draws random numbers on the CPU, in {name}"
        if self.device not in devices:
            return None
        if foreign_hooks() is not None or (op.namespace == "c10d"):
            return (
                "it talks to other ranks" if op.namespace == "c10d" else "it uses checkpointing or saved-tensor hooks"
            )
        if name in _INDEXING:
            waits = any(x.dtype == torch.bool for x in tensors_in(args[1])) and (name == "index" or args[2].dim() > 0)
        else:
            waits = torch.Tag.data_dependent_output in op.tags or name in ("nonzero", "masked_select", "nms")
        if waits:
            return f"it waits for the GPU, in {'item() or a condition' if name == '_local_scalar_dense' else name}"
        if any(x.device != self.device and not x.is_meta and (x.dim() or op in _COPIES) for x in given + made):
            return "it copies a tensor between the GPU and another device"
        return None

    def _note(self, op: Any, args: Any, kwargs: Any, given: list[Tensor], made: list[Tensor]) -> str | None:
        if (kwargs or {}).get("generator") is not None:
            return "it draws from a generator of its own"
        outside = [x for x in given if not x.is_meta and x.untyped_storage() not in self._made]
        if op is _aten.lift_fresh.default:  # from torch.tensor()
            outside = []
        storages = {x.untyped_storage() for x in outside}
        self._made.update({x.untyped_storage() for x in made} - storages)
        self.on_host += [x.detach() for x in outside if x.device != self.device]
        self.read.update(each for each in storages if each.device == self.device and each not in self._inputs)
        for x in tensors_in(written_arguments(op, args, kwargs or {})):
            if (storage := x.untyped_storage()) in self._inputs:
                return "it writes into its input"
            if storage in storages:
                self.written.add(storage)
                if x.device != self.device:
                    return "it writes into a tensor on the CPU"
        return None


class _TensorHooks(TorchFunctionMode):
    """Notices a forward that asks for a gradient of one of its tensors, which no ATen op shows."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.register_hook, Tensor.retain_grad):
            self.watcher.refuse("its forward puts a hook on a tensor")
        return func(*args, **kwargs or {})
