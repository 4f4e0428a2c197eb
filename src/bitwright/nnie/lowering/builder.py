"""What a lowering writes its layers to.

A lowering runs on shapes to give its quantization spec and its exported layers, and on data to simulate them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...formats import GFPQ, fake_quantize
from ...kernels.constants import on_device
from ...plan.target import InnerRounding
from ..layers import WEIGHTED, Layer, run_layer

Variant = Callable[["Builder", Tensor], Tensor]  # one way to write something as layers


class Unsupported(Exception):
    """The chip cannot run this call. The text gives the cause and the cure."""


class Builder:
    """Takes a lowering's layers. A subclass runs them, or writes them down."""

    def __init__(self, bits: int) -> None:
        self.bits, self.note = bits, ""
        self.only_if_needed = False  # as in `OpSpec`, for a form of an op. Its spec then has a `fallback`

    def make(self, layer: Layer, inputs: Sequence[Tensor], in_place: bool) -> list[Tensor]:
        raise NotImplementedError

    def may_overwrite(self, x: Tensor) -> bool:
        """Return whether nothing outside this lowering reads x."""
        raise NotImplementedError

    def affine(self, x: Tensor, scale: Tensor | float, shift: Tensor | float = 0.0) -> Tensor:
        """Add a BatchNorm and a Scale that give x * scale + shift, with one number each or one a channel."""
        raise NotImplementedError

    def best_of(self, x: Tensor, function: Callable[[Tensor], Tensor], *variants: Variant) -> Tensor:
        """Add the best known and cheapest of these variants. Each reads x as codes, and gives `function` of that."""
        raise NotImplementedError

    def merges_affine(self, x: Tensor) -> bool:
        """Return whether an `affine` of x would be a part of the convolution that makes x."""
        return False

    def add(self, type: str, *inputs: Tensor, blobs: Sequence[Tensor] = (), **params: Any) -> Tensor:
        return self.make(Layer(type, params, list(blobs)), inputs, False)[0]

    def activate(self, type: str, x: Tensor, blobs: Sequence[Tensor] = (), **params: Any) -> Tensor:
        """Add an activation after which the lowering has no more use for x. In place, it merges into x's layer."""
        return self.make(Layer(type, params, list(blobs)), [x], self.may_overwrite(x))[0]

    def slice(self, x: Tensor, axis: int, points: Sequence[int]) -> list[Tensor]:
        return self.make(Layer("Slice", {"axis": axis, "slice_point": list(points)}), [x], False) if points else [x]

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        """Add a Reshape if x needs one, or a Flatten, which tells the mapper of a vector. `shape` has no batch."""
        if tuple(x.shape[1:]) == shape:
            return x
        return self.add("Flatten", x, axis=1) if len(shape) == 1 else self.add("Reshape", x, shape=[0, *shape])

    def explain(self, note: str) -> None:
        """Tell the report how the op was rewritten. The outermost lowering speaks last."""
        self.note = note


class Evaluator(Builder):
    """Runs the layers, and rounds what they read. The lowering's own inputs come rounded."""

    def __init__(self, inputs: Sequence[Tensor], sole_reader: bool, bits: int, rounding: InnerRounding) -> None:
        super().__init__(bits)
        self.inputs, self.sole_reader, self.rounding = list(inputs), sole_reader, rounding
        self.rounded = [(x, x) for x in inputs]
        self.factors = [1.0] * len(inputs)  # by which each was multiplied, before it was rounded
        self.layers: list[Layer] = []
        self.steps = 0  # how many inner tensors were rounded
        self.rounds_input = self.has_layers = False

    def _position(self, x: Tensor) -> int | None:
        return next((index for index, each in enumerate(self.inputs) if x is each), None)

    def may_overwrite(self, x: Tensor) -> bool:
        return self.sole_reader or self._position(x) is None

    def make(self, layer: Layer, inputs: Sequence[Tensor], in_place: bool) -> list[Tensor]:
        layer.bottoms, layer.tops, self.has_layers = ["in"], ["in" if in_place else "out"], True
        self.layers.append(layer)
        rounds = layer.reads_codes or layer.type == "Concat"
        operands = [self._round(x) for x in inputs] if rounds else inputs
        blobs = None
        if layer.type in WEIGHTED and not inputs[0].is_meta:  # a rewrite's fixed weights, which have no bias
            blobs = [fake_quantize(on_device(layer.blobs[0], inputs[0].device), GFPQ(self.bits))]
        outputs = run_layer(layer, operands, blobs)
        return outputs if rounds else [self._unrounded(inputs[0], outputs[0])]

    def affine(self, x: Tensor, scale: Tensor | float, shift: Tensor | float = 0.0) -> Tensor:
        """The export picks numbers that the chip holds almost exactly, so nothing is truncated here."""
        self.has_layers = True
        if isinstance(scale, Tensor) or isinstance(shift, Tensor):  # no rewrite has these, so x is only a shape
            return self._unrounded(x, x.clone())
        if (position := self._position(x)) is not None:
            self.factors[position] *= scale
        return self._unrounded(x, x * scale + shift)

    def best_of(self, x: Tensor, function: Callable[[Tensor], Tensor], *variants: Variant) -> Tensor:
        self.has_layers = True
        return function(self._round(x))

    def _unrounded(self, x: Tensor, y: Tensor) -> Tensor:
        """Note that y was made from x by a layer that reads linear values."""
        if (position := self._position(x)) is not None:  # then y is what the op's own quantizer rounds
            self.inputs[position] = y
            self.rounded.append((y, y))
        return y

    def _round(self, x: Tensor) -> Tensor:
        self.rounds_input |= self._position(x) is not None
        for source, result in self.rounded:
            if source is x:
                return result
        self.rounded.append((x, self.rounding(self.steps, x)))
        self.steps += 1
        return self.rounded[-1][1]
