"""One eval forward as a flat graph of the tensors that derive from the model's inputs."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

import torch

from ..errors import ArgumentError
from ..torch_internals import tree_map, tree_map_only
from .ops import OPS, OpSpec

VIEW_WRITE = "write through a view"  # the name of the node that brings a tensor up to date with such a write


@dataclass(eq=False, repr=False)
class Value:
    """A tensor between two writes. An in-place op reads one value and makes another."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    producer: "Node | None"  # None for an input of the model
    consumers: list["Node"] = field(default_factory=list)
    escapes: bool = False  # the model returns it, or keeps it after the forward
    sample: torch.Tensor | None = None  # its first example, if the trace kept values

    @property
    def sole_consumer(self) -> "Node | None":
        return self.consumers[0] if len(self.consumers) == 1 and not self.escapes else None


class CallKey(NamedTuple):
    """Identifies a call from one forward to the next."""

    module: str  # path of the module whose own code made it
    kind: str
    number: int  # counts that module's calls of this kind


@dataclass(eq=False, repr=False)
class Node:
    """One torch call, or several that `patterns` has joined."""

    kind: str  # its entry in the op table
    name: str  # as the model spelled it
    call: CallKey
    inputs: list[Value]
    positions: list[int] = field(default_factory=list)  # where the inputs stand among the call's operands
    arguments: dict[str, Any] = field(default_factory=dict)  # by name, with a Value in place of each activation
    outputs: list[Value] = field(default_factory=list)
    own_tensors: frozenset[str] = frozenset()  # the arguments that are the calling module's attributes of that name
    in_place: bool = False
    has_gradient: bool = True  # false under no_grad, as inside an autograd.Function
    direct: bool = True  # false if it was joined with the calls before it, and so gets other tensors than `inputs`
    move: Callable[[torch.Tensor], torch.Tensor] | None = None  # repeats the call, if it only moves elements
    keeps_view: bool = False  # its result is a view, and the memory is written through one tensor and read by another
    constant: Any = None  # the recipe of an operand that is one number, or one for each channel; a norm has several
    part_of: str = ""  # the name of the composite call that was spelled out into this one and others

    def __str__(self) -> str:
        return f"{self.module or '(model)'}: {self.name}" + (f" #{self.call.number + 1}" if self.call.number else "")

    @property
    def op(self) -> OpSpec:
        return OPS[self.kind]

    @property
    def has_own_weights(self) -> bool:
        """Whether the weight and bias are the calling module's own parameters, and not computed."""
        return {"weight", "bias"} <= self.own_tensors

    @property
    def module(self) -> str:
        return self.call.module

    @property
    def consumers(self) -> list["Node"]:
        return [consumer for value in self.outputs for consumer in value.consumers]

    @property
    def producers(self) -> list["Node"]:
        return [value.producer for value in self.inputs if value.producer is not None]


