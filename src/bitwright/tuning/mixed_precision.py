"""Choose the modules that gain most from wider activations."""

import glob
from collections import defaultdict
from collections.abc import Callable

from torch import nn

from ..graph.nodes import Node, Value
from ..graph.trace import evaluating
from ..plan.annotation import modules_by_path, targets_by_path
from ..plan.folding import find_folds
from ..plan.plan import Plan
from ..plan.settings import Settings
from ..plan.target import Target
from ..runtime.batches import Batches, first_batches
from ..runtime.calibration import calibrate
from ..runtime.observers import OBSERVERS
from ..runtime.prepared import runtime_of
from .sensitivity import sensitivities

_EXAMPLES, _BATCH_SIZE = 48, 4
Benefits = dict[frozenset[str], float]  # the error that goes once all of some modules are wide


def benefits_of_widening(model: nn.Module, batches: Batches, with_weights: bool = False) -> Benefits:
    """Measure a prepared model. This calibrates it. The weights' errors count only if no fine-tuning will follow."""
    few = first_batches(batches, runtime_of(model).form, _EXAMPLES, _BATCH_SIZE)
    calibrate(model, few)
    with evaluating(model):
        errors = {site.index: sum(parts[: 1 + with_weights]) for site, parts in sensitivities(model, few).items()}
    benefits: Benefits = defaultdict(float)
    runtime = runtime_of(model)
    for index, group in _module_groups(runtime.plan).items():
        if group:
            benefits[group] += errors.get(index, 0.0)
    if runtime.settings.target.widens_to_float:  # a plan needs a layer, so the one that loses least stays
        layers = [site for site in runtime.plan.sites if site.weights is not None]
        kept = min(layers, key=lambda site: sum(each for group, each in benefits.items() if site.module in group))
        return {group: each for group, each in benefits.items() if kept.module not in group}
    return benefits


def most_sensitive_modules(benefits: Benefits, count: int) -> list[str]:
    """Return the paths of at most `count` modules."""
    return sorted(_choose(benefits, count), key=_children_first)


def fewest_modules(benefits: Benefits, is_enough: Callable[[list[str]], bool]) -> list[str]:
    """Return the fewest of the most sensitive modules that are enough; or all of them, if none are."""
    too_few, count, most = 0, 1, len(frozenset().union(*benefits))
    while count < most and not is_enough(most_sensitive_modules(benefits, count)):
        too_few, count = count, min(2 * count, most)
    while count - too_few > 1:
        middle = (too_few + count) // 2
        too_few, count = (too_few, middle) if is_enough(most_sensitive_modules(benefits, middle)) else (middle, count)
    return most_sensitive_modules(benefits, count)


def overrides_for(
    model: nn.Module, settings: Settings, paths: list[str], wide: Target | None
) -> dict[str, Target | None]:
    """Return the settings' overrides, with `wide` for just these modules. None is float.

    An override covers a module's children too, so those come first, and keep the target that they have.
    """
    present = targets_by_path(modules_by_path(model), settings)
    if wide is None and (graph := runtime_of(model).plan.graph) is not None:  # or each norm would round its input
        folds = find_folds(graph, modules_by_path(model))[0]
        norms = [node.module for layer in folds if layer.module in paths for node in folds[layer]]
        paths = list(dict.fromkeys([*paths, *norms]))
    chosen: dict[str, Target | None] = dict.fromkeys(paths, wide)
    for path in filter(None, paths):
        for name, _ in model.get_submodule(path).named_modules(prefix=path):
            parent, _, own = name.rpartition(".")
            if own != OBSERVERS and name in present and (parent == path or present[name] != present.get(parent)):
                chosen.setdefault(name, present[name])
    added = {glob.escape(path): chosen[path] for path in sorted(chosen, key=_children_first)}
    return added | {pattern: each for pattern, each in settings.overrides.items() if pattern not in added}


def _children_first(path: str) -> tuple[int, str]:
    return -path.count("."), path


def _module_groups(plan: Plan) -> dict[int, frozenset[str]]:
    """Return, for each site, the modules that must all be wide for its error to go."""
    assert plan.graph is not None
    sites = {node.call: site for node in plan.graph.nodes if (site := plan.site_of(node.call)) and site.inputs}
    needs: dict[Node, frozenset[str]] = {}
    for node in reversed(plan.graph.nodes):
        # An op that passes values on unchanged loses its precision again, unless all its readers have it too.
        is_nearest = node.kind == "resize" and node.arguments["mode"].startswith("nearest")
        readers = node.consumers if node.op.copies or node.op.clamps or is_nearest else []
        needs[node] = frozenset([node.module] if node.call in sites else []).union(*(needs[each] for each in readers))
    groups = {}
    for node in plan.graph.nodes:
        if (site := plan.site_of(node.call)) is not None and (site.inputs or site.output):
            rounded = [*(node.inputs if site.inputs else ()), *(node.outputs if not site.inputs else ())]
            groups[site.index] = needs[node].union(*(_rounding_layer(plan, value) for value in rounded))
    return groups


def _rounding_layer(plan: Plan, value: Value) -> list[str]:
    """Return the module of the layer whose own result this is, if there is one. That rounds it before any reader."""
    node = value.producer
    while node is not None and not node.op.weighted:
        site = plan.site_of(node.call)
        is_folded = site is not None and site.folded_into is not None
        passes = is_folded or node.op.clamps or node.op.view
        node = node.inputs[0].producer if passes and node.inputs else None
    site = None if node is None else plan.site_of(node.call)
    return [site.module] if site is not None and site.rounds_result else []


def _choose(benefits: Benefits, count: int) -> frozenset[str]:
    """Choose greedily, by the benefit for each module that is added."""
    chosen = frozenset[str]()

    def worth(group: frozenset[str]) -> float:
        together = chosen | group
        gained = sum(benefit for each, benefit in benefits.items() if each <= together and not each <= chosen)
        return gained / len(group - chosen)

    while fitting := [group for group in benefits if len(chosen) < len(chosen | group) <= count]:
        chosen |= max(fitting, key=worth)
    return chosen
