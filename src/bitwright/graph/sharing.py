"""Modules that two models hold. Interception changes a module, so the prepared model takes shallow copies of those."""

import gc
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from types import FrameType, MethodType

from torch import nn

from ..torch_internals import DropoutBase, children_of, is_built, shallow_copy
from .intercept import Owner, detach, owner_of
from .trace import evaluating


def shared_modules(
    model: nn.Module, candidates: Iterable[nn.Module], owner: Owner | None, former: Collection[nn.Module]
) -> set[nn.Module]:
    """Return the candidates that others hold too. `owner` is the model's own, and `former` the modules that it had."""
    own = {each for each in candidates if each is not model and is_built(each)}
    shared = {each for each in own if owner_of(each) not in (None, owner)} | _held_by_classes(model, own)
    if _held_by_others(model, own - shared, former):
        gc.collect()  # a dead model holds nothing
        shared |= _held_by_others(model, own, former)
    return shared


def called_directly(model: nn.Module, shared: set[nn.Module], run: Callable[[], object]) -> set[nn.Module]:
    """Return those that a copy cannot replace, because `run` calls them through another reference, such as a list."""
    watched = {each for module in shared for each in module.modules() if is_built(each) and not _is_plain(each)}
    if not watched:
        return set()
    called, originals = set[nn.Module](), nn.ModuleList(shared)
    with ExitStack() as stack:
        stack.enter_context(unshared(model, shared, lasts=False))
        stack.enter_context(evaluating(originals))
        for each in watched:
            stack.enter_context(each.register_forward_pre_hook(lambda module, args: called.add(module)))
        run()
    return {module for module in shared if not called.isdisjoint(module.modules())}


def _is_plain(module: nn.Module) -> bool:
    """Return whether the module acts as a function does, like an activation."""
    has_state = any(True for _ in chain(module.parameters(), module.buffers(), module.children()))
    return not has_state and not isinstance(module, DropoutBase)


@contextmanager
def unshared(model: nn.Module, shared: set[nn.Module], lasts: bool = True) -> Iterator[dict[nn.Module, nn.Module]]:
    """Put a copy in place of each shared module, and yield the copies. An error undoes it."""
    twins = {each: _twin(each) for module in shared for each in module.modules() if is_built(each)}
    places = [
        (children_of(parent), name, child)
        for parent in [*(each for each in model.modules() if each not in twins), *twins.values()]
        for name, child in children_of(parent).items()
        if child in twins
    ]
    try:
        for children, name, child in places:
            children[name] = twins[child]
        yield twins
    except BaseException:
        lasts = False
        raise
    finally:
        for children, name, child in () if lasts else places:
            children[name] = child


def _twin(module: nn.Module) -> nn.Module:
    twin = shallow_copy(module)
    detach([twin])
    if isinstance(forward := vars(twin).get("forward"), MethodType) and forward.__self__ is module:
        vars(twin)["forward"] = MethodType(forward.__func__, twin)
    return twin


def _held_by_others(model: nn.Module, own: set[nn.Module], former: Collection[nn.Module]) -> set[nn.Module]:
    """Return those that are children of a module outside the model. One that holds the model too only wraps it."""
    known, found = {*map(id, model.modules()), *map(id, former)}, set[nn.Module]()
    for each in gc.get_objects():
        if issubclass(type(each), nn.Module) and id(each) not in known and is_built(each):
            held = own.intersection(children_of(each).values())
            if held and not any(inner is model for inner in each.modules()):
                found |= held
    return found


def _held_by_classes(model: nn.Module, own: set[nn.Module]) -> set[nn.Module]:
    """Return those that every later instance of a class will get: its attributes, and its default arguments."""
    values = []
    for kind in {base for each in model.modules() for base in type(each).__mro__}:
        values += [*vars(kind).values(), *(getattr(vars(kind).get("__init__"), "__defaults__", None) or ())]
    return {each for each in values if isinstance(each, nn.Module) and each in own}


def is_called_by_another_model(module: nn.Module, owner: Owner) -> bool:
    """Return whether an activation, or the like, now serves a model that was built later."""
    if not _is_plain(module):
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        first = frame.f_code.co_varnames[:1] if frame.f_code.co_name == "forward" else ()
        if first and isinstance(caller := frame.f_locals.get(first[0]), nn.Module):
            with_weights = [each for each in caller.modules() if next(each.parameters(False), None) is not None]
            if with_weights:
                return not any(owner_of(each) is owner for each in with_weights)
        frame = frame.f_back
    return False
