"""Choose the values to encode in a compiled graph.

`Uses` is the allow-list: the places where the backward is linear in a value of the forward, so that noise on it
averages out. `choose_cuts` encodes such a value only if that frees more memory than its codes take.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...graph.ops import ATEN_RESHAPES
from ...kernels.packing import GROUP
from ..codecs import (
    ACTIVATION_BITS,
    FLOATS,
    MAX_IMAGE_CHANNELS,
    MIN_CHAIN_BITS,
    MIN_DERIVATIVE_BITS,
    MIN_ELEMENTS,
    MIN_SCORE_BITS,
    MIN_VALUE_BITS,
    SOFTMAX_BITS,
)
from ..op_facts import PRODUCTS, SHAPE_ONLY_OPS, Trait, has_trait
from .chains import chain_family
from .graphs import Graphs, fake_value, is_attention, memory_owner, name_of, numel_hint, original_op

_MAX_DEPTH = 12  # of a walk through the graph
_POOLS = {f"{name}_backward" for name in ("max_pool2d_with_indices", *SHAPE_ONLY_OPS) if "pool" in name}
_NORMS = {Trait.BATCH_NORM: "batch_norm", Trait.ROW_NORM: "layer_norm"}


def _is_backward_of(op: str, traits: int) -> bool:
    return op.endswith("_backward") and has_trait(op.removesuffix("_backward"), traits)


class Use(NamedTuple):
    """A use that tolerates noise."""

    family: str  # as in `exact=`
    min_bits: int = 1


SHAPE_ONLY, MASK = Use("shape"), Use("mask")


def join_derivatives(graphs: Graphs) -> None:
    """Rewrite (gradient * a) * b, as in SiLU's backward, to gradient * (a * b), which saves one tensor and not two."""
    for node in list(graphs.backward.nodes):
        if _is_backward_of(original_op(node), Trait.SMOOTH) and (outer := _factors(graphs, node)):
            inner = _factors(graphs, outer[0]) if original_op(outer[0]) == original_op(node) else None
            if inner and len(outer[0].users) == 1 and fake_value(inner[1]).dtype == fake_value(node).dtype:
                node.prepend(outer[0])
                outer[0].args, node.args = (inner[1], outer[1]), (inner[0], outer[0])
                graphs.from_grad.remove(outer[0])
                graphs.from_forward.add(outer[0])


def _factors(graphs: Graphs, node: Node) -> tuple[Node, Node] | None:
    """Return the two factors if the node multiplies a gradient by a forward value of the same size."""
    if name_of(node.target) == "mul" and len(both := node.all_input_nodes) == 2:
        for gradient, other in (both, both[::-1]):
            if gradient in graphs.from_grad and other in graphs.from_forward and numel_hint(other) == numel_hint(node):
                return gradient, other
    return None


class Uses:
    """Classifies how the backward reads each value of the forward."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        # The forward's nodes that depend on more than weights, and those that come after a layer.
        self.data: set[Node] = set(graphs.partition.data)
        self.after_layer: set[Node] = set()
        for node in graphs.forward.nodes:
            if numel_hint(node) or isinstance(fake_value(node), tuple | list):
                inputs = node.all_input_nodes
                if not self.data.isdisjoint(inputs):
                    self.data.add(node)
                    if has_trait(original_op(node), Trait.LAYER) or not self.after_layer.isdisjoint(inputs):
                        self.after_layer.add(node)

    def of(self, user: Node, x: Node) -> Use | None:
        """Return how a gradient-dependent node uses the forward's value x, or None if x must stay exact."""
        positions, name = [position for position, each in enumerate(user.args) if each is x], name_of(user.target)
        if not positions or fake_value(x).dtype not in FLOATS:
            return None
        if is_attention(user):
            first = int(name.endswith("_backward"))
            is_input = all(first <= position < first + 3 for position in positions)
            bits = MIN_VALUE_BITS if positions == [first + 2] else MIN_SCORE_BITS
            return Use("attention", bits) if is_input and user.meta.get("reruns") else None
        if len(positions) > 1:
            return None
        if name.lstrip("_") in _POOLS and positions == [1]:
            return SHAPE_ONLY
        if name == "convolution_backward" and positions == [1]:
            wanted: Any = user.args[-1]
            is_image = not wanted[0] and numel_hint(x) and self._has_few_channels(x)
            return SHAPE_ONLY if not wanted[1] else None if is_image else Use("convolution")
        if positions[0] in PRODUCTS.get(name, ()):
            return self._operand(self.graphs.in_forward(x))
        if name == "mul" or (name == "fma" and positions != [2]):
            return self._factor(original_op(user), x)
        return None

    @staticmethod
    def _has_few_channels(x: Node) -> bool:
        channels = fake_value(x).shape[1]
        return isinstance(channels, int) and channels <= MAX_IMAGE_CHANNELS

    def _operand(self, x: Node) -> Use | None:
        if has_trait(original_op(_producer(x, "mul", "native_dropout")), Trait.SOFTMAX):
            return Use("attention", SOFTMAX_BITS)
        # A weight that was computed outside the graph looks like data, but stands on the right.
        producer = _producer(x)
        return None if producer not in self.after_layer and 1 in _sides(producer) else Use("matmul")

    def _factor(self, op: str, x: Node) -> Use | None:
        for traits, family in _NORMS.items():
            if _is_backward_of(op, traits):
                return Use(family)
        if _is_backward_of(op, Trait.SMOOTH):
            return Use("activation", MIN_DERIVATIVE_BITS)
        producer = _producer(self.graphs.in_forward(x), "neg")
        if op == "_softmax_backward_data":  # only in attention: a loss's logarithm would magnify its errors
            in_attention = (
                has_trait(original_op(producer), Trait.SOFTMAX)
                and fake_value(producer).dim() == 4
                and _sides(producer, "mul")
            )
            return Use("attention", SOFTMAX_BITS) if in_attention else None
        # Other tensors, such as masked logits, can span too wide a range.
        return Use("multiply") if op == "mul" and has_trait(original_op(producer), Trait.LAYER) else None


def _passes(node: Node, also: Collection[str]) -> bool:
    return (name := name_of(node.target)) in also or has_trait(name, Trait.MOVES)


def _producer(node: Node, *also: str) -> Node:
    """Return the node before this one's moves, and before the ops in `also`."""
    for _ in range(_MAX_DEPTH):
        if not _passes(node, also) or has_trait(original_op(node), Trait.LAYER | Trait.SOFTMAX):
            break
        node = max(node.all_input_nodes, key=lambda each: (numel_hint(each), original_op(each) != "native_dropout"))
    return node


def _sides(node: Node, *also: str, depth: int = _MAX_DEPTH) -> set[int]:
    """Return the sides on which matrix products read the node: 0 for the left, 1 for the right."""
    found: set[int] = set()
    for user in node.users:
        name = name_of(user.target)
        found |= {side for side, position in enumerate(PRODUCTS.get(name, ())) if user.args[position] is node}
        if _passes(user, also) and depth:
            found |= _sides(user, *also, depth=depth - 1)
    return found


@dataclass(eq=False)
class Cut:
    """A node of the backward that will be restored from codes, and no longer computed from saved tensors."""

    node: Node
    family: str
    bits: int
    needs: frozenset[Node]  # the large tensors that are saved to compute it, as their memory owners
    # Unless it is a mask: each user that reads the codes, with the ops between the node and it. Others stay exact.
    paths: list[tuple[Node, list[Node]]] = field(default_factory=list)
    starts_chain: bool = False

    @property
    def bytes_each(self) -> float:
        return self.bits / 8 + (4 / GROUP if self.family not in (MASK.family, SHAPE_ONLY.family) else 0)


def _nbytes(node: Node) -> int:
    return numel_hint(node) * fake_value(node).element_size()


