"""A forward graph and its backward, with edits that keep the one's saved outputs and the other's inputs in step."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ...torch_internals.aot import Partition, is_plain_op, size_hint, traced_call

aten = torch.ops.aten


def fake_value(node: Node) -> Any:
    return node.meta.get("val")


def numel_hint(node: Node) -> int:
    """Return a tensor's size in the call being compiled. Return 0 for a non-tensor or a data-dependent size."""
    x = fake_value(node)
    return size_hint(x.numel()) if isinstance(x, Tensor) and x.layout == torch.strided else 0


def name_of(target: Any) -> str:
    return getattr(target, "__name__", "").split(".")[0]


def original_op(node: Node) -> str:
    """Return the op that this node was part of before decomposition."""
    return name_of(node.meta.get("original_aten", node.target))


def is_attention(node: Node) -> bool:
    return name_of(node.target).startswith("_scaled_dot_product_")


def memory_owner(node: Node) -> Node:
    """Return the node whose memory this one is a view of, or the node itself."""
    while getattr((node.all_input_nodes[0] if node.target is operator.getitem else node).target, "is_view", False):
        node = node.all_input_nodes[0]
    return node


def call_before(place: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Insert a call before `place`, with its fake value."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, args, kwargs)
    node.meta["val"] = traced_call(target, *map_arg((args, kwargs), fake_value))
    return node


class Graphs:
    def __init__(self, partition: Partition) -> None:
        self.partition, self.forward, self.backward = partition, partition.forward.graph, partition.backward.graph
        results: Any = self.forward.output_node().args[0]
        self._results, self._saved = list(results[: partition.results]), list(results[partition.results :])
        by_name = {node.name: node for node in self._saved}
        inputs = self.backward.find_nodes(op="placeholder")
        # Maps the backward's inputs to the forward's nodes.
        self.saved: dict[Node, Node] = {node: by_name[node.name] for node in inputs if node.name in by_name}
        self._in_forward, self._added = dict(self.saved), dict[Node, Node]()
        self._by_call = {_call_key(node.target, node.args, node.kwargs): node for node in self.forward.nodes}
        self._first_tensor = next(node for node in inputs if not _is_number(node))
        # Which of the backward's nodes depend on the gradient, and which the forward could compute as well.
        self.from_grad = {node for node in inputs if node not in self.saved}
        self.from_forward = set(self.saved)
        for node in self.backward.nodes:
            if any(each in self.from_grad for each in node.all_input_nodes):
                self.from_grad.add(node)
            elif self.from_forward.issuperset(node.all_input_nodes) and is_plain_op(node):
                self.from_forward.add(node)

    def in_forward(self, node: Node) -> Node:
        """Return the forward's node for one in `from_forward`. If there is none, add it right after its inputs."""
        if node not in self._in_forward:
            args, kwargs = map_arg((node.args, node.kwargs), self.in_forward)
            key = _call_key(node.target, args, kwargs)
            if key not in self._by_call:
                with self.forward.inserting_before(self.after(*map(self.in_forward, node.all_input_nodes))):
                    self._by_call[key] = self.forward.node_copy(node, self.in_forward)
            self._in_forward[node] = self._by_call[key]
        return self._in_forward[node]

    def after(self, *nodes: Node) -> Node:
        """Return the first insertion point in the forward at which all of these nodes are computed."""
        place = max([*nodes, *self.forward.find_nodes(op="placeholder")[-1:]]).next
        while place.target is operator.getitem:
            place = place.next
        return place

    def save(self, node: Node) -> Node:
        """Save a forward node for the backward, and return the backward's new input."""
        if node not in self._added:
            with self.backward.inserting_before(self._first_tensor):
                self._added[node] = self.backward.placeholder(f"kept_{len(self._added)}")
            self._added[node].meta["val"] = fake_value(node)
        return self._added[node]

    def drop_unread(self) -> None:
        """Stop saving the tensors that the backward no longer reads."""
        self.backward.eliminate_dead_code()
        for node in [node for node in self.saved if not node.users and isinstance(fake_value(node), Tensor)]:
            self._saved.remove(self.saved.pop(node))
            self.backward.erase_node(node)

    def finish(self) -> None:
        """Recompile both graphs. The forward returns saved tensors before sizes, and the backward takes them after."""
        if any(_is_number(node) for node in self._added):  # a size may be a product, of which it needs the factors
            for node in self.forward.find_nodes(op="placeholder"):
                if isinstance(fake_value(node), torch.SymInt) and node not in self._saved:
                    self.save(node)
        sizes = [node for node in self._added if _is_number(node)]
        tensors = [node for node in self._added if not _is_number(node)]
        for node in sizes:
            self._added[tensors[0]].prepend(self._added[node])
        self.forward.output_node().args = ((*self._results, *tensors, *self._saved, *sizes),)
        for module in (self.partition.forward, self.partition.backward):
            module.graph.eliminate_dead_code()
            module.graph.lint()
            module.recompile()


def _is_number(node: Node) -> bool:
    return isinstance(fake_value(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def _call_key(target: Any, args: Any, kwargs: Any) -> Hashable:
    return target, repr((args, kwargs))
