"""What a lowering writes its layers to.

A lowering runs on shapes to give its quantization spec and its exported layers, and on data to simulate them.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...formats import fake_quantize
from ...plan.target import InnerRounding
from ..layers import WEIGHT_FORMAT, WEIGHTED, Layer, run_layer


class Unsupported(Exception):
    """The chip cannot run this call. The text gives the cause and the cure."""


class Builder:
    """Takes a lowering's layers. A subclass runs them, or writes them down."""

    def __init__(self) -> None:
        self.note = ""

    def make(self, layer: Layer, inputs: Sequence[Tensor], in_place: bool) -> list[Tensor]:
        raise NotImplementedError

    def may_overwrite(self, x: Tensor) -> bool:
        """Return whether nothing outside this lowering reads x."""
        raise NotImplementedError

    def add(self, type: str, *inputs: Tensor, blobs: Sequence[Tensor] = (), **params: Any) -> Tensor:
        return self.make(Layer(type, params, list(blobs)), inputs, False)[0]

    def activate(self, type: str, x: Tensor, blobs: Sequence[Tensor] = (), **params: Any) -> Tensor:
        """Add an activation after which the lowering has no more use for x. In place, it merges into x's layer."""
        return self.make(Layer(type, params, list(blobs)), [x], self.may_overwrite(x))[0]

    def slice(self, x: Tensor, axis: int, points: Sequence[int]) -> list[Tensor]:
        return self.make(Layer("Slice", {"axis": axis, "slice_point": list(points)}), [x], False) if points else [x]

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        """Add a Reshape if x needs one. `shape` leaves out the batch."""
        return x if tuple(x.shape[1:]) == shape else self.add("Reshape", x, shape=[0, *shape])

    def explain(self, note: str) -> None:
        """Tell the report how the op was rewritten. The outermost lowering speaks last."""
        self.note = note


class Evaluator(Builder):
    """Runs the layers, and rounds what they read. The lowering's own inputs come rounded."""

    def __init__(self, inputs: Sequence[Tensor], sole_reader: bool, rounding: InnerRounding) -> None:
        super().__init__()
        self.inputs, self.sole_reader, self.rounding = list(inputs), sole_reader, rounding
        self.rounded = [(x, x) for x in inputs]
        self.layers: list[Layer] = []
        self.steps = 0  # how many inner tensors were rounded
        self.rounds_input = False

    def _is_input(self, x: Tensor) -> bool:
        return any(x is each for each in self.inputs)

    def may_overwrite(self, x: Tensor) -> bool:
        return self.sole_reader or not self._is_input(x)

    def make(self, layer: Layer, inputs: Sequence[Tensor], in_place: bool) -> list[Tensor]:
        layer.bottoms, layer.tops = ["in"], ["in" if in_place else "out"]
        self.layers.append(layer)
        operands = [self._round(x) for x in inputs] if layer.rounds else inputs
        blobs = None
        if layer.type in WEIGHTED and not inputs[0].is_meta:  # a rewrite's fixed weights, which have no bias
            blobs = [fake_quantize(layer.blobs[0].to(inputs[0].device, non_blocking=inputs[0].is_cuda), WEIGHT_FORMAT)]
        outputs = run_layer(layer, operands, blobs)
        if not layer.rounds and self._is_input(inputs[0]):  # its result is what the op's own quantizer rounds
            self.inputs += outputs
            self.rounded += [(y, y) for y in outputs]
        return outputs

    def _round(self, x: Tensor) -> Tensor:
        self.rounds_input |= self._is_input(x)
        for source, result in self.rounded:
            if source is x:
                return result
        self.rounded.append((x, self.rounding(self.steps, x)))
        self.steps += 1
        return self.rounded[-1][1]
