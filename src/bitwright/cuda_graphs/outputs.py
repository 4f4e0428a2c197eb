"""Outputs that other outputs are computed from, such as features beside logits.

A replay passes the gradient between them inside its graph. The parameters' gradients are right, but whoever looks at
such an output's own would get only the part that comes straight from the loss.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..torch_internals import hooks_of

FED_OUTPUT = "the loop looks at the gradient of an output that another output is computed from"


def edges_below(outputs: Sequence[Tensor]) -> Iterator[tuple[Any, int]]:
    """Yield each (node, number) to which autograd passes a gradient on the way down from these outputs."""
    waiting: list[Any] = [get_gradient_edge(y).node for y in outputs if y.requires_grad]
    seen = set(waiting)
    while waiting:
        for node, number in waiting.pop().next_functions:
            if node is not None:
                yield node, number
                if node not in seen:
                    seen.add(node)
                    waiting.append(node)


def feeding_outputs(outputs: Sequence[Tensor]) -> list[int]:
    edges = set(edges_below(outputs)) if len(outputs) > 1 else set()
    return [place for place, y in enumerate(outputs) if (y.grad_fn, y.output_nr) in edges]


class Audience:
    """Tells whether the user has asked for a tensor's gradient. Its maker adds one hook of its own to the tensor."""

    def __init__(self, y: Tensor) -> None:
        self._tensor, self._hooks = weakref.ref(y), hooks_of(y.register_hook)

    def exists(self) -> bool:
        return len(self._hooks) > 1 or ((y := self._tensor()) is not None and y.retains_grad)
