"""Partition a graph into the network, and the pre- and post-processing that stay on the host."""

from collections.abc import Callable

from ..graph.nodes import Graph, Node

_MAX_DECODING_WEIGHTS = 64


def weighted_nodes(graph: Graph) -> list[Node]:
    """Return the layers with weights, except a tiny last one after a softmax: that decodes boxes, as in YOLOv8."""
    weighted = [node for node in graph.nodes if node.op.weighted]
    feeding = graph.ancestors(producer for node in weighted for producer in node.producers)

    def decodes(node: Node) -> bool:
        weight = node.arguments["weight"]
        follows_softmax = any(producer.kind == "softmax" for producer in node.producers)
        return node not in feeding and follows_softmax and weight.numel() <= _MAX_DECODING_WEIGHTS

    return [node for node in weighted if not decodes(node)]


def network_nodes(graph: Graph, runs: Callable[[Node], bool]) -> set[Node]:
    """Return the weighted layers and all between them, and the ops before and after that the chip `runs`."""
    weighted = weighted_nodes(graph)
    before, after = graph.ancestors(weighted), graph.descendants(weighted)
    body = before & after

    # Ops ahead of the first weights count only if the chip can run everything back to the model's input.
    reachable = set(body)
    for node in graph.nodes:
        if node not in body and all(each in reachable for each in node.producers) and runs(node):
            reachable.add(node)

    # Trailing ops count only if the chip can run everything on to the outputs. Half a decoder only loses precision.
    needed = graph.needed_for(graph.outputs)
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
        wanted = node in complete or (node in reachable and node in after and node.op.hidden_layer)
        if wanted and all(each in network for each in node.producers):
            network.add(node)
    return network
