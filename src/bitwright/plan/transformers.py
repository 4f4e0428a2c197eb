"""Where a transformer is rounded: at the inputs of its Linear layers.

Norms and attention run in float anyway. A residual stream has outliers hundreds of times its other values, and a
mask is larger still, so one range cannot serve them. All that is connected to those, up to the next layer, stays float.
"""

from collections.abc import Mapping
from dataclasses import replace

from ..graph.nodes import Graph, Node, Value
from ..graph.ops import Arguments, per_axis
from .target import QuantSpec, Target

_FLOAT = QuantSpec(unsupported="it is a part of a transformer's residual stream or attention, or it may hold a mask")
_TRANSFORMER_OPS = ("layer_norm", "rms_norm", "scaled_dot_product_attention", "attend", "multi_head_attention_forward")
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_MASKINGS = ("masked_fill", "where")
_SUMS = ("add", "sub", "rsub")


def keep_streams_float(graph: Graph, specs: Mapping[Node, QuantSpec], target: Target) -> dict[Node, QuantSpec]:
    """Return the specs that change."""
    relevant, stretches = graph.ancestors(specs), _stretches(graph)
    inside = [{node for node in _users(each) if node in relevant and not _ends_stretch(node)} for each in stretches]
    in_transformer = [any(node.name in _TRANSFORMER_OPS for node in each) or _attends(each) for each in inside]
    floats, side_sums = set[Value](), _side_sums(graph)
    for values, nodes, is_certain in zip(stretches, inside, in_transformer, strict=True):
        # A norm or an activation may be written by hand, so in a transformer all that touches a Linear counts.
        touches_linear = any(in_transformer) and any(node.kind == "linear" for node in _users(values))
        if is_certain or touches_linear or any(_may_mask(node) or node in side_sums for node in nodes):
            floats |= values
    changed = {}
    for node, spec in specs.items():
        is_product = node.kind == "linear" or (any(in_transformer) and embeds_patches(node.kind, node.arguments))
        if is_product and node.outputs[0] in floats and spec.output == "own" and target.has_float_results:
            changed[node] = replace(spec, output="open")  # engines need a quantizer only after a real convolution
        elif not node.op.weighted and spec.inputs in ("own", "if_read") and not floats.isdisjoint(node.inputs):
            changed[node] = _FLOAT
        if node.kind == "linear" and node.inputs[0] in floats and any(in_transformer) and spec.inputs == "own":
            changed[node] = replace(changed.get(node, spec), smooths=node.arguments["weight"].dim() == 2)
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


def _side_sums(graph: Graph) -> set[Node]:
    """Return the sums of a layer's result and of something that comes, through no layer, from other inputs."""
    sources, after_layers = (
        {value: {value} for value in graph.inputs},
        graph.descendants(x for x in graph.nodes if x.op.weighted),
    )
    found = set()
    for node in graph.nodes:
        own = [sources.get(value, set()) for value in node.inputs]
        sources.update(dict.fromkeys(node.outputs, set[Value]().union(*own)))
        is_mixed = len({value.producer in after_layers for value in node.inputs}) == 2
        if node.name in _SUMS and len(own) == 2 and is_mixed and own[0].isdisjoint(own[1]):
            found.add(node)
    return found


def _may_mask(node: Node) -> bool:
    """Return whether the op fills a mask in, or is a softmax whose scores may have had one added."""
    if node.kind != "softmax":
        return node.name in _MASKINGS
    waiting, seen = node.producers, set[Node]()
    while waiting:
        if (source := waiting.pop()) not in seen and not _ends_stretch(source):
            seen.add(source)
            waiting += source.producers if source.op.copies or source.op.pointwise or source.kind == "affine" else []
    return any(each.name in _SUMS or each.kind == "other" for each in seen)
