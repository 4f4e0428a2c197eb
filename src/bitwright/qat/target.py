"""What training needs to know of a chip."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from ..capture.graph import Node
from ..formats import Format

Arguments = Mapping[str, Any]
# Rounds the nth tensor inside a rewrite.
InnerRounding = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class Rewrite:
    """An op that the chip runs as several layers, with rounding between them."""

    run: Callable[[InnerRounding, Arguments, Tensor], Tensor]
    inner: int  # how many tensors it rounds
    # The derivative, if each output depends on one input. Such a rewrite is a table over the input's codes.
    slope: Callable[[Arguments, Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Rule:
    """How a chip runs one op."""

    rounds: bool = False  # whether its inputs are quantized
    rounds_if_read: bool = False  # but only where a layer that rounds reads its result
    rounds_result: bool = False  # whether it rounds its result too, after a ReLU that alone reads it
    passes: bool = False  # whether it is no layer at all
    rectifies: bool = False  # whether a ReLU comes before that
    keeps_range: bool = False  # whether its output takes the widest range among its inputs
    keeps_levels: bool = False  # whether it only picks among its input's values, which then keep their window
    rewrite: Rewrite | None = None
    note: str = ""  # what the report says of the rewrite
    obstacle: str = ""  # why the op cannot be exported, and the cure


@runtime_checkable
class Target(Protocol):
    @property
    def activation_format(self) -> Format: ...

    @property
    def weight_format(self) -> Format: ...

    @property
    def keeps_ranges(self) -> bool:
        """Whether the exported ranges are the ones used. If not, the chip's tools measure the extremes themselves."""

    @property
    def preprocesses(self) -> bool:
        """Whether the chip can turn pixels into the model's input."""

    def rule(self, node: Node, alone: bool) -> Rule:
        """`alone` says that the node's input comes from a layer on the chip, and that nothing else reads it."""
