"""Run a part of a traced forward again, call by call, on other tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import tree_unflatten
from .inputs import tensors_in
from .nodes import Node, Value


@dataclass(eq=False)
class LoggedCall:
    """One call as the model made it. A node may since have been joined with others."""

    node: Node
    function: Callable[..., Any] | None  # None for a write through a view, which only renews its first leaf
    leaves: list[Any]  # of (args, kwargs), with a Value in place of each activation
    structure: Any
    outputs: list[Value] = field(default_factory=list)
    written: list[int] = field(default_factory=list)  # the leaves that are its outputs, if it works in place

    @property
    def inputs(self) -> list[Value]:
        return [each for each in self.leaves if isinstance(each, Value)]


def calls_for(log: Sequence[LoggedCall], wanted: Iterable[Value], given: Iterable[Value]) -> list[LoggedCall]:
    """Return the calls that make these values from those, or else from the model's inputs."""
    known, found = set(given), []
    needed = set(wanted) - known
    for call in reversed(log):
        if not needed.isdisjoint(call.outputs):
            needed.update(each for each in call.inputs if each not in known)
            found.append(call)
    return found[::-1]


def replay(
    calls: Sequence[LoggedCall],
    given: Mapping[Value, Tensor],
    stand_ins: Mapping[Node, Callable[[Tensor], Tensor]] | None = None,
) -> dict[Value, Tensor]:
    """Return every value that the calls make, on the CPU in float32. A stand-in replaces a call of one input."""
    tensors = {value: x.clone() for value, x in given.items()}
    for call in calls:
        leaves = [tensors[each] if isinstance(each, Value) else on_cpu(each) for each in call.leaves]
        for place in (each for each in call.written if not isinstance(call.leaves[each], Value)):
            leaves[place] = leaves[place].clone()
        if stand_ins and call.node in stand_ins:
            x = tensors[call.inputs[0]]
            result = x.copy_(stand_ins[call.node](x)) if call.written else stand_ins[call.node](x)
        elif call.function is not None:
            args, kwargs = tree_unflatten(leaves, call.structure)
            result = call.function(*args, **kwargs)
        made = [leaves[place] for place in call.written] or tensors_in(result)
        tensors.update(zip(call.outputs, made, strict=True))
    return tensors


def on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        is_half = leaf.dtype in (torch.float16, torch.bfloat16)
        return leaf.detach().to("cpu", torch.float32 if is_half else leaf.dtype)
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf
