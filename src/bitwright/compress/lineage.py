"""Tell from a tensor's `grad_fn` what kind of tensor it is."""

from typing import Any

from torch import nn

from .op_facts import Trait, node_traits, op_name

_MAX_DEPTH, _MAX_NODES = 8, 32  # of a walk up the autograd graph
# A tensor that is computed from weights through these alone is still a weight.
_ON_WEIGHTS = Trait.MOVES | Trait.LINEAR | Trait.DIVIDES | Trait.REDUCES | Trait.STATISTIC | Trait.ON_WEIGHTS
_SCALES = Trait.MOVES | Trait.MULTIPLIES | Trait.DIVIDES


def is_weight(node: Any) -> bool:
    """Return whether a `grad_fn` is a parameter's, or is computed from parameters alone."""
    queue = [node]
    for each in queue:
        if not node_traits(each) & _ON_WEIGHTS:
            if not isinstance(getattr(each, "variable", None), nn.Parameter):
                return False
        elif len(queue) > _MAX_NODES:
            return False
        else:
            queue += [source for source, _ in each.next_functions if source is not None]
    return True


def is_layer_output(node: Any) -> bool:
    """Return whether a layer or an activation made it. A product of two activations, as in attention, is no layer."""
    found = _producer(node, Trait.MOVES)
    return bool(node_traits(found) & Trait.LAYER) and not _is_scores(found)


def is_bounded(node: Any) -> bool:
    """Return whether no mask or logarithm made it. Those can span too wide a range for codes."""
    queue = [node]
    for each in queue:
        traits = node_traits(each)
        if traits & Trait.UNBOUNDED:
            return False
        if traits & (_SCALES | Trait.LINEAR) and len(queue) < _MAX_NODES:
            sources = [source for source, _ in each.next_functions]
            if None in sources and not traits & _SCALES:
                return False  # what was added has no gradient, as a mask has none
            queue += filter(None, sources)
    return True


def upstream_softmax(node: Any) -> Any:
    """Return the softmax node whose result this is, perhaps after dropout, or None."""
    found = _producer(node, Trait.MOVES | Trait.DROPOUT | Trait.MULTIPLIES)
    return found if node_traits(found) & Trait.SOFTMAX else None


def _is_scores(node: Any) -> bool:
    return op_name(node) in ("Bmm", "Baddbmm")


def _producer(node: Any, through: int) -> Any:
    """Follow first inputs past the ops with these traits, and return the node there."""
    for _ in range(_MAX_DEPTH):
        if not node_traits(node) & through:
            break
        node = node.next_functions[0][0]
    return node
