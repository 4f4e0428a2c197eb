"""Add a runtime to a model, replace it, or take it out again."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import ArgumentError, BitwrightWarning
from ..graph.inputs import CallForm, Inputs, tensors_in
from ..graph.intercept import attach, detach, is_root, our_forward, owner_of
from ..graph.nodes import Graph
from ..graph.sharing import called_directly, shared_modules, unshared
from ..graph.trace import as_arguments, trace
from ..graph.ultralytics_models import deployed
from ..plan.annotation import modules_by_path
from ..plan.builder import build_plan
from ..plan.matching import matching_rows
from ..plan.settings import SavedSettings, Settings
from ..torch_internals import BatchNormBase, DropoutBase, children_of, is_built, pickled_by_name, remove_load_hook
from .edits import replaced_paths
from .graph_modules import override_copying, restore_copying
from .migration import follow_checkpoint
from .observers import OBSERVERS, Observers
from .prepared import Runtime, find_runtime, require_plain


def install(model: nn.Module, example_inputs: Any, settings: Settings, graph: Graph | None = None) -> Runtime:
    """Plan a model and make it follow the plan. It is traced unless its `graph` is given.

    A model that is prepared already keeps the ranges that still apply. After an error it is as it was.
    """
    require_plain(model, "prepare")
    former = _former_runtime(model)
    known = [] if former is None else list(former.modules.values())
    with _set_aside(former):
        arguments = as_arguments(model, example_inputs)
        with unshared(model, _modules_to_copy(model, arguments, former, known, settings.batchnorm == "live")):
            with deployed(model):
                graph = graph or trace(model, arguments, spells_out=settings.takes_transformers)
            modules = {path: each for path, each in modules_by_path(model).items() if not isinstance(each, Observers)}
            plan = build_plan(graph, modules, settings)
            device = next(model.parameters(), tensors_in(arguments)[0]).device
            with torch.inference_mode(False):
                saved = SavedSettings.of(settings, graph.inputs[0].shape[1:])
                observers = Observers([each.name for each in plan.quantizers], device, settings.ranges, saved)
                runtime = Runtime(modules, settings, CallForm.of(model, arguments), observers)
                runtime.bind(plan)
                if former is not None and type(former.settings.target) is type(settings.target):
                    observers.take_ranges(
                        former.observers, matching_rows(former.plan, plan, replaced_paths(former.modules, modules))
                    )
                    is_alike = (former.settings.batchnorm, former.settings.ranges) == (
                        settings.batchnorm,
                        settings.ranges,
                    )
                    observers.frozen = former.observers.frozen and is_alike and not observers.lacks_ranges()
    detach(each for each in set(known) - set(model.modules()) if owner_of(each) is former)
    _remove_state(model)
    attach(model.named_modules(), runtime)
    model.register_load_state_dict_pre_hook(check_before_loading)
    observers.join(model)
    for module in modules.values():
        if isinstance(module, torch.fx.GraphModule):
            override_copying(module)
    runtime.follow_edits(model, "")
    return runtime


def _modules_to_copy(
    model: nn.Module, arguments: Inputs, former: Runtime | None, known: list[nn.Module], is_live: bool
) -> set[nn.Module]:
    shared = shared_modules(model, model.modules(), former, known)
    kept = {
        each
        for each in called_directly(model, shared, partial(trace, model, arguments))
        if owner_of(each) in (None, former)
    }
    if kept:
        path = next(path for path, each in model.named_modules() if each in kept)
        message = (
            f"{path!r} also belongs to another model, which must not be run from now on. It cannot be copied, since "
            "this model calls it through a plain list or the like. Use nn.ModuleList, or deep-copy the other "
            "model first."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=4)
    copied = {each for module in shared - kept for each in module.modules()}
    by_mode = (DropoutBase, BatchNormBase) if is_live else (DropoutBase,)
    if paths := [path for path, each in model.named_modules() if each in copied and isinstance(each, by_mode)]:
        message = (
            f"{paths[0]!r} also belongs to another model, so this one now holds a copy, with the same weights. Call "
            "train() and eval() through this model: the other one no longer reaches it."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=4)
    return shared - kept


@pickled_by_name
def check_before_loading(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Refuse a checkpoint that does not belong before any weight is copied. This is a hook on the whole model."""
    for path, module in model.named_modules():
        if isinstance(module, Observers):
            module.check_checkpoint(state_dict, own := f"{prefix}{path}.")
            if (runtime := find_runtime(model, checks_edits=False)) is not None and runtime.observers is module:
                # Torch hands hooks a copy of the caller's dict.
                stored = {key.removeprefix(own): state_dict.pop(key) for key in list(state_dict) if key.startswith(own)}
                state_dict.update({own + key: x for key, x in follow_checkpoint(runtime, stored).items()})


def _former_runtime(model: nn.Module) -> Runtime | None:
    if not isinstance(model, nn.Module):
        return None  # `as_arguments` says what is wrong
    former = find_runtime(model, checks_edits=False)
    if former is not None and our_forward(model) is not None and not is_root(model):
        raise ArgumentError("This is a part of a model that is already prepared. Prepare the whole model again.")
    for path, module in model.named_modules():
        if path and is_root(module):
            raise ArgumentError(
                f"The part {path!r} is already prepared. Build the model from a float one, and prepare it as a whole."
            )
    return former


@contextmanager
def _set_aside(former: Runtime | None) -> Iterator[None]:
    """Retire the runtime, unless the block fails. Another library's wrapper may still call it."""
    if former is None:
        yield
        return
    former.retired = True
    try:
        yield
    except BaseException:
        former.retired = False
        raise


def uninstall(model: nn.Module) -> None:
    """Make a prepared model a float one again, with the weights that it has now."""
    detach(model.modules())
    _remove_state(model)


def _remove_state(model: nn.Module) -> None:
    remove_load_hook(model, check_before_loading)
    for module in list(filter(is_built, model.modules())):
        if isinstance(children_of(module).get(OBSERVERS), Observers):
            delattr(module, OBSERVERS)
        if isinstance(module, torch.fx.GraphModule):
            restore_copying(module)
