"""Run several pointwise ops and row norms in one pass, on a back end that can build a kernel for them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .backends import backend_for, falls_back

# In Triton's words, for float32 operands.
FORMULAS = {
    "copy": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "rsub": "{1} - {0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "cube": "{0} * {0} * {0}",
    "exp": "tl.exp({0})",
    "erf": "tl.erf({0})",
    "sigmoid": "tl.sigmoid({0})",
    "tanh": "tanh({0})",
    "silu": "{0} * tl.sigmoid({0})",
    "gelu": "{0} * 0.5 * (1 + tl.erf({0} * 0.7071067811865476))",
    "gelu_tanh": "{0} * tl.sigmoid(1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0}))",
    "drop": "{0} * {1} * {2}",
    "layer_norm": "standardized({0}, inside, width, {3}) * {1} + {2}",
}
MAX_NORM_WIDTH = 8192  # a norm's row must fit one block

# A tensor has the result's shape, or one element for each row, for each column or for all.
Kind = Literal["step", "number", "whole", "row", "column", "single"]
Operand = tuple[Kind, int]  # with its position among the steps, the numbers or the tensors


class Step(NamedTuple):
    formula: str
    operands: tuple[Operand, ...]
    dtype: torch.dtype  # that its result is rounded to
    is_output: bool


def can_fuse(x: Tensor) -> bool:
    return hasattr(backend_for(x), "fused_into")


@falls_back
def fused_into(
    outputs: Sequence[Tensor], steps: tuple[Step, ...], tensors: Sequence[Tensor], numbers: tuple[float, ...]
) -> bool:
    """Fill the steps' outputs, which have one shape. All tensors are contiguous. Return False if there is no kernel."""
    if not can_fuse(outputs[0]):
        return False
    backend_for(outputs[0]).fused_into(outputs, steps, tensors, numbers)
    return True
