"""Add a runtime to a model, replace it, or take it out again."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import ArgumentError
from ..graph.inputs import CallForm, tensors_in
from ..graph.intercept import attach, detach, is_root, owner_of
from ..graph.nodes import Graph
from ..graph.sharing import unshared
from ..graph.trace import as_arguments, trace
from ..plan.annotation import modules_by_path
from ..plan.builder import build_plan
from ..plan.matching import matching_rows
from ..plan.settings import SavedSettings, Settings
from ..torch_internals import children_of, is_built, pickled_by_name, remove_load_hook
from .observers import OBSERVERS, Observers, check_before_loading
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
        with unshared(model, model.modules(), former, known):
            graph = graph or trace(model, arguments)
            modules = {path: each for path, each in modules_by_path(model).items() if not isinstance(each, Observers)}
            plan = build_plan(graph, modules, settings)
            device = next(model.parameters(), tensors_in(arguments)[0]).device
            with torch.inference_mode(False):
                saved = SavedSettings.of(settings, graph.inputs[0].shape[1:])
                observers = Observers([each.name for each in plan.quantizers], device, settings.ranges, saved)
                runtime = Runtime(modules, settings, CallForm.of(model, arguments), observers)
                runtime.bind(plan)
                if former is not None and type(former.settings.target) is type(settings.target):
                    observers.take_ranges(former.observers, matching_rows(former.plan, plan))
    detach(each for each in known if owner_of(each) is former)
    uninstall(model)
    attach(model.named_modules(), runtime)
    model.register_load_state_dict_pre_hook(check_before_loading)
    observers.join(model)
    for module in modules.values():
        if isinstance(module, torch.fx.GraphModule):
            vars(module)["__deepcopy__"] = partial(copy_graph_module, module)
    runtime.follow_edits(model, "")
    return runtime


def _former_runtime(model: nn.Module) -> Runtime | None:
    if not isinstance(model, nn.Module):
        return None  # `as_arguments` says what is wrong
    former = find_runtime(model, checks_edits=False)
    if former is not None and not is_root(model):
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
    remove_load_hook(model, check_before_loading)
    for module in list(filter(is_built, model.modules())):
        if isinstance(children_of(module).get(OBSERVERS), Observers):
            delattr(module, OBSERVERS)
        if isinstance(module, torch.fx.GraphModule):
            vars(module).pop("__deepcopy__", None)


@pickled_by_name
def copy_graph_module(module: torch.fx.GraphModule, memo: dict[int, Any]) -> nn.Module:
    """Deep-copy a GraphModule. Its own way keeps only what its graph names, so the copy would be half prepared."""
    twin = type(module).__deepcopy__(module, memo)
    vars(twin).update(
        forward=copy.deepcopy(vars(module)["forward"], memo), __deepcopy__=partial(copy_graph_module, twin)
    )
    if hasattr(module, OBSERVERS):
        twin.add_module(OBSERVERS, copy.deepcopy(getattr(module, OBSERVERS), memo))
    return twin
