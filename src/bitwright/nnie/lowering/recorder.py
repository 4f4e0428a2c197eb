"""Write a lowering's layers down, and choose between its variants."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import limits
from ..cost import cost_of
from ..fixed_point import in_two_steps
from ..hardware import Hardware
from ..layers import Layer, Network, Shape, run_layer
from ..precedents import forms_in
from .builder import Builder, Variant

# With these, a variance that should be 1 adds up to exactly 1. A little more would cost the factor a whole 4096th.
NORM_EPS = 2.0**-16
# A variant with little evidence is taken only if it saves this much time.
_DOUBT_MS = 1.0


class Recorder(Builder):
    """Collects layers into a network. Tensors here are shapes only."""

    def __init__(self, name: str = "", bits: int = 8) -> None:
        super().__init__(bits)
        self.network = Network(name, {}, [])
        self.shapes: dict[str, Shape] = {}
        self.names: dict[Tensor, str] = {}
        self.writers: dict[Tensor, Layer] = {}

    def new_name(self) -> str:
        return str(len(self.names) + len(self.shapes))

    def name_tensor(self, x: Tensor, name: str) -> str:
        self.names[x], self.shapes[name] = name, tuple(x.shape)
        return name

    def add_input(self, x: Tensor, name: str) -> None:
        self.network.inputs[self.name_tensor(x, name)] = tuple(x.shape)

    def make(self, layer: Layer, inputs: Sequence[Tensor], in_place: bool) -> list[Tensor]:
        layer.name, layer.bottoms = self.new_name(), [self.names[x] for x in inputs]
        outputs = run_layer(layer, inputs)
        layer.tops = [
            self.name_tensor(y, layer.bottoms[0] if in_place else self.new_name() if index else layer.name)
            for index, y in enumerate(outputs)
        ]
        self.writers.update(dict.fromkeys(outputs, layer))
        self.network.layers.append(layer)
        return outputs

    def may_overwrite(self, x: Tensor) -> bool:
        return x in self.writers

    def merges_affine(self, x: Tensor) -> bool:
        return self.may_overwrite(x) and x in self.writers and self.writers[x].type == "Convolution"

    def affine(self, x: Tensor, scale: Tensor | float, shift: Tensor | float = 0.0) -> Tensor:
        """No compiled file has a Scale without a BatchNorm before it, or a Power."""
        given = [torch.as_tensor(each, dtype=torch.float64, device="cpu").reshape(-1) for each in (scale, shift)]
        a, p, b, q = (each.expand(x.shape[1]) for each in in_two_steps(*torch.broadcast_tensors(*given)))
        y = self.add("BatchNorm", x, blobs=[(0 - p) / a, a**-2 - NORM_EPS, a.new_ones(1)], eps=NORM_EPS)
        return self.make(Layer("Scale", {}, [b, q]), [y], True)[0]

    def best_of(self, x: Tensor, function: Callable[[Tensor], Tensor], *variants: Variant) -> Tensor:
        return (
            variants[0] if len(variants) == 1 else min(variants, key=lambda variant: _price(variant, x, self.bits))
        )(self, x)


def _price(variant: Variant, x: Tensor, bits: int) -> tuple[bool, float]:
    """Return whether a variant breaks a limit, and its estimated milliseconds with those for doubt."""
    trial = Recorder(bits=bits)
    trial.add_input(x, "input")
    with torch.device("meta"):  # a variant that loses can have huge weights
        variant(trial, x)
    hardware = Hardware(trial.network, int(bits == 16))
    doubts = sum(each.has_little_evidence for each in forms_in(hardware))
    return any(limits.problems(trial.network, trial.shapes)), cost_of(hardware).latency_ms + _DOUBT_MS * doubts
