"""The static plan of a prepared model. At run time a call only looks its site up, and a chain may be cut short."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from torch import nn

from ..capture.graph import CallKey
from ..formats import Format
from ..torch_internals import BatchNormBase, DropoutBase
from .fold import Channels
from .layout import Overrides
from .target import Rule, Target


@dataclass(eq=False)
class Quantizer:
    """One activation range. All the consumers of a tensor share it."""

    row: int  # in the table of ranges
    name: str  # after its first consumer; it is part of a state_dict key, so it must not change
    format: Format
    readers: int = 0
    sources: tuple[int, ...] = ()  # rows whose ranges together make this one, as after a concatenation
    kept: bool = False  # whether a reader's backward needs the tensor
    is_output: bool = False  # whether no layer comes after it
    dropouts: tuple[tuple[nn.Module, float], ...] = ()  # just before it: the module that makes the call, and its p

    def training_gain(self) -> float:
        """How much dropout now enlarges the tensor. The range is the chip's, and must not grow with it."""
        shares = (module.p if isinstance(module, DropoutBase) else p for module, p in self.dropouts if module.training)
        return math.prod([1 / (1 - p) for p in shares if p < 1])


@dataclass(eq=False)
class Weights:
    format: Format
    channels: Channels
    shape: tuple[int, ...]
    norm: BatchNormBase | None  # folded in
    norm_path: str | None
    gain: tuple[float, ...] | None  # preprocessing folded in: a factor on each input channel
    module: nn.Module | None  # set if the weight and bias are this module's own parameters, not computed
    slot: int = -1  # its place among the weights that are rounded together, if it has one


class Stage(IntEnum):
    """The parts of a fused chain, in order."""

    WEIGHTED = 1
    NORM = 2
    SUM = 3
    ACTIVATION = 4


@dataclass(eq=False)
class Site:
    """One call that the plan changes, keyed on its module's path, its kind and its number among such calls."""

    label: str  # for people
    name: str  # unique, and the same in a copy of the model
    kind: str
    module: str
    rule: Rule
    inputs: list[tuple[int, Quantizer]] = field(default_factory=list)  # position among the operands, quantizer
    inner: list[Quantizer] = field(default_factory=list)  # inside its rewrite
    arguments: dict[str, Any] = field(default_factory=dict)  # the plain numbers among them, for the rewrite
    weights: Weights | None = None
    folded_into: "Site | None" = None  # for a BatchNorm
    result: Quantizer | None = None  # set if the chip rounds the result, and no reader does that for it
    is_end: bool = False  # whether its result leads to the model's outputs without passing another site
    # Fusion.
    stage: Stage | None = None
    then: "Site | None" = None  # the next call, if it alone reads this one's result and can join its kernel
    output: Quantizer | None = None  # set if every reader of the result rounds it with this
    table: tuple[int, int] | None = None  # a pointwise rewrite's group, and its row there

    def input_label(self, position: int) -> str:
        return self.label + (f", input {position}" if len(self.inputs) > 1 else "")

    @property
    def result_label(self) -> str:
        return f"{self.label}, output"


@dataclass(eq=False)
class Slot:
    """The calls of one kind that one module makes in a forward."""

    index: int
    module: str
    kind: str
    sites: list[Site | None]  # None for a call that stays as it is
    needed: int  # how many must be made; those after the last weights may belong to eval mode alone


@dataclass(frozen=True)
class Gain:
    """Preprocessing that no convolution can take in, so that the chip has a Scale layer for it."""

    argument: int
    factors: tuple[float, ...]
    quantizer: Quantizer


@dataclass(eq=False)
class Plan:
    target: Target
    overrides: Overrides
    live_batchnorm: bool
    arity: int  # how many arguments the example had
    preprocess: Any = None  # as the caller gave it
    slots: list[Slot] = field(default_factory=list)
    slots_by_module: dict[str, dict[str, Slot]] = field(default_factory=dict)
    single_calls: dict[str, Slot] = field(default_factory=dict)  # by module, where its forward need not run
    sites: list[Site] = field(default_factory=list)  # in the order that they run
    quantizers: list[Quantizer] = field(default_factory=list)
    formats: dict[int, Format] = field(default_factory=dict)  # those that the quantizers use, by bits
    fused_format: Format | None = None  # the one whose tensors are kept as bytes
    dropped: list[Quantizer] = field(default_factory=list)  # those with dropouts
    gains: list[Gain] = field(default_factory=list)
    last_weighted: Site | None = None
    weighted_modules: set[str] = field(default_factory=set)  # all that made a weighted call, planned or not
    floats: list[tuple[str, str]] = field(default_factory=list)  # what stays float, and why
    notes: list[tuple[str, str]] = field(default_factory=list)  # what the chip runs in another form
    table_groups: list[list[Site]] = field(default_factory=list)  # pointwise rewrites that are the same function
    batched: list[Site] = field(default_factory=list)  # the layers whose weights are rounded together

    def site_of(self, call: CallKey) -> Site | None:
        slot = self.slots_by_module.get(call.module, {}).get(call.kind)
        return slot.sites[call.number] if slot is not None and call.number < len(slot.sites) else None
