"""The op table: which torch functions are the same operation, and how to read their arguments."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Function = Callable[..., Any]

WEIGHTED = frozenset({"conv", "deconv", "linear"})
POOLS = frozenset({"max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool", "lp_pool"})
# These only present the same values anew. They need no quantizer.
VIEWS = frozenset({"identity", "reshape", "permute", "expand"})


@dataclass(frozen=True, eq=False)
class Op:
    name: str  # one name for the functional, method and in-place spellings
    kind: str | Callable[["Call"], str]
    parameters: dict[str, Any]  # in positional order, with defaults
    operands: int  # how many leading parameters may be activations
    pure: Function | None  # for an in-place function, its out-of-place twin
    inplace_at: int  # the position of its `inplace` flag; beyond any, if it has none


class Call:
    """One call of a function in the table."""

    def __init__(self, function: Function, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if len(args) > op.inplace_at:  # only `torch.compile` passes it by position
            args, kwargs = args[:-1], {**kwargs, "inplace": args[-1]}
        self.function, self.op, self.args, self.kwargs = function, op, args, kwargs
        self.in_place = op.pure is not None or kwargs.get("inplace", False)

    @property
    def kind(self) -> str:
        return self.op.kind if isinstance(self.op.kind, str) else self.op.kind(self)

    def positional(self) -> Sequence[Any]:
        """Every argument in order."""
        return self.args if len(self.args) == len(self.op.parameters) else list(self.arguments().values())

    def arguments(self) -> dict[str, Any]:
        """Every argument by name."""
        named = {**self.op.parameters, **dict(zip(self.op.parameters, self.args, strict=False)), **self.kwargs}
        if "axis" in named:
            named["dim"] = named.pop("axis")
        if "rest" in named:  # as in x.permute(0, 2, 3, 1)
            rest = self.args[1:] or tuple(self.kwargs.values())
            named["rest"] = tuple(rest[0]) if len(rest) == 1 and isinstance(rest[0], tuple | list) else tuple(rest)
        return named

    def operands(self) -> list[Any]:
        count = self.op.operands
        found = (self.args if len(self.args) >= count else self.positional())[:count]
        return list(found[0] if self.op.name == "cat" else found)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_on(self, operands: Sequence[Any]) -> Any:
        """The same call, out of place, with its leading arguments replaced."""
        leading = [list(operands)] if self.op.name == "cat" else operands
        kwargs = self.kwargs
        if kwargs:
            replaced = ["inplace", *list(self.op.parameters)[: len(leading)]]
            kwargs = {name: value for name, value in kwargs.items() if name not in replaced}
        return (self.op.pure or self.function)(*leading, *self.args[len(leading) :], **kwargs)


def per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """A size given once for all spatial axes, or once for each."""
    if not isinstance(value, tuple | list):
        return (int(value),) * axes
    return tuple(value) if len(value) == axes else tuple(value) * axes


def pooled_length(length: int, kernel: int, stride: int, padding: int, ceil_mode: bool) -> int:
    count = (length + 2 * padding - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1
    return count - 1 if ceil_mode and (count - 1) * stride >= length + padding else count


def _arithmetic(kind: str) -> Callable[[Call], str]:
    """Tells a network's own sums and products from those of losses and drop-path masks, which only training runs.

    Only ranks and channel counts are looked at, since the answer must not change with batch or image size.
    """

    def classify(call: Call) -> str:
        a, b = call.operands()
        if not isinstance(a, Tensor) or (isinstance(b, Tensor) and b.dim() > a.dim()):
            a, b = b, a
        if "out" in call.kwargs or not isinstance(a, Tensor) or a.dim() < 2 or not a.is_floating_point():
            return "other"
        if not isinstance(b, Tensor) or (b.dim() < 2 and b.numel() == 1):
            return "affine"
        channel = b.dim() - a.dim() + 1
        return kind if b.is_floating_point() and channel >= 0 and a.shape[1] == b.shape[channel] else "other"

    return classify


def _clamp(call: Call) -> str:
    low, high = list(call.arguments().values())[1:3]
    if isinstance(low, Tensor) or isinstance(high, Tensor) or low != 0:
        return "other"
    return "relu" if high is None else "relu6"


def index_parts(index: Any) -> tuple[Any, ...]:
    """Torch takes a list that holds a slice for a tuple, and onnx2torch writes its slices that way."""
    is_tuple = isinstance(index, tuple) or (isinstance(index, list) and any(isinstance(each, slice) for each in index))
    return tuple(index) if is_tuple else (index,)


def _index(call: Call) -> str:
    x, index = call.args
    parts = index_parts(index)
    if all(part is None or part is ... or (isinstance(part, slice) and part == slice(None)) for part in parts):
        return "reshape"
    return "slice" if x.dim() >= 2 and all(part is ... or isinstance(part, slice) for part in parts) else "other"


OPS: dict[Function, Op] = {}


def _call_method(name: str, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """By name, since torch 2.11 cannot trace a method of Tensor that is kept in an attribute."""
    return getattr(x, name)(*args, **kwargs)


def _add(name: str, spellings: str, kind: Any = None, operands: int = 1, **parameters: Any) -> None:
    """Enter every function of these names that torch, Tensor or torch.nn.functional has."""
    if name != "cat":
        parameters = {"input": None, **parameters}
    inplace_at = list(parameters).index("inplace") if "inplace" in parameters else sys.maxsize
    for spelling in spellings.split():
        changing = f"__i{spelling[2:]}" if spelling.startswith("__") else f"{spelling}_"
        for owner in (torch, Tensor, F):
            function = getattr(owner, spelling, None)
            if callable(function):
                OPS[function] = Op(name, kind or name, parameters, operands, None, inplace_at)
                if hasattr(owner, changing):
                    pure = partial(_call_method, spelling) if owner is Tensor else function
                    OPS[getattr(owner, changing)] = Op(name, kind or name, parameters, operands, pure, inplace_at)


_WEIGHTS: dict[str, Any] = {"weight": None, "bias": None}
_WINDOW: dict[str, Any] = {"kernel_size": None, "stride": None, "padding": 0}

_add("conv", "conv1d conv2d conv3d", **_WEIGHTS, stride=1, padding=0, dilation=1, groups=1)
_add(
    "deconv",
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    **_WEIGHTS,
    stride=1,
    padding=0,
    output_padding=0,
    groups=1,
    dilation=1,
)
_add("linear", "linear", **_WEIGHTS)
_add(
    "batch_norm", "batch_norm", running_mean=None, running_var=None, **_WEIGHTS, training=False, momentum=0.1, eps=1e-5
)
del OPS[torch.batch_norm]  # the same name as the functional, with other arguments

for _name in ("relu", "relu6", "sigmoid", "tanh", "silu", "hardswish", "hardsigmoid"):
    _add(_name, _name, inplace=False)
_add("leaky_relu", "leaky_relu", negative_slope=0.01, inplace=False)
_add("prelu", "prelu", weight=None)
_add("hardtanh", "hardtanh", _clamp, min_val=-1.0, max_val=1.0, inplace=False)
_add("clamp", "clamp clip", _clamp, min=None, max=None)
_add("softmax", "softmax", dim=None)

_add("max_pool", "max_pool1d max_pool2d max_pool3d", **_WINDOW, dilation=1, ceil_mode=False)
_add(
    "avg_pool",
    "avg_pool1d avg_pool2d avg_pool3d",
    **_WINDOW,
    ceil_mode=False,
    count_include_pad=True,
    divisor_override=None,
)
_add("adaptive_avg_pool", "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", output_size=None)
_add("adaptive_max_pool", "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", output_size=None)
_add("lp_pool", "lp_pool1d lp_pool2d", norm_type=None, kernel_size=None, stride=None, ceil_mode=False)
_add("mean", "mean", dim=None, keepdim=False)
_add("amax", "amax", dim=None, keepdim=False)

_add("add", "add __add__ __radd__", _arithmetic("add"), 2, other=None, alpha=1)
_add("sub", "sub subtract __sub__", _arithmetic("add"), 2, other=None, alpha=1)
_add("rsub", "rsub __rsub__", _arithmetic("add"), 2, other=None, alpha=1)
_add("mul", "mul multiply __mul__ __rmul__", _arithmetic("mul"), 2, other=None)
_add("div", "div divide true_divide __truediv__", _arithmetic("mul"), 2, other=None, rounding_mode=None)
_add("maximum", "maximum", _arithmetic("maximum"), 2, other=None)
_add("neg", "neg __neg__", "affine")

_add("cat", "cat concat concatenate", tensors=None, dim=0)
_add("split", "split split_with_sizes", sizes=None, dim=0)
_add("chunk", "chunk", "split", chunks=None, dim=0)
_add("index", "__getitem__", _index, index=None)
_add("pad", "pad", pad=None, mode="constant", value=None)
_add(
    "interpolate",
    "interpolate",
    "resize",
    size=None,
    scale_factor=None,
    mode="nearest",
    align_corners=None,
    recompute_scale_factor=None,
    antialias=False,
)
_add("channel_shuffle", "channel_shuffle", groups=None)
_add("pixel_shuffle", "pixel_shuffle", upscale_factor=None)
_add("pixel_unshuffle", "pixel_unshuffle", downscale_factor=None)

_add("reshape", "view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
_add("permute", "permute", rest=None)
_add("transpose", "transpose swapaxes", "permute", dim0=None, dim1=None)
_add("expand", "expand expand_as")
_add("identity", "contiguous clone detach to type_as float half bfloat16 double")
_add("dropout", "dropout dropout1d dropout2d dropout3d alpha_dropout", "identity", p=0.5, training=True, inplace=False)

# Dynamo cannot look up a method that is written in Python, and passes on the builtin behind some functionals.
OPS_BY_NAME = {function.__name__: op for function, op in OPS.items()}


def _activation(function: Function) -> Callable[[Any, Tensor], Call]:
    op = OPS[function]
    names = list(op.parameters)[1:]
    return lambda module, x: Call(function, op, (x,), {name: getattr(module, name) for name in names})


def _convolution(module: Any, x: Tensor) -> Call:
    args = (x, module.weight, module.bias, module.stride, module.padding, module.dilation, module.groups)
    return Call(F.conv2d, OPS[F.conv2d], args, {})


# The one call that these `forward`s make. BatchNorm's is only good for being skipped, and Conv2d's for zero padding.
MODULE_CALLS: dict[Function, Callable[[Any, Tensor], Call]] = {
    nn.Conv2d.forward: _convolution,
    nn.BatchNorm2d.forward: lambda module, x: Call(F.batch_norm, OPS[F.batch_norm], (x,), {}),
    nn.ReLU.forward: _activation(F.relu),
    nn.Hardtanh.forward: _activation(F.hardtanh),
    nn.LeakyReLU.forward: _activation(F.leaky_relu),
    nn.SiLU.forward: _activation(F.silu),
    nn.Hardswish.forward: _activation(F.hardswish),
}

# Calls that read what a tensor is like, and none of its values.
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_nested")]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_contiguous, Tensor.is_floating_point]
    + [Tensor.__len__, torch.numel, torch.is_floating_point, torch._assert]
)