@dataclass(eq=False)
class Graph:
    """The calls of one forward, and the values between them."""

    nodes: list[Node] = field(default_factory=list)  # in the order that they ran
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    results: dict[str, list[Value]] = field(default_factory=dict)  # what each module that ran returned, by path
    calls: dict[tuple[str, str], int] = field(default_factory=dict)  # how many, by module path and kind
    unused_weights: dict[str, list[str]] = field(default_factory=dict)  # matrices that no layer read, by module path
    lookups: dict[str, bool] = field(default_factory=dict)  # by path, whether its embeddings read its own `weight`
    constant_outputs: int = 0  # how many returned tensors do not derive from the inputs
    opaque_outputs: list[str] = field(default_factory=list)  # the classes of returned objects that hide tensors
    named: dict[str, Value] = field(default_factory=dict)  # by its name in the file that the model was read from
    # If the trace kept values: each `LoggedCall`, and each tensor that the model returned, after its Value or None.
    log: list[Any] = field(default_factory=list)
    returned: list[Any] = field(default_factory=list)

    def copy(self) -> "Graph":
        """Return a graph that can be edited without changing this one. Its log still has this one's values."""
        values = [*self.inputs, *(value for node in self.nodes for value in node.outputs)]
        twins: dict[Any, Any] = {each: copy.copy(each) for each in (*self.nodes, *values)}
        graph = copy.copy(self)
        for each in (graph, *twins.values()):
            fields = {name: x for name, x in vars(each).items() if name not in ("call", "log", "constant", "calls")}
            vars(each).update(tree_map_only((Node, Value), lambda x: twins.get(x, x), fields))
        return graph

    def spelled_out(self) -> frozenset[str]:
        """Return the modules whose composite calls are recorded as their parts."""
        return frozenset(node.module for node in self.nodes if node.part_of)

    def without_composites(self) -> "Graph":
        """Return a graph in which those parts are unknown ops, and take no call's number, as the whole would not."""
        if not self.spelled_out():
            return self
        graph, parts = self.copy(), Counter[str]()
        for node in graph.nodes:
            if node.part_of:
                parts[node.module] += node.name.startswith("linear")
                node.kind, node.name, node.part_of, node.positions, node.arguments = "other", node.part_of, "", [], {}
                node.call = CallKey(node.module, "other", 0)
            elif node.call.kind == "linear":
                node.call = node.call._replace(number=node.call.number - parts[node.module])
        counts = {key: count - parts[key[0]] * (key[1] == "linear") for key, count in self.calls.items()}
        graph.calls = {key: count for key, count in counts.items() if count}
        return graph

    def ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """Return these nodes and all that feed them."""
        found = set(nodes)
        for node in reversed(self.nodes):
            if node in found:
                found.update(node.producers)
        return found

    def descendants(self, nodes: Iterable[Node]) -> set[Node]:
        """Return these nodes and all that they feed."""
        found = set(nodes)
        for node in self.nodes:
            if node in found:
                found.update(node.consumers)
        return found

    def needed_for(self, values: Iterable[Value]) -> set[Node]:
        """Return the nodes that these values are computed from."""
        return self.ancestors(value.producer for value in values if value.producer is not None)

    def results_of(self, names: Sequence[str]) -> list[Value]:
        """Return the tensors of a file, or else the results of the modules, that a user named as outputs."""
        known = {**self.results, **{name: [value] for name, value in self.named.items()}}
        for name in (each for each in names if not known.get(each)):
            raise unknown_output(name, known)
        return [value for name in names for value in known[name]]


def unknown_output(name: str, known: Iterable[str]) -> ArgumentError:
    near = get_close_matches(str(name), known)
    hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
    return ArgumentError(
        f"outputs= names {name!r}, which is no module that returned a tensor, and no tensor that the model makes.{hint}"
    )


def graph_as_data(graph: Graph) -> list[tuple[str, dict[str, Any]]]:
    """Return the class name and fields of the graph, and of each node and value. They refer to each other as {"@": n}.

    Pickled models hold this, so a field that is added needs a default, and none may be renamed.
    """
    items: list[Any] = [graph]
    places: dict[Node | Value, int] = {}

    def refer(item: Node | Value) -> dict[str, int]:
        if places.setdefault(item, len(items)) == len(items):
            items.append(item)
        return {"@": places[item]}

    data = []
    for item in items:  # which grows meanwhile
        plain = {name: tuple(each) if isinstance(each, CallKey) else each for name, each in vars(item).items()}
        data.append((type(item).__name__, tree_map_only((Node, Value), refer, plain)))
    return data


def graph_from_data(data: list[tuple[str, dict[str, Any]]]) -> Graph:
    """Undo `graph_as_data`."""
    kinds: dict[str, Any] = {"Graph": Graph, "Node": Node, "Value": Value}
    items = [kinds[kind](**plain) for kind, plain in data]

    def resolve(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and not x.is_meta:
            return x.cpu()  # `map_location` may have moved it
        return items[x["@"]] if isinstance(x, dict) else x

    for item in items:
        vars(item).update(tree_map(resolve, vars(item), is_leaf=lambda x: isinstance(x, dict) and "@" in x))
        if isinstance(item, Node):
            item.call = CallKey(*item.call)
    return items[0]
