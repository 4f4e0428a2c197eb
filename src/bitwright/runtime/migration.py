"""Take in what version 0.1 stored, which names the quantizers of its own plan."""

import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import BitwrightWarning
from ..graph.nodes import Graph
from ..plan.builder import build_plan
from ..plan.earlier import carried_ranges, earlier_plans
from ..plan.plan import Plan
from ..plan.settings import Settings
from .observers import Observers, range_names, saved_settings


class Planned(Protocol):
    """What this needs of a `Runtime`."""

    plan: Plan
    settings: Settings
    modules: dict[str, Any]
    observers: Observers
    teacher: tuple[dict[str, Tensor], str] | None

    def change_plan(self, settings: Settings, plan: Plan) -> None: ...


def follow_checkpoint(runtime: Planned, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a checkpoint's observer keys as this model's plan has them, if they come from an earlier plan."""
    is_transformer = runtime.plan.embeddings or runtime.plan.smoothed  # which the names of the ranges may not show
    was_plain = is_transformer and not getattr(saved_settings(stored), "knows_transformers", False)
    if not (names := range_names(stored)) or (names == set(runtime.observers.names) and not was_plain):
        return stored
    old = follow_earlier_plan(runtime, lambda plan: names == {each.name for each in plan.quantizers})
    if old is None or [each.name for each in old.quantizers] == runtime.observers.names:
        return stored
    _warn_of_new_rounding(old, runtime.plan)
    ranges = carried_ranges(old, runtime.plan, torch.stack([stored[each.name] for each in old.quantizers]))
    return {key: x for key, x in stored.items() if key not in names} | dict(
        zip(runtime.observers.names, ranges, strict=True)
    )


def follow_earlier_plan(runtime: Planned, fits: Callable[[Plan], bool]) -> Plan | None:
    """Return the earlier plan of this graph that fits. If that rounded inside frozen norms, stop folding them."""
    if runtime.plan.graph is None:
        return None
    for settings, old in earlier_plans(runtime.plan.graph, runtime.modules, runtime.settings):
        if fits(old):
            if settings != runtime.settings:
                runtime.change_plan(settings, build_plan(runtime.plan.graph, runtime.modules, settings))
            return old
    return None


def carry_pickled_ranges(runtime: Planned, graph: Graph, plan: Plan) -> None:
    observers = runtime.observers
    if (names := [each.name for each in plan.quantizers]) == observers.names:
        return
    for _, old in earlier_plans(graph, runtime.modules, runtime.settings):
        if [each.name for each in old.quantizers] == observers.names:
            ranges = carried_ranges(old, plan, observers.min_max)
            if runtime.teacher is not None:
                state, digest = runtime.teacher
                own = {name for name, each in runtime.modules[""].named_modules() if each is observers}
                carried = {name: carried_ranges(old, plan, state[name]) for name in own}
                runtime.teacher = state | carried, digest
            observers.resize(names)
            observers.min_max.copy_(ranges)
            return


def _warn_of_new_rounding(old: Plan, new: Plan) -> None:
    was_float = {label for label, _ in old.floats}
    if labels := [site.label for site in new.sites if site.label in was_float and (site.inputs or site.inner)]:
        message = (
            f"Version 0.1 trained {len(labels)} of the model's ops in float, such as {labels[0]}. They now compute as "
            "the chip does, so the outputs move. Call bitwright.calibrate(), and fine-tune or train a little more."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=1)
