"""The levels that a layer's folded weight and bias take on the chip."""

from typing import NamedTuple

from torch import Tensor

from ..formats import Format
from ..kernels.folding import round_bias
from .fold import Channels


class Levels(NamedTuple):
    z: Tensor  # for the weight with its output channels first
    weight: Tensor  # in the layer's own shape
    bias: Tensor | None
    bias_steps: Tensor | None  # what the bias counts in, for each of the windows


def levels_of(
    fmt: Format, channels: Channels, weight: Tensor, bias: Tensor | None = None, input_unit: Tensor | None = None
) -> Levels:
    """They carry no gradient."""
    # Memory that NumPy has seen can no longer be resized, which is how FSDP2 frees a parameter.
    rows = channels.outputs_first(weight.detach().clone() if weight.is_cpu and weight.is_leaf else weight.detach())
    if bias is None or input_unit is None:
        z = fmt.weight_window(rows, channels.groups, None)
        return Levels(z, channels.outputs_first(fmt.round(rows, z)), None, None)
    z = fmt.weight_window(rows, channels.groups, bias.detach().abs() / input_unit)
    steps = (fmt.unit(z) * input_unit).reshape(-1)
    rounded_bias = round_bias(bias.detach().reshape(steps.shape[0], -1), steps[:, None]).reshape(-1)
    return Levels(z, channels.outputs_first(fmt.round(rows, z)), rounded_bias, steps)
