"""Decides which part of a graph is the network, and which is pre- and post-processing that stays on the host."""

from collections.abc import Callable

from ..capture.graph import Graph, Node
from ..capture.ops import POOLS, WEIGHTED

# After the last weights, these still belong to the network, whatever follows them.
_LAYERS = POOLS | {"batch_norm", "relu", "relu6", "leaky_relu", "prelu", "silu", "hardswish"}
_MOST_DECODING_WEIGHTS = 64


def weighted_nodes(graph: Graph) -> list[Node]:
    """The layers with weights. A last, tiny, untrainable one is box decoding in disguise, like YOLOv8's DFL."""
    weighted = [node for node in graph.nodes if node.kind in WEIGHTED]
    feeding = graph.ancestors(producer for node in weighted for producer in node.producers)

    def decodes(node: Node) -> bool:
        weight = node.arguments["weight"]
        follows_softmax = any(producer.kind == "softmax" for producer in node.producers)
        return node not in feeding and follows_softmax and weight.numel() <= _MOST_DECODING_WEIGHTS

    return [node for node in weighted if not decodes(node)]


def network_nodes(graph: Graph, runs: Callable[[Node], bool]) -> set[Node]:
    """The weighted layers and all between them, and the ops before and after that the chip `runs`."""
    weighted = weighted_nodes(graph)
    before, after = graph.ancestors(weighted), graph.descendants(weighted)
    body = before & after

    # Ops ahead of the first weights count only if the chip can run everything back to the model's input.
    reachable = set(body)
    for node in graph.nodes:
        if node not in body and all(each in reachable for each in node.producers) and runs(node):
            reachable.add(node)

    # Trailing ops count only if the chip can run everything on to the outputs. Half a decoder only loses precision.
    needed = graph.ancestors(value.producer for value in graph.outputs if value.producer is not None)
    complete: set[Node] = set()
    for node in reversed(graph.nodes):
        if (
            node in reachable
            and node in needed
            and all(each in complete or each not in needed for each in node.consumers)
        ):
            complete.add(node)

    network = before & reachable
    for node in reversed(graph.nodes):
        if node not in body and any(each in before and each not in network for each in node.consumers):
            network.discard(node)
    for node in graph.nodes:
        wanted = node in complete or (node in reachable and node in after and node.kind in _LAYERS)
        if wanted and all(each in network for each in node.producers):
            network.add(node)
    return network
