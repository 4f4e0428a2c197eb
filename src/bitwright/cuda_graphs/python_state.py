"""What a forward can read besides its arguments. A graph is replayed only while all of that is as it was captured.

That is every module's attributes, and the globals, closures and objects' attributes that the model's own code names.
"""

import argparse
import itertools
import random
import sys
from collections import UserDict, UserList, deque
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from functools import cache, partial
from operator import attrgetter, is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..torch_internals import BOOKKEEPING, FORWARD_HOOKS, has_hooks

PLAIN: tuple[type, ...] = (type(None), int, float, complex, str, bytes, range, slice, Enum, np.generic)
PLAIN += (torch.dtype, torch.device, torch.Size, torch.memory_format)
# Their code does what its arguments say, so it is not read.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "bitwright", "triton", "numba"}
_MAX_DEPTH, _MAX_ITEMS = 6, 1024  # past these, only a value's identity counts, and a container's length
# Methods that run though no code names them: an autograd function's, and all special ones but these.
_IMPLIED = ("forward", "backward", "setup_context")
_NOT_IMPLIED = ("init", "new", "post_init", "init_subclass", "repr", "setstate", "getstate", "deepcopy", "reduce_ex")
_tensor_kind = attrgetter("shape", "dtype", "requires_grad")


class PythonState:
    """One reading of a model's Python state. `holds` is quick, and tells whether another reading would be the same."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.modules, self.device = dict(model.named_modules()), device
        self.hooked: str | None = None  # a module, other than the model itself
        self.values: dict[str, Any] = {}  # by a label for messages
        self.tensors: list[Tensor] = []
        self.opaque: list[Any] = []  # are known by their ids, which must not be reused
        self._seen = {id(each) for each in self.modules.values()}
        self._containers: list[Collection[Any]] = []
        self._sized: list[Collection[Any]] = []  # namespaces, in which a name may appear
        self._entries: list[tuple[Any, str, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._mutable: list[tuple[Any, Any]] = []
        self._names = set(_IMPLIED)
        self._namespaces: list[tuple[Any, str, int, set[str]]] = []
        for path, module in self.modules.items():
            self._visit_module(module, path or "model", 0)
        while self._visit_named():
            pass
        self._sized += [space for space, *_ in self._namespaces if not isinstance(space, _Slots) or space.names]
        self._sized += self._containers
        self._lengths = list(map(len, self._sized))
        self._filled = [each for each in self._containers if 0 < len(each) <= _MAX_ITEMS]
        self._items = list(itertools.chain.from_iterable(self._filled))
        self.key = hash(tuple(self.values.items()))

    def holds(self) -> bool:
        return (
            list(map(len, self._sized)) == self._lengths
            and all(map(is_, itertools.chain.from_iterable(self._filled), self._items))
            and all(space.get(name) is value for space, name, value in self._entries)
            and all(_contents(cell) is value for cell, value in self._cells)
            and all(_inner_state(each) == value for each, value in self._mutable)
        )

    def change(self) -> str | None:
        """Return the label of a value that has changed since this reading."""
        return None if self.holds() else self.difference(PythonState(self.modules[""], self.device))

    def tensor_key(self) -> int:
        """Hash where the tensors are now, and their layouts. `.to()` changes those inside the same Parameter."""
        tensors = self.tensors
        return hash((*map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors), *map(_tensor_kind, tensors)))

    def difference(self, other: "PythonState") -> str | None:
        """Return the label of a value that differs. A tensor differs if it is another object."""
        labels = [label for label in self.values | other.values if self.values.get(label) != other.values.get(label)]
        if not labels:
            places = [label for label, value in self.values.items() if value is Tensor]
            labels = [label for label, a, b in zip(places, self.tensors, other.tensors, strict=True) if a is not b]
        return labels[0].strip() if labels else None

    def _visit_module(self, module: nn.Module, label: str, depth: int) -> None:
        if self.hooked is None and module is not self.modules[""] and has_hooks(module):
            self.hooked = label
        self._containers.append(vars(module).values())
        self.values[label] = id(type(module))
        self._visit(type(module), type(module).__name__, depth)
        for name, value in vars(module).items():
            if name in FORWARD_HOOKS:  # `hooked` tells of them
                self._containers.append(value)
            elif name not in BOOKKEEPING:
                self._visit(value, f"{label}.{name}", depth + 1)

    def _visit(self, value: Any, label: str, depth: int) -> None:
        while label in self.values:
            label += " "
        if isinstance(value, PLAIN):
            self.values[label] = repr(value)
        elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            self.values[label] = Tensor
            self.tensors.append(value)
            if value.is_cpu and value.device != self.device:  # Python can read its values without any op
                self.values[f"{label}.data"] = inner = _inner_state(value)
                self._mutable.append((value, inner))
        elif isinstance(value, list | tuple | dict | set | frozenset | deque) and depth < _MAX_DEPTH:
            self._visit_container(value, label, depth)
        elif (inner := _inner_state(value)) is not None:
            self.values[label] = inner
            self._mutable.append((value, inner))
        else:
            self.values[label] = id(value)
            self.opaque.append(value)
            if id(value) not in self._seen and depth < _MAX_DEPTH:
                self._seen.add(id(value))
                self._visit_object(value, label, depth)

    def _visit_container(self, value: Any, label: str, depth: int) -> None:
        self.values[label] = len(value)
        if id(value) in self._seen:
            return
        if not isinstance(value, tuple):
            self._seen.add(id(value))
            self._containers += [dict.values(value), dict.keys(value)] if isinstance(value, dict) and value else [value]
        if not is_library(type(value).__module__):
            self._visit_object(value, label, depth)
        if len(value) <= _MAX_ITEMS:
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                self._visit(item, f"{label}[{key!r}]", depth + 1)

    def _visit_object(self, value: Any, label: str, depth: int) -> None:
        if isinstance(value, nn.Module):
            self._visit_module(value, label, depth)
        elif isinstance(value, UserDict | UserList) and is_library(type(value).__module__):
            self._visit_entry(vars(value), "data", label, depth)
        elif isinstance(value, partial):
            self._visit((value.func, *value.args, *value.keywords.values()), label, depth)
        elif isinstance(value, MethodType):
            self._visit((value.__func__, value.__self__), label, depth)
        elif isinstance(value, property | staticmethod | classmethod):
            self._visit(value.fget if isinstance(value, property) else value.__func__, label, depth)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, type):
            for each in value.__mro__:
                if not is_library(each.__module__) and (each is value or id(each) not in self._seen):
                    self._seen.add(id(each))
                    self._namespaces.append((vars(each), f"{each.__name__}.", 0, set()))
        elif isinstance(value, ModuleType):
            if not is_library(value.__name__):
                self._namespaces.append((vars(value), f"{value.__name__}.", depth, set()))
        elif isinstance(value, SimpleNamespace | argparse.Namespace) or not is_library(type(value).__module__):
            self._visit(type(value), type(value).__name__, depth)
            if isinstance(value, UserDict | UserList):
                self._names.add("data")
            for space in (getattr(value, "__dict__", {}), _Slots(value)):
                self._namespaces.append((space, f"{label}.", depth, set()))

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        if is_library(function.__globals__.get("__name__")):
            self._visit(vars(function).get("__wrapped__"), function.__name__, depth)  # as under @torch.no_grad()
            return
        names = dict.fromkeys(_names_in(function.__code__))
        self._names.update(names)
        if id(function.__globals__) not in self._seen:
            self._seen.add(id(function.__globals__))
            self._sized.append(function.__globals__)
        for name in names:
            if name in function.__globals__:
                self._visit_entry(function.__globals__, name, name, depth)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._cells.append((cell, _contents(cell)))
            self._visit(_contents(cell), name, depth + 1)

    def _visit_named(self) -> bool:
        """Visit the attributes that the code read so far names. Return whether there were new ones."""
        count = len(self._entries)
        for space, prefix, depth, done in self._namespaces:
            named = (name for name in space if name in self._names or _is_special(name, space))
            for name in [name for name in named if name not in done and name not in ("__init__", "__dict__")]:
                done.add(name)
                self._visit_entry(space, name, prefix + name, depth)
        return len(self._entries) > count

    def _visit_entry(self, space: Any, name: str, label: str, depth: int) -> None:
        self._entries.append((space, name, space[name]))
        self._visit(space[name], label, depth + 1)


class _Slots(Mapping[str, Any]):
    """The attributes that an object keeps outside its `__dict__`."""

    def __init__(self, owner: Any) -> None:
        members = (
            each for kind in type(owner).__mro__ if not is_library(kind.__module__) for each in vars(kind).items()
        )
        self.owner, self.names = owner, [name for name, each in members if isinstance(each, MemberDescriptorType)]

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _is_special(name: Any, space: Mapping[str, Any]) -> bool:
    is_dunder = isinstance(name, str) and name.startswith("__") and name.endswith("__")
    return is_dunder and name.strip("_") not in _NOT_IMPLIED and isinstance(space[name], FunctionType)


@cache
def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as for getattr
            yield constant


def _contents(cell: CellType) -> Any:
    return None if cell == CellType() else cell.cell_contents


def _inner_state(value: Any) -> Any:
    """Return the state of an object that changes without any assignment, or None if it is of another kind."""
    if isinstance(value, Tensor):
        return (
            repr(value.tolist())
            if value.is_cpu and value.layout == torch.strided and value.numel() <= _MAX_ITEMS
            else None
        )
    if isinstance(value, np.ndarray):
        return value.shape, hash(value.flat[:_MAX_ITEMS].tobytes())
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, random.SystemRandom):
        return value.random()
    if isinstance(value, random.Random):
        return hash(value.getstate())
    if isinstance(value, np.random.RandomState):
        return _numpy_state(value)
    return repr(value.bit_generator.state) if isinstance(value, np.random.Generator) else None


def global_randomness() -> tuple[Any, ...]:
    """Return the state of Python's and NumPy's global generators."""
    return random.getstate(), _numpy_state(np.random)


def _numpy_state(generator: Any) -> int:
    state = generator.get_state(legacy=False)
    return hash((state["has_gauss"], *(np.asarray(each).tobytes() for each in state["state"].values())))
