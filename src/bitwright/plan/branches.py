"""Merge parallel convolutions whose results are added, as in RepVGG, into the one with the largest kernel.

That layer takes the sums in as steps of its fold. The other branches still run in float, and nothing reads them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..graph.nodes import Graph, Node, Value
from ..graph.ops import per_axis
from ..graph.patterns import drop_unread
from .folding import BRANCHES, Branch, Fold, FoldStep, Modules


class _Term(NamedTuple):
    """One operand of a sum: a source, through a convolution or none, and then through scales and shifts."""

    source: Value
    layer: Node | None
    steps: list[Node]


def merge_branches(graph: Graph, modules: Modules, may_merge: Callable[[list[Node]], bool]) -> None:
    merged: set[Node] = set()
    seen: set[Node] = set()
    for top in reversed(graph.nodes):
        if top in seen or not _is_sum(top):
            continue
        sums: list[Node] = []
        leaves = list(_leaves(top, sums))
        terms = {value: _term(value, modules) for value in leaves}
        layers = [each for each in terms.values() if each.layer is not None]
        main = max(layers, key=lambda each: each.layer.arguments["weight"].numel() if each.layer else 0, default=None)
        if main is None or main.layer is None or len(terms) != len(leaves):
            continue
        if sum(step.is_norm_module for step in Fold.of(main.steps, modules).steps) > 1:
            continue  # a layer takes in one BatchNorm
        if not all(each.source is main.source and _fits(each.layer, main.layer) for each in terms.values()):
            continue
        others = [node for each in terms.values() if each is not main for node in (each.layer, *each.steps) if node]
        if others and may_merge([main.layer, *main.steps, *others, *sums]):  # a bare residual is better left apart
            seen.update(sums)
            merged.update(others, sums)
            value = next(value for value, each in terms.items() if each is main)
            _take_in(value, top, terms, modules, tuple(main.layer.arguments["weight"].shape))
    drop_unread(graph, merged)


def _is_sum(node: Node) -> bool:
    if node.name != "add" or node.kind == "other" or node.arguments["alpha"] != 1 or not node.has_gradient:
        return False
    adds_nothing = any(type(each) in (int, float) and each == 0 for each in map(node.arguments.get, ("input", "other")))
    return adds_nothing or [value.shape for value in node.inputs] == [node.outputs[0].shape] * 2


def _leaves(node: Node, sums: list[Node]) -> Iterator[Value]:
    sums.append(node)
    for value in node.inputs:
        if value.producer is not None and value.sole_consumer is node and _is_sum(value.producer):
            yield from _leaves(value.producer, sums)
        else:
            yield value


def _term(value: Value, modules: Modules) -> _Term:
    steps: list[Node] = []
    while value.sole_consumer is not None and (node := value.producer) is not None:
        if node.kind == "conv" and node.has_own_weights and node.direct and node.has_gradient:
            return _Term(node.inputs[0], node, steps)
        if FoldStep.of(node, modules[node.module]) is None or node.arguments.get("training"):
            break
        steps.insert(0, node)
        value = node.inputs[0]
    return _Term(value, None, steps)


def _window(layer: Node) -> list[tuple[int, ...]] | None:
    """Return for each axis the kernel, stride, padding and dilation."""
    kernel, given = layer.arguments["weight"].shape[2:], layer.arguments
    if isinstance(given["padding"], str):
        return None
    return list(
        zip(kernel, *(per_axis(given[name], len(kernel)) for name in ("stride", "padding", "dilation")), strict=True)
    )


def _fits(layer: Node | None, main: Node) -> bool:
    """Return whether a convolution, or the identity, is the middle of the main one's kernel."""
    if (outer := _window(main)) is None:
        return False
    inner = [(1, 1, 0, 1)] * len(outer) if layer is None else _window(layer)
    groups = main.arguments["groups"]
    if inner is None or (layer is not None and layer.arguments["groups"] != groups):
        return False
    return all(
        (big - small) % 2 == 0
        and big >= small
        and s == t
        and p - q == (big - small) // 2 * d
        and (small == 1 or d == e)
        for (big, s, p, d), (small, t, q, e) in zip(outer, inner, strict=True)
    )


def _take_in(value: Value, top: Node, terms: dict[Value, _Term], modules: Modules, shape: tuple[int, ...]) -> None:
    """Turn each sum between the main branch and the top into a step that adds the other operand's branches."""
    while value is not top.outputs[0]:
        node = value.consumers[0]
        index, branches = node.inputs.index(value), []
        for other in node.inputs[:index] + node.inputs[index + 1 :]:
            is_leaf = other in terms or other.producer is None
            for term in map(terms.__getitem__, [other] if is_leaf else _leaves(other.producer, [])):  # type: ignore[arg-type]
                branches.append(Branch(term.layer.module if term.layer else None, Fold.of(term.steps, modules)))
            other.consumers.remove(node)
        node.constant = FoldStep(node.call, BRANCHES, (), node.positions[index], tuple(branches), shape)
        node.inputs, node.positions, value = [value], [node.positions[index]], node.outputs[0]
