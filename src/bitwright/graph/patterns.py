"""Join runs of calls that are one operation to a chip."""

import math

import torch

from .nodes import Graph, Node, Value


def join_patterns(graph: Graph) -> None:
    bypassed: set[Node] = set()
    for node in graph.nodes:
        for pattern in (_padded_convolution, _picked_channels, _expanded_gate, _transposed_softmax):
            bypassed.update(pattern(node))
    drop_unread(graph, bypassed)


def drop_unread(graph: Graph, nodes: set[Node]) -> None:
    """Remove those of these nodes whose results nothing reads any more."""
    kept = []
    for node in reversed(graph.nodes):
        if node in nodes and not any(value.consumers or value.escapes for value in node.outputs):
            for value in node.inputs:
                value.consumers.remove(node)
        else:
            kept.append(node)
    graph.nodes = kept[::-1]


def permutation(node: Node) -> tuple[int, ...]:
    """Return the order of axes that a permute or transpose gives."""
    rank = len(node.inputs[0].shape)
    if node.name == "permute":
        return tuple(axis % rank for axis in node.arguments["rest"])
    order, a, b = list(range(rank)), node.arguments["dim0"], node.arguments["dim1"]
    order[a], order[b] = order[b], order[a]
    return tuple(order)


def made_by(value: Value, kind: str) -> list[Node]:
    """Return the call of this kind that made `value` and any identities between, if nothing else reads them."""
    node = value.producer
    if node is None or value.sole_consumer is None or node.kind not in (kind, "identity"):
        return []
    if node.kind == kind:
        return [node]
    rest = made_by(node.inputs[0], kind)
    return rest and [node, *rest]


def bypass(node: Node, index: int, run: list[Node]) -> list[Node]:
    """Make `node` read what the earliest call of the run read."""
    old, source = node.inputs[index], run[-1].inputs[0]
    old.consumers.remove(node)
    source.consumers.append(node)
    node.inputs[index], node.direct = source, False
    node.arguments = {name: source if value is old else value for name, value in node.arguments.items()}
    return run


def _padded_convolution(node: Node) -> list[Node]:
    """Join zero padding with the convolution after it, as in TensorFlow's "same" padding."""
    if node.kind != "conv" or not (run := made_by(node.inputs[0], "pad")):
        return []
    pad = run[-1].arguments
    sides = [int(side) for side in pad["pad"]]
    if pad["mode"] != "constant" or pad["value"] or len(sides) < 4 or any(sides[4:]) or min(sides) < 0:
        return []
    node.arguments["padded_by"] = (tuple(sides[2:4]), tuple(sides[:2]))
    return bypass(node, 0, run)


def _expanded_gate(node: Node) -> list[Node]:
    """Join `x * gate.expand_as(x)` into one broadcasting product."""
    if node.kind != "mul":
        return []
    runs = [(index, made_by(value, "expand")) for index, value in enumerate(node.inputs)]
    return [each for index, run in runs if run for each in bypass(node, index, run)]


def _picked_channels(node: Node) -> list[Node]:
    """Join reshapes, transposes and indexing that only choose and reorder channels: a channel shuffle.

    There are many ways to write one, so the calls are replayed on a tensor of element numbers.
    """
    if node.move is None or len(node.outputs[0].shape) != 4 or len(node.inputs[0].shape) == 4:
        return []
    run = [node]
    while len(run[-1].inputs[0].shape) != 4:
        earlier = run[-1].inputs[0].producer
        if earlier is None or earlier.move is None:
            return []
        run.append(earlier)
    shape, result = run[-1].inputs[0].shape, node.outputs[0].shape
    if run[-1].kind != "reshape" or (shape[0], *shape[2:]) != (result[0], *result[2:]):
        return []
    if all(each.kind in ("reshape", "identity") for each in run):
        return []
    moved = numbers = torch.arange(math.prod(shape), device="cpu").reshape(shape)
    for each in reversed(run):
        assert each.move is not None
        moved = each.move(moved.contiguous()).reshape(each.outputs[0].shape)
    channels = moved[0, :, 0, 0] // (shape[2] * shape[3]) % shape[1]
    if not torch.equal(moved, numbers[:, channels]):
        return []
    # Its site is the first call, which is where the tensor is rounded.
    node.kind, node.name, node.call, node.positions, node.move = (
        "pick_channels",
        "channel shuffle",
        run[-1].call,
        [0],
        None,
    )
    node.arguments, node.keeps_view = {"channels": channels.tolist()}, run[-1].keeps_view
    return bypass(node, 0, run[1:])


def _transposed_softmax(node: Node) -> list[Node]:
    """Join a softmax with the transpose and its inverse around it, which is how older ONNX files pick an axis."""
    if node.kind != "permute" or not (middle := made_by(node.inputs[0], "softmax")):
        return []
    if not (first := made_by(middle[-1].inputs[0], "permute")) or middle[-1].arguments["dim"] is None:
        return []
    there = permutation(first[-1])
    if [there[axis] for axis in permutation(node)] != sorted(there):
        return []
    node.kind = node.name = "softmax"
    node.call, node.move = middle[-1].call, None
    node.arguments = {"dim": there[middle[-1].arguments["dim"]]}
    return bypass(node, 0, middle + first)
