"""The NNIE target."""

from dataclasses import dataclass
from typing import ClassVar

from ..capture.graph import Node
from ..formats import GFPQ
from ..qat.target import Rule
from .layers import WEIGHT_FORMAT
from .lowering import rule_for


@dataclass(frozen=True)
class NNIE:
    """HiSilicon's NNIE. `bits` is the width of the activations, 8 or 16. Weights always have 8."""

    bits: int = 8
    keeps_ranges: ClassVar[bool] = False
    preprocesses: ClassVar[bool] = True

    def __post_init__(self) -> None:
        GFPQ(self.bits)  # refuses other widths

    @property
    def activation_format(self) -> GFPQ:
        return GFPQ(self.bits)

    @property
    def weight_format(self) -> GFPQ:
        return WEIGHT_FORMAT

    def rule(self, node: Node, alone: bool) -> Rule:
        return rule_for(node, alone)
