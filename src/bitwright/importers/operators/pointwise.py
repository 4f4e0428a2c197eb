"""Activations, arithmetic and casts."""

from collections.abc import Callable
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from .table import RefusedError, operator

# By ONNX's numbers.
DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    16: torch.bfloat16,
}


def _unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @operator(name, pointwise=True)
    def run(x: Tensor) -> Tensor:
        return function(x)


def _variadic(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(name, pointwise=True)
    def run(*operands: Tensor) -> Tensor:
        return reduce(function, operands)


for _name in ("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor"):
    _unary(_name, getattr(torch, _name.lower()))
for _name in ("IsNaN", "Log", "Neg", "Reciprocal", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"):
    _unary(_name, getattr(torch, _name.lower()))
for _name in ("Relu", "HardSwish", "Mish", "Softplus", "Softsign"):
    _unary(_name, getattr(F, _name.lower()))
_unary("Not", torch.logical_not)
for _name, _function in {
    "Add": "add",
    "Sum": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Max": "max",
    "Min": "minimum",
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
}.items():
    _variadic(_name, getattr(torch, _function))


@operator("Identity", pointwise=True)
def identity(x: Tensor) -> Tensor:
    return x


@operator("Dropout", pointwise=True)
def dropout(
    x: Tensor, ratio: float = 0.5, training_mode: bool = False, seed: int = 0, outputs: int = 1
) -> list[Tensor]:
    if training_mode and ratio:
        raise RefusedError("drops values at random. Export the model in eval mode")
    return [x] if outputs == 1 else [x, torch.ones_like(x, dtype=torch.bool)]


@operator("Cast", pointwise=True)
def cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if to not in DTYPES:
        raise RefusedError(f"casts to ONNX's type {to}, which torch cannot compute in. Export the float model")
    return x.to(DTYPES[to])


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


@operator("Mean", pointwise=True)
def mean(*operands: Tensor) -> Tensor:
    return reduce(torch.add, operands) / len(operands)


@operator("Div", pointwise=True)
def divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b) if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@operator("Mod", pointwise=True)
def modulo(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Pow", pointwise=True)
def power(x: Tensor, exponent: Tensor | float) -> Tensor:
    y = torch.pow(x, exponent)
    return y if y.dtype == x.dtype else y.to(x.dtype)


@operator("Where", pointwise=True)
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("IsInf", pointwise=True)
def is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isposinf() & bool(detect_positive)) | (x.isneginf() & bool(detect_negative))


@operator("Clip", pointwise=True)
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        x = x if min is None else x.clamp(min=min)
        return x if max is None else x.clamp(max=max)
    largest = torch.finfo(torch.float32).max  # which older files write for no bound
    low, high = (None if each is None or abs(each) >= largest else each for each in (min, max))
    return x if low is None and high is None else x.clamp(low, high)


@operator("LeakyRelu", pointwise=True)
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("PRelu", pointwise=True)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    shape = (1,) * (x.dim() - slope.dim()) + tuple(slope.shape)
    if slope.numel() == 1 or (x.dim() > 1 and slope.numel() == shape[1]):
        return F.prelu(x, slope.reshape(-1))
    return torch.where(x < 0, x * slope, x)


@operator("HardSigmoid", pointwise=True)
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5, in_one_call: bool = False) -> Tensor:
    return (
        F.hardsigmoid(x)
        if in_one_call and abs(6 * alpha - 1) < 1e-5 and beta == 0.5
        else (x * alpha + beta).clamp(0, 1)
    )


@operator("Swish", pointwise=True)
def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@operator("Gelu", pointwise=True)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@operator("Elu", pointwise=True)
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("Celu", pointwise=True)
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@operator("Selu", pointwise=True)
def selu(x: Tensor, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return F.elu(x, alpha) * gamma


@operator("ThresholdedRelu", pointwise=True)
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0)


@operator("Shrink", pointwise=True)
def shrink(x: Tensor, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return (x - bias * x.sign()) * (x.abs() > lambd)
