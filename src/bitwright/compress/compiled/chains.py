"""The rules for chains and for the loss, on a compiled graph. The compiler already runs chains again in backward."""

from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from ...graph.ops import ATEN_RESHAPES
from ...torch_internals.aot import size_hint
from ..codecs import FLOATS, MAX_CHAIN_STEPS, MIN_ELEMENTS
from ..op_facts import MIN_WIDENING, PRODUCTS, Trait, traits_of
from ..scaling import MIN_TOKENS, MIN_WIDTH
from ..smoothness import Curve, is_gentle
from .graphs import Graphs, call_before, fake_value, is_attention, name_of, numel_hint, original_op


def _traits(node: Node) -> int:
    return Trait.WEIGHTED if is_attention(node) else traits_of(name_of(node.target))


def chain_family(start: Node) -> str | None:
    """Return the family of the chain that a forward node starts, if that leads to a layer and tolerates noise."""
    if fake_value(start).dtype not in FLOATS or _traits(_viewed(start)) & Trait.UNBOUNDED:
        return None
    chain, ends, family, meets_layer = {start: None}, set(), "activation", False
    queue = [start]
    for node in queue:
        for user in node.users:
            traits = _traits(user)
            others = [
                each for each in user.all_input_nodes if numel_hint(each) >= numel_hint(node) and each is not node
            ]
            is_residual = name_of(user.target) == "add" and any(not _derives(each, start) for each in others)
            if traits & (Trait.POINTWISE | Trait.MOVES) and not is_residual:
                queue += [user] * (user not in chain)
                chain[user] = None
            elif user.op != "output":
                ends.add(node)
                meets_layer |= bool(traits & Trait.WEIGHTED) and _viewed(node) is not start
                if traits & (Trait.REDUCES | Trait.STATISTIC):
                    if not _reduces_rows(user, start):
                        return None
                    family = "layer_norm"
        if len(chain) > MAX_CHAIN_STEPS:
            return None
    if family == "activation" and not _traits(_viewed(start)) & Trait.WEIGHTED:
        return None  # a sum may hold a mask's values
    return family if meets_layer and all(_tolerates_noise(each, chain, start) for each in ends) else None


def _reduces_rows(reduction: Node, start: Node) -> bool:
    """Return whether it reduces the last axis alone, whose rows can each get a scale."""
    x, axes = fake_value(reduction.all_input_nodes[0]), reduction.args[1:2]
    width = size_hint(fake_value(start).shape[-1])
    is_last = axes in (([-1],), ([x.dim() - 1],)) and size_hint(x.shape[-1]) == width
    return is_last and fake_value(start).is_contiguous() and MIN_WIDTH <= width <= numel_hint(start) // MIN_TOKENS


def _derives(node: Node, start: Node, depth: int = 12) -> bool:
    if node is start or not depth or not _traits(node) & (Trait.POINTWISE | Trait.MOVES):
        return node is start
    return any(_derives(each, start, depth - 1) for each in node.all_input_nodes)


def _tolerates_noise(node: Node, chain: dict[Node, None], start: Node) -> bool:
    """Do as `smoothness.tolerates_noise` does."""
    if node is start or node not in chain:
        return True
    traits = _traits(node)
    is_safe = traits & (Trait.MOVES | Trait.LINEAR) or (traits & Trait.DIVIDES and node.args[1] not in chain)
    if is_safe and all(_tolerates_noise(each, chain, start) for each in node.all_input_nodes):
        return True
    found = _curve_of(node, chain, start)
    return found is not None and is_gentle(found[0]) and _tolerates_noise(found[1], chain, start)


def _curve_of(node: Node, chain: dict[Node, None], start: Node) -> tuple[Curve, Node] | None:
    is_cast = name_of(node.target) in ("convert_element_type", "_to_copy", "view")
    if node is start or not (is_cast or _traits(node) & Trait.POINTWISE) or (node.kwargs and not is_cast):
        return None
    if _traits(node) & Trait.PERIODIC:
        return None
    sources, given = set(), list[Any]()
    for each in node.args[:1] if is_cast else node.args:
        if isinstance(each, Node) and each in chain:
            curve, source = _curve_of(each, chain, start) or (..., each)
            sources.add(source)
            given.append(curve)
        elif isinstance(each, int | float):
            given.append(each)
        else:
            return None
    return (Curve(None if is_cast else node.target, tuple(given), ()), sources.pop()) if len(sources) == 1 else None


def project_again(graphs: Graphs) -> list[Node]:
    """Let the backward compute a loss's logits from the exact input of the Linear that widens to them.

    Return those inputs.
    """
    inputs = []
    for given, saved in list(graphs.saved.items()):
        product = _viewed(saved)
        if name_of(product.target) not in ("mm", "addmm") or numel_hint(saved) < MIN_ELEMENTS or not given.users:
            continue
        x: Any = product.args[PRODUCTS[name_of(product.target)][0]]
        if numel_hint(product) >= MIN_WIDENING * numel_hint(x) and _feeds_log_softmax(product):
            given.replace_all_uses_with(again := _in_backward(graphs, min(given.users), saved, product))
            inputs.append(x)
            for node in graphs.backward.nodes:  # so that no codes take the place of what follows from it
                if node is again or not graphs.from_grad.isdisjoint(node.all_input_nodes):
                    graphs.from_grad.add(node)
                    graphs.from_forward.discard(node)
    return inputs


def _viewed(node: Node) -> Node:
    while name_of(node.target) in ATEN_RESHAPES:
        node = node.all_input_nodes[0]
    return node


def _feeds_log_softmax(node: Node, depth: int = 8) -> bool:
    return depth > 0 and any(
        original_op(user) == "_log_softmax"
        or (_traits(user) & (Trait.MOVES | Trait.POINTWISE) and _feeds_log_softmax(user, depth - 1))
        for user in node.users
    )


def _in_backward(graphs: Graphs, place: Node, node: Node, product: Node) -> Node:
    """Run the product and its views again. A transposed weight is saved as the weight, which the caller holds."""
    if node is not product and name_of(node.target) not in ATEN_RESHAPES:
        return graphs.save(node)
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: _in_backward(graphs, place, each, product))
    target: Any = node.target
    return call_before(place, target, *args, **kwargs)
