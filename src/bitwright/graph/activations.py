"""Find the modules that are one activation, however they spell it, so that another module can take their place."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from ..torch_internals import children_of, has_hooks
from .nodes import Graph, Node, Value
from .rescaled import FUNCTIONS
from .trace import MODEL_ERRORS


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


def find_activations(graph: Graph, modules: Mapping[str, nn.Module]) -> list[Activation]:
    """`modules` has each module under all its paths."""
    by_module: dict[str, list[Node]] = {}
    for node in graph.nodes:
        by_module.setdefault(node.module, []).append(node)
    found = []
    for path, nodes in by_module.items():
        results = graph.results.get(path, [])
        is_pointwise = all(node.op.pointwise or node.kind in ("add", "mul", "affine", "identity") for node in nodes)
        if not (path and results and is_pointwise) or len(nodes) % len(results):
            continue
        if (function := function_of(modules[path])) is None:
            continue
        length, paths = len(nodes) // len(results), [name for name, each in modules.items() if each is modules[path]]
        calls = [nodes[start : start + length] for start in range(0, len(nodes), length)]
        places = [_nearest(paths, call[0].producers) for call in calls]
        counts = Counter(places)
        # Calls of one module are numbered, and an output's name must not change with that.
        if len(calls) > 1 and any(each.escapes for each in results):
            continue
        found += [
            Activation(function, place, tuple(call), call[0].inputs[0], result)
            for call, place, result in zip(calls, places, results, strict=True)
            if counts[place] == 1 and result in call[-1].outputs and _is_closed(call)
        ]
    return found


def _nearest(paths: list[str], producers: list[Node]) -> str:
    """Return the path through which a shared module was called: the one beside the module before it."""
    before = producers[0].module if producers else ""
    beside = [path for path in paths if f"{before}.".startswith(path[: path.rfind(".") + 1])]
    return max(beside, key=lambda path: path.count("."), default=paths[0])


def _is_closed(call: list[Node]) -> bool:
    """Return whether nothing else reads the input, or anything on the way."""
    values = [call[0].inputs[0], *(value for node in call[:-1] for value in node.outputs)]
    return all(not value.escapes and set(value.consumers) <= set(call) for value in values)
