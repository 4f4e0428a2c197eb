"""One eval forward as a flat graph of the tensors that derive from the model's inputs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

import torch

from ..errors import ArgumentError


@dataclass(eq=False, repr=False)
class Value:
    """A tensor between two changes. An in-place op reads one value and makes another."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    producer: "Node | None"  # None for an input of the model
    consumers: list["Node"] = field(default_factory=list)
    escapes: bool = False  # the model returns it, or keeps it after the forward
    sample: torch.Tensor | None = None

    @property
    def sole_consumer(self) -> "Node | None":
        return self.consumers[0] if len(self.consumers) == 1 and not self.escapes else None


class CallKey(NamedTuple):
    """Finds a call again in a later forward."""

    module: str  # path of the module whose own code made it
    kind: str
    number: int  # counts that module's calls of this kind


@dataclass(eq=False, repr=False)
class Node:
    kind: str  # from the op table, or a joined pattern; "other" if it is neither
    name: str  # of the op
    call: CallKey
    inputs: list[Value]
    positions: list[int] = field(default_factory=list)  # where the inputs stand among the call's operands
    arguments: dict[str, Any] = field(default_factory=dict)  # by name, with a Value in place of each activation
    outputs: list[Value] = field(default_factory=list)
    in_place: bool = False
    has_gradient: bool = True  # false under no_grad, as inside an autograd.Function
    direct: bool = True  # false if it was joined with the calls before it, and so gets other tensors than `inputs`
    move: Callable[[torch.Tensor], torch.Tensor] | None = None  # repeats the call, if it only moves elements

    def __str__(self) -> str:
        return f"{self.module or '(model)'}: {self.name}" + (f" #{self.call.number + 1}" if self.call.number else "")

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
    nodes: list[Node] = field(default_factory=list)  # in the order that they ran
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    results: dict[str, list[Value]] = field(default_factory=dict)  # what each module that ran returned, by path
    calls: dict[tuple[str, str], int] = field(default_factory=dict)  # by module path and kind

    def ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes and all that feed them."""
        found = set(nodes)
        for node in reversed(self.nodes):
            if node in found:
                found.update(node.producers)
        return found

    def descendants(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes and all that they feed."""
        found = set(nodes)
        for node in self.nodes:
            if node in found:
                found.update(node.consumers)
        return found

    def end_at(self, paths: Sequence[str]) -> None:
        """Make these modules' results the outputs, and drop what they do not need."""
        if not paths:
            raise ArgumentError("outputs= is empty. Name a module, or leave it out.")
        for path in paths:
            if not self.results.get(path):
                near = get_close_matches(str(path), self.results)
                hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
                raise ArgumentError(f"outputs= names {path!r}, which is no module that returned a tensor.{hint}")
        outputs = [value for path in paths for value in self.results[path]]
        needed = self.ancestors(value.producer for value in outputs if value.producer is not None)
        self.nodes = [node for node in self.nodes if node in needed]
        self.outputs = outputs
        for value in self.inputs + [value for node in self.nodes for value in node.outputs]:
            value.consumers = [node for node in value.consumers if node in needed]
            value.escapes = value in outputs
