"""The int8 target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from ..capture.graph import Node
from ..capture.ops import POOLS, VIEWS, WEIGHTED
from ..errors import ArgumentError
from ..formats.affine import Affine, Granularity
from ..qat import slopes
from ..qat.target import Arguments, InnerRounding, Rewrite, Rule


def _leaky_relu(rounding: InnerRounding, op: Arguments, x: Tensor) -> Tensor:
    return F.leaky_relu(x, op["negative_slope"])


def _itself(function: Callable[[Tensor], Tensor], rounding: InnerRounding, op: Arguments, x: Tensor) -> Tensor:
    return function(x)


_RULES = {
    **dict.fromkeys(WEIGHTED, Rule(rounds=True, rounds_result=True)),
    **dict.fromkeys(POOLS | {"mean", "add", "mul", "maximum", "resize"}, Rule(rounds=True)),
    **dict.fromkeys(["sigmoid", "tanh", "softmax", "prelu", "batch_norm"], Rule(rounds=True)),
    **dict.fromkeys(["max_pool", "adaptive_max_pool", "amax"], Rule(rounds=True, keeps_levels=True)),
    "cat": Rule(rounds=True, rounds_if_read=True, keeps_range=True),
    # An engine clamps while it requantizes.
    **dict.fromkeys(["relu", "relu6"], Rule()),
    # These are tables over the input's codes.
    "leaky_relu": Rule(rounds=True, rewrite=Rewrite(_leaky_relu, 0, slopes.leaky_relu)),
    "silu": Rule(rounds=True, rewrite=Rewrite(partial(_itself, F.silu), 0, slopes.silu)),
    "hardswish": Rule(rounds=True, rewrite=Rewrite(partial(_itself, F.hardswish), 0, slopes.hardswish)),
    "hardsigmoid": Rule(rounds=True, rewrite=Rewrite(partial(_itself, F.hardsigmoid), 0, slopes.hardsigmoid)),
    **dict.fromkeys(
        VIEWS | {"split", "slice", "pick_channels", "channel_shuffle", "pixel_shuffle", "pixel_unshuffle"},
        Rule(passes=True, keeps_levels=True),
    ),
}
_FLOAT = Rule(obstacle="it has no integer form here, and runs in float between the quantized ops")


@dataclass(frozen=True)
class Int8:
    """FBGEMM's affine int8: uint8 activations, symmetric int8 weights and int32 biases.

    Args:
        per: Whether a layer's weights have one scale, one for each convolution group, or one for each output channel.
        reduce_range: Gives activations 7 bits, for x86 CPUs without VNNI, which add pairs of products in 16 bits.
    """

    per: Granularity = "channel"
    reduce_range: bool = False
    keeps_ranges: ClassVar[bool] = True
    preprocesses: ClassVar[bool] = False

    def __post_init__(self) -> None:
        Affine(per=self.per)  # refuses other words
        if not isinstance(self.reduce_range, bool):
            raise ArgumentError(f"reduce_range must be True or False, not {self.reduce_range!r}.")

    @property
    def activation_format(self) -> Affine:
        return Affine(7 if self.reduce_range else 8)

    @property
    def weight_format(self) -> Affine:
        return Affine(8, symmetric=True, per=self.per)

    def rule(self, node: Node, alone: bool) -> Rule:
        if node.name == "dropout":  # in training it scales the levels
            return Rule(passes=True)
        return _FLOAT if node.name == "div" else _RULES.get(node.kind, _FLOAT)
