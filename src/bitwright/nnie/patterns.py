"""Runs of calls that NNIE has layers for only as a whole. They are joined where a layer follows."""

import math
from collections.abc import Iterator

from torch import Tensor

from ..graph.nodes import Graph, Node, Value
from ..graph.patterns import bypass, drop_unread, made_by, permutation
from .lowering.reducing import is_channels

_NATIVE_ORDERS = ((0, 2, 3, 1), (0, 3, 1, 2), (0, 2, 1))
_MAX_EPS = 1e-3


def join_for_nnie(graph: Graph, nodes: set[Node]) -> None:
    """Join the patterns that end in one of these nodes."""
    bypassed: set[Node] = set()
    for node in (each for each in graph.nodes if each in nodes):
        for pattern in (_padded_max_pool, _normalization, _summed_stack, _computed_view):
            bypassed.update(pattern(node))
    drop_unread(graph, bypassed)


def _padded_max_pool(node: Node) -> list[Node]:
    """Join padding that can never be the maximum with its pool, as in TensorFlow's "same" pooling."""
    if node.kind != "max_pool" or not (run := made_by(node.inputs[0], "pad")):
        return []
    pad, sides = run[-1].arguments, [int(side) for side in run[-1].arguments["pad"]]
    if pad["mode"] != "constant" or (pad["value"] or 0) > -1e30 or len(sides) < 4 or any(sides[4:]) or min(sides) < 0:
        return []
    node.arguments["padded_by"] = (tuple(sides[2:4]), tuple(sides[:2]))
    return bypass(node, 0, run)


def _computed_view(node: Node) -> list[Node]:
    """Give a view that takes layers a kind that has a site, and let a permutation that moves nothing be a reshape."""
    if node.kind == "expand" and node.consumers:
        node.kind = "identity" if node.inputs[0].shape == node.outputs[0].shape else "broadcast"
    elif node.kind == "permute":
        order, shape = permutation(node), node.inputs[0].shape
        long = [axis for axis in order if shape[axis] > 1 or axis == 0]
        if long == sorted(long) and order[0] == 0:
            node.kind = "reshape"
        elif order not in _NATIVE_ORDERS and order[0] == 0:
            node.kind, node.arguments = "rearrange", {"order": order}
    return []


def _summed_stack(node: Node) -> list[Node]:
    """Join `torch.stack(maps).sum(0)`. Its site is the stack, which is where the maps are rounded."""
    if node.kind not in ("sum", "mean") or not (run := made_by(node.inputs[0], "stack")) or len(run) > 1:
        return []
    (stack,), rank, dims = run, len(node.inputs[0].shape), node.arguments["dim"]
    dims = dims if isinstance(dims, tuple | list) else [dims]
    is_whole = len(stack.inputs) == len(stack.arguments["tensors"]) > 1
    if not is_whole or None in dims or [each % rank for each in dims] != [stack.arguments["dim"] % rank]:
        return []
    node.inputs[0].consumers.remove(node)
    for value in stack.inputs:
        value.consumers.append(node)
    node.arguments = {"factor": 1 / len(stack.inputs) if node.kind == "mean" else 1}
    node.kind, node.call, node.direct = "stacked_total", stack.call, False
    node.inputs, node.positions = list(stack.inputs), stack.positions
    return run


def _normalization(node: Node) -> list[Node]:
    """Join x over its L2 norm, however that is spelled. Nothing is rounded in it, so its calls just run."""
    if node.name not in ("div", "mul") or len(node.inputs) != 2 or node.kind == "other":
        return []
    for index in (0, 1) if node.name == "mul" else (0,):
        x, divisor = node.inputs[index], node.inputs[1 - index]
        run = list(_steps_back(divisor, x))
        found = _norm_of(run[::-1], x) if run and run[-1].inputs[0] is x else None
        if found is not None and found[0] == (1 if node.name == "div" else -1):
            divisor.consumers.remove(node)
            node.kind, node.name, node.inputs, node.positions, node.direct = (
                "normalize",
                "normalize",
                [x],
                [index],
                False,
            )
            node.arguments, node.constant = {"p": 2, "dim": 1, "eps": found[1]}, None
            return run
    return []


def _steps_back(value: Value, source: Value) -> Iterator[Node]:
    while value is not source and (node := value.producer) is not None and len(set(node.inputs)) == 1:
        if node.op.weighted or value.sole_consumer is None:
            return
        yield node
        value = node.inputs[0]


def _norm_of(run: list[Node], x: Value) -> tuple[float, float] | None:
    """Return the power of the norm over channels that these calls give, and the least that the norm is taken for."""
    power, is_summed, eps = 1.0, False, 0.0
    for node in run:
        numbers = [_number(node.arguments.get(name)) for name in ("exponent", "min", "other", "input")]
        exponent = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "pow": numbers[0]}.get(node.name)
        small = (
            numbers[1]
            if node.kind == "clip"
            else (numbers[2] or numbers[3])
            if node.name in ("add", "maximum")
            else None
        )
        if node.name == "mul" and len(node.inputs) == 2:
            power *= 2
        elif node.kind != "other" and exponent:
            power *= exponent
        elif node.kind in ("sum", "norm") and not is_summed and is_channels(node.arguments["dim"], x.shape):
            if (power, node.arguments.get("p", node.arguments.get("ord"))) not in _L2[node.kind]:
                return None
            is_summed = True
        elif is_summed and power > 0 and small is not None and 0 < small <= _MAX_EPS:
            eps = max(eps, small ** (1 / power))
        elif not (node.kind in ("identity", "broadcast") or (is_summed and node.kind in ("reshape", "expand"))):
            return None
    shape = run[-1].outputs[0].shape
    return (power, eps) if is_summed and shape in (x.shape, (x.shape[0], 1, *x.shape[2:])) else None


# For each op that sums, the powers of its input and its own order that make it the L2 norm's sum.
_L2: dict[str, list[tuple[float, object]]] = {"sum": [(2.0, None)], "norm": [(1.0, 2), (1.0, "fro"), (1.0, None)]}


def _number(value: object) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        return float(value)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
