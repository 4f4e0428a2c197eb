"""Where a transformer is rounded: at the inputs of its Linear layers, and in its embeddings.

Norms and attention run in float anyway. A residual stream has outliers hundreds of times its other values, and a
mask is larger still, so one range cannot serve them. All that is connected to those, up to the next layer, stays float.
"""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from ..formats import Affine, Format
from ..graph.nodes import Graph, Node, Value
from ..graph.ops import Arguments, per_axis
from .target import QuantSpec, Target

_FLOAT = QuantSpec(unsupported="it is a part of a transformer's residual stream or attention, or it may hold a mask")
_TRANSFORMER_OPS = ("layer_norm", "rms_norm", "scaled_dot_product_attention", "attend", "multi_head_attention_forward")
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_MASKINGS = ("masked_fill", "where")
_SUMS = ("add", "sub", "rsub")
_EMBEDDING = Affine(8, symmetric=True, per="channel")


def keep_streams_float(graph: Graph, specs: Mapping[Node, QuantSpec], target: Target) -> dict[Node, QuantSpec]:
    """Return the specs that change."""
    relevant, stretches = graph.ancestors(specs), _stretches(graph)
    inside = [{node for node in _users(each) if node in relevant and not _ends_stretch(node)} for each in stretches]
    in_transformer = [any(node.name in _TRANSFORMER_OPS for node in each) or _attends(each) for each in inside]
    floats: set[Value] = set()
    for values, nodes, is_certain in zip(stretches, inside, in_transformer, strict=True):
        # A norm or an activation may be written by hand, so in a transformer all that touches a Linear counts.
        touches_linear = any(in_transformer) and any(node.kind == "linear" for node in _users(values))
        if is_certain or touches_linear or any(map(_may_mask, nodes)):
            floats |= values
    changed = {}
    for node, spec in specs.items():
        is_product = node.kind == "linear" or (any(in_transformer) and embeds_patches(node.kind, node.arguments))
        if is_product and node.outputs[0] in floats and spec.output == "own" and target.has_float_results:
            changed[node] = replace(spec, output="open")  # engines need a quantizer only after a real convolution
        elif not node.op.weighted and spec.inputs in ("own", "if_read") and not floats.isdisjoint(node.inputs):
            changed[node] = _FLOAT
    return changed


def embeds_patches(kind: str, arguments: Arguments) -> bool:
    """Return whether a call is a convolution that is a Linear on tiles of the image, as in a vision transformer."""
    if kind != "conv" or arguments["weight"].dim() != 4 or arguments["groups"] != 1:
        return False
    kernel, padding = tuple(arguments["weight"].shape[2:]), arguments["padding"]
    is_plain = per_axis(arguments["dilation"], 2) == (1, 1) and padding != "same" and "padded_by" not in arguments
    return (
        is_plain
        and min(kernel) > 1
        and per_axis(arguments["stride"], 2) == kernel
        and (padding == "valid" or not any(per_axis(padding, 2)))
    )


def _ends_stretch(node: Node) -> bool:
    return node.op.weighted or node.op.pool


def _stretches(graph: Graph) -> list[set[Value]]:
    """Return the sets of values that are connected without passing a layer or a pool."""
    found = {value: {value} for node in graph.nodes for value in node.inputs + node.outputs}
    for node in graph.nodes:
        if not _ends_stretch(node) and (parts := [found[each] for each in node.inputs + node.outputs]):
            largest = max(parts, key=len)
            for part in (each for each in parts if each is not largest):
                largest |= part
                found.update(dict.fromkeys(part, largest))
    return list({id(each): each for each in found.values()}.values())


def _users(values: set[Value]) -> set[Node]:
    return {node for value in values for node in (value.producer, *value.consumers) if node is not None}


def _attends(nodes: set[Node]) -> bool:
    products = (node for node in nodes if node.name.startswith(_PRODUCTS) and len(node.inputs) > 1)
    return any(node.name.startswith("softmax") for node in nodes) and any(products)


def _may_mask(node: Node) -> bool:
    """Return whether the op fills a mask in, or is a softmax whose scores may have had one added."""
    if node.kind != "softmax":
        return node.name in _MASKINGS
    source = node.inputs[0].producer
    while source is not None and len(source.inputs) == 1 and (source.op.copies or source.kind == "affine"):
        source = source.inputs[0].producer
    return source is not None and (source.name in _SUMS or source.kind == "other")


def embedding_formats(
    graph: Graph, modules: Mapping[str, nn.Module], targets: Mapping[str, Target | None]
) -> dict[str, Format]:
    """Return the format of each nn.Embedding that ran. With `max_norm` it changes its own table, and stays float."""
    ran = ((path, modules.get(path)) for path in graph.results if targets.get(path) is not None)
    return {path: _EMBEDDING for path, each in ran if isinstance(each, nn.Embedding) and each.max_norm is None}
