"""The allow-list: where a backward graph is linear in a value of the forward's, so that noise on it averages out."""

from typing import Any, NamedTuple

from torch.fx import Node

from ..derivatives import FUNCTIONS, LEAST_BITS
from ..policy import FLOATS, LEAST_ATTENTION_BITS, MOST_IMAGE_CHANNELS, SOFTMAX_BITS
from .attention import is_attention
from .graphs import Graphs, elements, name_of, origin, value

_MOST_STEPS = 12
RESHAPES = {"view", "_unsafe_view", "reshape", "permute", "t", "transpose", "expand", "squeeze", "unsqueeze", "alias"}
_MOVES = RESHAPES | {"clone", "convert_element_type", "_to_copy", "slice", "select", "split", "getitem"}
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}  # the places of the operands
_POOLS = {"max_pool2d_with_indices_backward", "avg_pool2d_backward", "_adaptive_avg_pool2d_backward"}
_SOFTMAXES = {"_softmax", "_safe_softmax"}
_DERIVATIVES = {f"{name}_backward" for name in FUNCTIONS}
_NORMS = {
    **dict.fromkeys([f"{maker}_batch_norm_backward" for maker in ("native", "cudnn", "miopen")], "batch_norm"),
    "batch_norm_backward": "batch_norm",
    **dict.fromkeys(["native_layer_norm_backward", "native_group_norm_backward"], "layer_norm"),
    "_fused_rms_norm_backward": "layer_norm",
}
_LAYERS = {"convolution", "relu", "leaky_relu", "hardtanh", "native_layer_norm", "native_group_norm"}
_LAYERS |= {"_native_batch_norm_legit_functional", "cudnn_batch_norm", *_PRODUCTS, *FUNCTIONS}


class Use(NamedTuple):
    family: str  # as in `exact=`
    least_bits: int = 1


SHAPE_ONLY, MASK = Use("shape"), Use("mask")


def join_derivatives(graphs: Graphs) -> None:
    """SiLU's backward is (gradient * a) * b. As gradient * (a * b), it needs one tensor."""
    for node in list(graphs.backward.nodes):
        if origin(node) in _DERIVATIVES and (outer := _factors(graphs, node)):
            inner = _factors(graphs, outer[0]) if origin(outer[0]) == origin(node) else None
            if inner and len(outer[0].users) == 1 and value(inner[1]).dtype == value(node).dtype:
                node.prepend(outer[0])
                outer[0].args, node.args = (inner[1], outer[1]), (inner[0], outer[0])
                graphs.late.remove(outer[0])
                graphs.early.add(outer[0])


def _factors(graphs: Graphs, node: Node) -> tuple[Node, Node] | None:
    """For a product of a gradient and an early tensor of its size, those two."""
    if name_of(node.target) == "mul" and len(both := node.all_input_nodes) == 2:
        for gradient, other in (both, both[::-1]):
            if gradient in graphs.late and other in graphs.early and elements(other) == elements(node):
                return gradient, other
    return None


class Uses:
    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        # The forward's nodes that depend on more than weights, and those that come after a layer.
        self.data: set[Node] = set(graphs.partition.data)
        self.deep: set[Node] = set()
        for node in graphs.forward.nodes:
            if elements(node) or isinstance(value(node), tuple | list):
                inputs = node.all_input_nodes
                if not self.data.isdisjoint(inputs):
                    self.data.add(node)
                    if origin(node) in _LAYERS or not self.deep.isdisjoint(inputs):
                        self.deep.add(node)

    def of(self, user: Node, x: Node) -> Use | None:
        """How a late node uses the early x; None if it must be exact."""
        places, name = [place for place, each in enumerate(user.args) if each is x], name_of(user.target)
        if not places or value(x).dtype not in FLOATS:
            return None
        if is_attention(user):
            first = int(name.endswith("_backward"))
            is_input = all(first <= place < first + 3 for place in places)
            return Use("attention", LEAST_ATTENTION_BITS) if is_input and user.meta.get("reruns") else None
        if len(places) > 1:
            return None
        if name in _POOLS and places == [1]:
            return SHAPE_ONLY
        if name == "convolution_backward" and places == [1]:
            wanted: Any = user.args[-1]
            is_image = not wanted[0] and elements(x) and self._has_few_channels(x)
            return SHAPE_ONLY if not wanted[1] else None if is_image else Use("convolution")
        if places[0] in _PRODUCTS.get(name, ()):
            return self._operand(self.graphs.lifted(x))
        if name == "mul" or (name == "fma" and places != [2]):
            return self._factor(origin(user), x)
        return None

    @staticmethod
    def _has_few_channels(x: Node) -> bool:
        channels = value(x).shape[1]
        return isinstance(channels, int) and channels <= MOST_IMAGE_CHANNELS

    def _operand(self, x: Node) -> Use | None:
        if origin(_maker(x, _MOVES | {"mul", "native_dropout"})) in _SOFTMAXES:
            return Use("attention", SOFTMAX_BITS)
        # A weight that was computed outside the graph looks like data, but stands on the right.
        maker = _maker(x, _MOVES)
        return None if maker not in self.deep and 1 in _sides(maker, _MOVES) else Use("matmul")

    def _factor(self, op: str, x: Node) -> Use | None:
        if op in _NORMS:
            return Use(_NORMS[op])
        if op in _DERIVATIVES:
            return Use("activation", LEAST_BITS)
        maker = _maker(self.graphs.lifted(x), _MOVES | {"neg"})
        if op == "_softmax_backward_data":  # only in attention: a loss's logarithm would magnify its errors
            in_attention = origin(maker) in _SOFTMAXES and value(maker).dim() == 4 and _sides(maker, _MOVES | {"mul"})
            return Use("attention", SOFTMAX_BITS) if in_attention else None
        # Other tensors, such as masked logits, can span too wide a range.
        return Use("multiply") if op == "mul" and origin(maker) in _LAYERS else None


def _maker(node: Node, through: set[str]) -> Node:
    for _ in range(_MOST_STEPS):
        if name_of(node.target) not in through or origin(node) in _LAYERS | _SOFTMAXES:
            break
        node = max(node.all_input_nodes, key=lambda each: (elements(each), origin(each) != "native_dropout"))
    return node


def _sides(node: Node, through: set[str], steps: int = _MOST_STEPS) -> set[int]:
    """Where matrix products read the node: 0 for the left, 1 for the right."""
    found: set[int] = set()
    for user in node.users:
        name = name_of(user.target)
        found |= {side for side, place in enumerate(_PRODUCTS.get(name, ())) if user.args[place] is node}
        if name in through and steps:
            found |= _sides(user, through, steps - 1)
    return found
