"""Tell from a tensor's `grad_fn` what kind of tensor it is."""

from typing import Any

from torch import nn

from .op_facts import Trait, has_trait, op_name

_MAX_DEPTH = 8  # of a walk up the autograd graph
# A tensor that is computed from weights through these alone is still a weight.
_ON_WEIGHTS = Trait.MOVES | Trait.LINEAR | Trait.DIVIDES | Trait.REDUCES | Trait.STATISTIC
_ALSO_ON_WEIGHTS = {"Cat", "Mv", "Dot", "Vdot", "Sqrt", "Rsqrt", "WeightNormInterface", "_StraightThrough"}


def is_weight(node: Any, depth: int = _MAX_DEPTH) -> bool:
    """Return whether a `grad_fn` is a parameter's, or is computed from parameters alone."""
    if hasattr(node, "variable"):
        return isinstance(node.variable, nn.Parameter)
    if not depth or not (has_trait(op_name(node), _ON_WEIGHTS) or op_name(node) in _ALSO_ON_WEIGHTS):
        return False
    return all(is_weight(each, depth - 1) for each, _ in node.next_functions if each is not None)


def is_layer_output(node: Any) -> bool:
    """Return whether a layer or an activation made it. A product of two activations, as in attention, is no layer."""
    name = op_name(_producer(node, Trait.MOVES))
    return has_trait(name, Trait.LAYER) and name not in ("Bmm", "Baddbmm")


def is_bounded(node: Any) -> bool:
    """Return whether no mask or logarithm made it. Those can span too wide a range for codes."""
    found = _producer(node, Trait.MOVES | Trait.DIVIDES, "Mul")
    if op_name(found) in ("Add", "Sub") and None in (sources := [each for each, _ in found.next_functions]):
        scores = _producer(sources[0] or sources[1], Trait.MOVES | Trait.DIVIDES, "Mul")
        return op_name(scores) not in ("Bmm", "Baddbmm")  # to which an additive mask is added
    return not has_trait(op_name(found), Trait.UNBOUNDED)


def upstream_softmax(node: Any) -> Any:
    """Return the softmax node whose result this is, perhaps after dropout, or None."""
    found = _producer(node, Trait.MOVES | Trait.DROPOUT, "Mul")
    return found if has_trait(op_name(found), Trait.SOFTMAX) else None


def _producer(node: Any, through: int, also: str = "") -> Any:
    """Follow first inputs past the ops with these traits, and return the node there."""
    for _ in range(_MAX_DEPTH):
        if (name := op_name(node)) != also and not has_trait(name, through):
            break
        node = node.next_functions[0][0]
    return node
