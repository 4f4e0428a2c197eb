"""Route every module's `forward` through an interceptor that knows which module is making each torch call."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.jit import ScriptModule
from torch.overrides import TorchFunctionMode

from ..errors import BitwrightWarning
from ..torch_internals import dynamo_is_watching, pickled_by_name, run_while_tracing, show_to_modes_when_traced
from .composite import COMPOSITES
from .ops import OPS_BY_FUNCTION

Forward = Callable[..., Any]
_INSPECTED = frozenset(
    f"__{name}__" for name in ("name", "qualname", "doc", "self", "code", "defaults", "annotations", "globals")
)


class _Thread(threading.local):
    def __init__(self) -> None:
        # No class attribute: torch 2.11's compiler would read that in place of the thread's own value.
        self.interceptor: Interceptor | None = None


_thread = _Thread()


def is_intercepting() -> bool:
    return _thread.interceptor is not None


@run_while_tracing
def _see_every_op() -> None:
    functions = (*OPS_BY_FUNCTION, *COMPOSITES, F.embedding)
    show_to_modes_when_traced(each for each in functions if inspect.isfunction(each) or inspect.isbuiltin(each))


class Owner(Protocol):
    def run_outermost(self, module: nn.Module, path: str, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Run a module that was called from outside the model, inside a new interceptor."""


class Interceptor(TorchFunctionMode):
    """Receives every torch call of one outermost forward."""

    def __init__(self, owner: Owner) -> None:
        super().__init__()
        self.owner = owner
        self.path = ""  # of the module whose own code is running
        self.compiling = torch.compiler.is_compiling()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.compiling:
            _see_every_op()
        outer, _thread.interceptor = _thread.interceptor, self
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            _thread.interceptor = outer

    def run_module(self, module: nn.Module, path: str, forward: Forward, args: Any, kwargs: Any) -> Any:
        outer, self.path = self.path, path
        try:
            return forward(module, *args, **kwargs)
        finally:
            self.path = outer

    def intercept(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def run_part(self, function: Callable[..., Any], *args: Any) -> Any:
        """Intercept one of the calls that a composite is spelled out into."""
        return self.intercept(function, args, {})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _thread.interceptor is not self:  # another model runs inside this one's forward
            return func(*args, **(kwargs or {}))
        if not self.compiling and is_dynamo_compiling():
            return uncompiled(self.intercept)(func, args, kwargs or {})
        return self.intercept(func, args, kwargs or {})


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make the function run eagerly, with a warning. An interceptor's state cannot pass between compiled graphs."""
    message = "A prepared model compiles only as one graph, so this one runs eagerly. Pass fullgraph=True to see why."
    warnings.warn(message, BitwrightWarning, stacklevel=1)
    return torch.compiler.disable(function)


@pickled_by_name
def intercepted_forward(
    owner: Owner, module: nn.Module, path: str, custom: Forward | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Stand in for a module's `forward`. `custom` is the one that was set on the instance before, if any."""
    if args and args[0] is module:  # Accelerate binds what it takes for a plain function
        args = args[1:]
    forward = type(module).forward if custom is None else partial(_custom_forward, custom)
    interceptor = _thread.interceptor
    if interceptor is not None and interceptor.owner is owner:
        if not interceptor.compiling and is_dynamo_compiling():  # a compiled part of a model that is not
            return uncompiled(interceptor.run_module)(module, path, forward, args, kwargs)
        return interceptor.run_module(module, path, forward, args, kwargs)
    if torch.compiler.is_compiling():
        # Dynamo cannot resume inside a `try`. So after a graph break it runs this function eagerly from its start.
        try:
            return owner.run_outermost(module, path, forward, args, kwargs)
        finally:
            _thread.interceptor = interceptor
    run = uncompiled(owner.run_outermost) if dynamo_is_watching() else owner.run_outermost
    return run(module, path, forward, args, kwargs)


def _custom_forward(custom: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return custom(*args, **kwargs)


@pickled_by_name
class InterceptedForward(partial[Any]):
    """`intercepted_forward` with its first four arguments. To whoever inspects it, it is the module's own forward.

    It has no `__wrapped__` or `__func__`, through which other libraries would call past it.
    """

    @property
    def original(self) -> Forward:
        _, module, _, custom = self.args
        return MethodType(type(module).forward, module) if custom is None else custom

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)

    def __getattribute__(self, name: str) -> Any:
        return getattr(self.original, name) if name in _INSPECTED else super().__getattribute__(name)


def our_forward(module: nn.Module) -> partial[Any] | None:
    """Return the module's forward if it is ours. Another library may have wrapped it since, as for autocast."""
    forward = vars(module).get("forward")
    while forward is not None and not (isinstance(forward, partial) and forward.func is intercepted_forward):
        forward = getattr(forward, "__func__", None) or getattr(forward, "__wrapped__", None)
    return forward


def owner_of(module: nn.Module) -> Owner | None:
    ours = our_forward(module)
    return None if ours is None else ours.args[0]


def is_root(module: nn.Module) -> bool:
    """Return whether the module is a whole model that has an owner."""
    ours = our_forward(module)
    return ours is not None and not ours.args[2]


def attach(modules: Iterable[tuple[str, nn.Module]], owner: Owner) -> None:
    """Wrap the forward of each module. That is not only the root, so that a part of the model can be called alone.

    A partial of a plain function survives pickling, `deepcopy` and `torch.export`. Forward hooks would leave the
    interceptor on after Ctrl-C.
    """
    for path, module in modules:
        ours = our_forward(module)
        if ours is not None and ours.args[1] is module:  # changed in place, since others may hold or wrap it
            ours.__setstate__((intercepted_forward, (owner, module, path, ours.args[3]), {}, None))  # type: ignore[attr-defined]
        else:
            _replace_forward(module, path, owner)


def _replace_forward(module: nn.Module, path: str, owner: Owner) -> None:
    if not isinstance(module, ScriptModule):
        ours = our_forward(module)
        custom = vars(module).get("forward") if ours is None else ours.args[3]
        vars(module)["forward"] = InterceptedForward(intercepted_forward, owner, module, path, custom)


def detach(modules: Iterable[nn.Module]) -> None:
    """Undo `attach`."""
    for module in modules:
        if (ours := our_forward(module)) is not None:
            _set_forward(module, ours.args[3])


@contextmanager
def attached(model: nn.Module, owner: Owner) -> Iterator[None]:
    """Attach for the length of a block, in place of any other owner."""
    before = [(module, vars(module).get("forward")) for module in model.modules()]
    try:
        for path, module in model.named_modules():
            _replace_forward(module, path, owner)
        yield
    finally:
        for module, forward in before:
            _set_forward(module, forward)


def _set_forward(module: nn.Module, forward: Forward | None) -> None:
    if forward is None:
        vars(module).pop("forward", None)
    else:
        vars(module)["forward"] = forward