def choose_cuts(graphs: Graphs, bits: int | None, exact: Collection[str]) -> list[Cut]:
    """Return the nodes to encode, each with its bit width."""
    uses = Uses(graphs)
    needs: dict[Node, frozenset[Node]] = {}
    for node in graphs.backward.nodes:
        if node in graphs.saved:
            memory = memory_owner(graphs.saved[node])
            needs[node] = frozenset([memory] if numel_hint(memory) >= MIN_ELEMENTS else [])
        elif node in graphs.from_forward:
            sources = [
                each for each in node.all_input_nodes if isinstance(fake_value(each), torch.Tensor | tuple | list)
            ]
            needs[node] = frozenset().union(*(needs[each] for each in sources))
    # The caller holds weights, and the inputs that no layer has made, whatever happens here.
    held = {node for node in graphs.forward.find_nodes(op="placeholder") if node not in graphs.partition.activations}
    kept = set(held)
    cuts: dict[tuple[Node, bool], Cut] = {}

    @cache
    def keep_exact(node: Node) -> None:
        if numel_hint(node) >= MIN_ELEMENTS and fake_value(node).dtype == torch.bool and not _is_replayable(node):
            cuts[node, False] = Cut(node, MASK.family, 1, needs[node])
        elif node in graphs.saved:
            kept.update(needs[node])
        else:
            for each in node.all_input_nodes:
                keep_exact(each)

    def width(use: Use | None, node: Node) -> int | None:
        if use is None or use == SHAPE_ONLY:
            return use and 0
        is_data = any(each in uses.data for each in needs[node])
        return max(bits, use.min_bits) if bits and is_data and use.family not in exact else None

    for user in [node for node in graphs.backward.nodes if node not in graphs.from_forward]:
        for x in [each for each in user.all_input_nodes if each in graphs.from_forward]:
            node, path = x, list[Node]()
            while _is_replayable(node):
                node, path = node.all_input_nodes[0], [node, *path]
            use = uses.of(user, x) if user in graphs.from_grad and numel_hint(node) >= MIN_ELEMENTS else None
            if use is None or (wanted := width(use, node)) is None:
                keep_exact(x)
            else:
                cut = cuts.setdefault((node, not wanted), Cut(node, use.family, wanted, needs[node]))
                cut.bits = max(cut.bits, wanted)
                cut.paths.append((user, path or [x]))
    chains = []
    if bits and set(exact) <= {"attention", "loss"}:  # a chain's input stands for the tensors of all other families
        chains = _chain_cuts(graphs, uses, needs, kept - held, bits)
    coded = frozenset().union(*(cut.needs for cut in chains))
    others = [
        cut
        for cut in cuts.values()
        if cut.family == MASK.family or not (cut.needs - held and cut.needs - held <= coded)
    ]
    return _worthwhile(others, kept - coded) + chains


def _chain_cuts(
    graphs: Graphs, uses: Uses, needs: dict[Node, frozenset[Node]], kept: set[Node], bits: int
) -> list[Cut]:
    """Return cuts for the saved tensors that would stay exact only because a chain starts from them."""
    cuts = []
    for node, saved in graphs.saved.items():
        is_open = (
            needs[node] and needs[node] <= kept and (saved in uses.after_layer or saved in graphs.partition.activations)
        )
        family = chain_family(memory_owner(saved)) if is_open and _only_pointwise(graphs, node) else None
        if family is not None:
            cuts.append(
                Cut(
                    node,
                    family,
                    max(bits, ACTIVATION_BITS if family == "activation" else MIN_CHAIN_BITS),
                    needs[node],
                    [(user, [node]) for user in sorted(node.users)],
                    True,
                )
            )
    return cuts


def _only_pointwise(graphs: Graphs, node: Node) -> bool:
    """Return whether the backward reads a saved tensor in no other ways than a chain's, and its next layer's."""
    readers, seen = Trait.POINTWISE | Trait.MOVES | Trait.REDUCES | Trait.WEIGHTED, {node}
    queue = [node]
    for each in queue:
        if not all(has_trait(name_of(user.target).removesuffix("_backward"), readers) for user in each.users):
            return False
        queue += (found := [user for user in each.users if user in graphs.from_forward and user not in seen])
        seen.update(found)
    return bool(node.users)


def _is_replayable(node: Node) -> bool:
    """Return whether the backward can apply this op to a restored tensor, which other readers can then share."""
    return name_of(node.target) in ATEN_RESHAPES | {"neg"}


def _worthwhile(cuts: list[Cut], kept: set[Node]) -> list[Cut]:
    """Return the cuts that free more memory than they take.

    A tensor is freed only if all its readers are cut, so cuts that share one are kept or dropped together.
    """
    groups: list[tuple[set[Node], list[Cut]]] = []
    for cut in cuts:
        freed, members = set(cut.needs - kept), [cut]
        for group in [group for group in groups if group[0] & freed]:
            groups.remove(group)
            freed, members = freed | group[0], group[1] + members
        groups.append((freed, members))
    chosen = {
        cut
        for freed, members in groups
        if sum(numel_hint(cut.node) * cut.bytes_each for cut in members) < sum(map(_nbytes, freed))
        for cut in members
    }
    return [cut for cut in cuts if cut in chosen]
