"""The plans under which version 0.1 stored its ranges, and the way from those to today's."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..graph.nodes import Graph, Value
from .builder import build_plan
from .plan import Plan
from .settings import Settings


def earlier_plans(graph: Graph, modules: dict[str, nn.Module], settings: Settings) -> Iterator[tuple[Settings, Plan]]:
    """Yield each plan that may have been stored for this graph, with the settings that continue it."""
    overrides = {glob: each and each.released() for glob, each in settings.overrides.items()}
    has_changed = settings.target.released() is not settings.target
    weights = [site.weights for site in build_plan(graph, modules, settings).sites if site.weights is not None]
    is_merged = any(each.fold.has_branches for each in weights)
    choices = [] if is_merged else [settings]  # branches that were trained apart stay apart
    if settings.takes_transformers:
        choices.append(replace(settings, knows_transformers=False))
    if settings.folds_constants:
        choices.append(replace((choices or [settings])[-1], folds_constants=False))
    for each in choices:
        if each is not settings:
            yield each, build_plan(graph, modules, each)
        if has_changed:
            released = replace(each, target=each.target.released(), overrides=overrides)
            yield each, build_plan(graph, modules, released, rounds_scaled_inputs=True)


def carried_ranges(old: Plan, new: Plan, min_max: Tensor) -> Tensor:
    """Return a (min, max) row for each quantizer of `new`, from those of an earlier plan of the same graph.

    The row of a tensor that was not rounded then is zero, which stands for no range yet.
    """
    assert new.graph is not None
    rows: dict[Value, int] = {}
    carried = min_max.new_zeros(len(new.quantizers), 2)
    for node in new.graph.nodes:
        if (site := old.site_of(node.call)) is not None:
            values = dict(zip(node.positions, node.inputs, strict=False))
            rows.update({values[position]: each.row for position, each in site.inputs if position in values})
    for node in new.graph.nodes:
        if (site := new.site_of(node.call)) is None:
            continue
        values, before = dict(zip(node.positions, node.inputs, strict=False)), old.site_of(node.call)
        for position, quantizer in site.inputs:
            if values.get(position) in rows:
                carried[quantizer.row] = torch.sort(min_max[rows[values[position]]] * quantizer.factor).values
        if before is not None:  # a rewrite that has lost steps has kept its last
            pairs = [*zip(site.inner[::-1], before.inner[::-1], strict=False), (site.output, before.output)]
            for now, then in pairs:
                if now is not None and then is not None:
                    carried[now.row] = min_max[then.row]
    return carried
