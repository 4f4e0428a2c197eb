"""The derivatives of pointwise ops, for the rewrites that stand for them."""

import torch
from torch import Tensor

from .target import Arguments


def ceiling_of(op: Arguments) -> float:
    """A ReLU6's, in any of its spellings."""
    return float(op.get("max_val", op.get("max", 6.0)))


def relu6(op: Arguments, x: Tensor) -> Tensor:
    return ((x >= 0) & (x < ceiling_of(op))).to(x.dtype)


def leaky_relu(op: Arguments, x: Tensor) -> Tensor:
    return torch.ones_like(x).where(x > 0, op["negative_slope"])


def silu(op: Arguments, x: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward(torch.ones_like(x), x)


def hardsigmoid(op: Arguments, x: Tensor) -> Tensor:
    return torch.ops.aten.hardsigmoid_backward(torch.ones_like(x), x)


def hardswish(op: Arguments, x: Tensor) -> Tensor:
    return torch.ops.aten.hardswish_backward(torch.ones_like(x), x)
