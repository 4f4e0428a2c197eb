"""Fused attention's backward needs an output that fits its query, key and value. With noisy ones it is run again."""

import operator
from typing import Any

from torch.fx import Node

from ...torch_internals.aot import named_arguments
from .graphs import Graphs, call_before, elements, name_of

_OUTPUTS = ("out", "logsumexp")


def is_attention(node: Node) -> bool:
    return name_of(node.target).startswith("_scaled_dot_product_")


def rerun_attention(graphs: Graphs, least_elements: int) -> None:
    for node in [node for node in graphs.backward.nodes if node in graphs.late and is_attention(node)]:
        given = named_arguments(node)
        # With dropout, a second run would give another output.
        if given.get("dropout_p") or given.get("logsumexp") not in graphs.saved:
            continue
        first: Any = next(iter(graphs.saved[given["logsumexp"]].all_input_nodes), None)
        if first is None or not is_attention(first) or elements(given["query"]) < least_elements:
            continue
        inputs = {name: each for name, each in named_arguments(first).items() if isinstance(each, Node)}
        if any(given.get(name) is None for name in inputs):
            continue
        args = [given[name] if name in inputs else each for name, each in named_arguments(first).items()]
        count = len(first.args)
        again = call_before(node, first.target, *args[:count], **dict(zip(first.kwargs, args[count:], strict=True)))
        graphs.late.add(again)
        again.meta["reruns"] = node.meta["reruns"] = True
        for index, name in enumerate(_OUTPUTS):
            output = call_before(node, operator.getitem, again, index)
            graphs.late.add(output)
            node.replace_input_with(given[name], output)
