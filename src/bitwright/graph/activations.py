"""Find the modules that are one activation, however they spell it, so that another module can take their place."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..torch_internals import children_of, has_hooks
from .inputs import Inputs
from .nodes import Graph, Node, Value
from .rescaled import FUNCTIONS
from .trace import MODEL_ERRORS, trace


@dataclass(frozen=True, eq=False)
class Activation:
    """One call of such a module."""

    function: str  # a key of `FUNCTIONS`
    path: str  # where to put a module for this call alone
    nodes: tuple[Node, ...]
    input: Value
    output: Value


def function_of(module: nn.Module) -> str | None:
    """Know a module without tensors or hooks by its values."""
    if children_of(module) or module.state_dict() or has_hooks(module):
        return None
    x = torch.cat([torch.linspace(-9, 9, 70), torch.tensor([-100.0, 1e4])]).reshape(2, 4, 3, 3)
    try:
        y = type(module).forward(module, x.clone())
    except MODEL_ERRORS:
        return None
    fits = isinstance(y, torch.Tensor) and (y.shape, y.dtype) == (x.shape, x.dtype)
    return next((name for name, each in FUNCTIONS.items() if fits and torch.allclose(y, each(x), 1e-5, 1e-5)), None)


def find_activations(model: nn.Module, example: Inputs, graph: Graph, outputs: Sequence[Value]) -> list[Activation]:
    """`graph` is the model's trace, and the exported network ends at or before `outputs`."""
    modules, by_module = dict(model.named_modules(remove_duplicate=False)), dict[str, list[Node]]()
    for node in graph.nodes:
        by_module.setdefault(node.module, []).append(node)
    inner = graph.ancestors(node for node in graph.needed_for(outputs) if node.op.weighted)
    found = []
    for path, nodes in by_module.items():
        results = graph.results.get(path, [])
        is_pointwise = all(node.op.pointwise or node.kind in ("add", "mul", "affine", "identity") for node in nodes)
        if not (path and results and is_pointwise) or len(nodes) % len(results):
            continue
        # An output is named after the number of its call, which must not change.
        may_end = any(each.escapes or each in outputs or not inner.issuperset(each.consumers) for each in results)
        if not may_end and (function := function_of(modules[path])) is not None:
            length = len(nodes) // len(results)
            calls = (tuple(nodes[start : start + length]) for start in range(0, len(nodes), length))
            found += [
                Activation(function, path, call, call[0].inputs[0], y) for call, y in zip(calls, results, strict=True)
            ]
    found = _with_own_paths(found, model, modules, example, graph)
    counts = Counter(each.path for each in found)
    return [
        each
        for each in found
        if counts[each.path] == 1 and each.output in each.nodes[-1].outputs and _is_closed(each.nodes)
    ]


def _with_own_paths(
    found: list[Activation], model: nn.Module, modules: dict[str, nn.Module], example: Inputs, graph: Graph
) -> list[Activation]:
    """A trace knows a shared module by its first path. So trace again, with a copy under each of the others."""
    counts = Counter(modules.values())
    shared = {modules[each.path] for each in found if counts[modules[each.path]] > 1}
    places = {path: module for path, module in modules.items() if module in shared}
    if not places:
        return found
    try:
        for path, module in places.items():
            vars(twin := copy.copy(module)).pop("forward", None)
            model.set_submodule(path, twin)
        again = trace(model, example, spells_out=bool(graph.spelled_out()))
    finally:
        for path, module in places.items():
            model.set_submodule(path, module)
    paths = {node: twin.module for node, twin in zip(graph.nodes, again.nodes, strict=False)}
    own = (replace(each, path=paths.get(each.nodes[0], "")) if each.path in places else each for each in found)
    return [each for each in own if modules.get(each.path) is modules[each.nodes[0].module]]


def _is_closed(call: Sequence[Node]) -> bool:
    """Return whether nothing else reads the input, or anything on the way."""
    values = [call[0].inputs[0], *(value for node in call[:-1] for value in node.outputs)]
    return all(not value.escapes and set(value.consumers) <= set(call) for value in values)
