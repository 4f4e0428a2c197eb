"""A file's network as a list of operators, which readers write and passes rewrite."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..graph.signature import Port

HIDDEN = "\0"  # in the name of a tensor that the file does not have
EMBEDDED, CHOOSE = "Embedded", "Choose"  # the two ops that are not in the table


@dataclass(eq=False)
class Operation:
    """One node. An input or output that is left out has the name ""."""

    op: str
    module: str  # the name that its module gets
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    label: str = ""  # for people, as the file has it
    when: tuple[tuple[str, bool], ...] = ()  # inside an If: the conditions under which it runs

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *(name for name, _ in self.when)) if name]


@dataclass(eq=False)
class Program:
    inputs: list[Port]
    outputs: list[str]
    operations: list[Operation] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)  # of the tensors for which it is known
    types: dict[str, torch.dtype] = field(default_factory=dict)  # likewise
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # from an ONNX file; 0 is a free length
    planar: dict[str, str] = field(default_factory=dict)  # for each channels-last input, its channels-first twin
    joined: dict[str, str] = field(default_factory=dict)  # as in `Signature`
    kept: set[str] = field(default_factory=set)  # inner tensors that the user has named, which must stay

    @property
    def visible(self) -> set[str]:
        """The tensors that no pass may remove."""
        return self.kept.union(self.outputs)

    def keep(self, names: Collection[str]) -> None:
        """Keep these tensors, and the results of the modules of these names."""
        for each in self.operations:
            self.kept.update(name for name in each.outputs if name and (name in names or each.module in names))

    def readers(self) -> dict[str, list[Operation]]:
        found = defaultdict(list)
        for each in self.operations:
            for name in dict.fromkeys(each.reads):
                found[name].append(each)
        return found

    def has_weights(self, each: Operation) -> bool:
        """Return whether an operation is a layer: a convolution, or a product with a constant matrix."""
        weight = self.constants.get(each.inputs[1]) if each.inputs[1:] else None
        if weight is None or each.inputs[0] in self.constants:
            return False
        return each.op in ("Conv", "ConvTranspose") or (each.op in ("Gemm", "MatMul") and weight.ndim == 2)

    def before_layers(self) -> set[str]:
        """Return the tensors that a layer depends on."""
        found: set[str] = set()
        for each in reversed(self.operations):
            if self.has_weights(each) or not found.isdisjoint(each.outputs):
                found.update(each.inputs)
        return found - {""}

    def after_layers(self) -> set[str]:
        """Return the tensors that depend on a layer."""
        found: set[str] = set()
        for each in self.operations:
            if self.has_weights(each) or not found.isdisjoint(each.reads):
                found.update(each.outputs)
        return found - {""}

    def add_constant(self, value: Any) -> str:
        name = f"{HIDDEN}{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name

    def prune(self) -> None:
        """Drop the operations and results that no output needs."""
        needed, kept = self.visible, []
        for each in reversed(self.operations):
            if not needed.isdisjoint(each.outputs):
                while each.op not in ("Split", EMBEDDED) and each.outputs[-1] not in needed:
                    each.outputs.pop()
                needed.update(each.reads)
                kept.append(each)
        self.operations = kept[::-1]
