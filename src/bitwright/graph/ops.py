"""The op table: each op's spellings in torch, its arguments and its traits."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from ..kernels.constants import on_device
from .rescaled import rescaled

Function = Callable[..., Any]
Arguments = Mapping[str, Any]
PointwiseFunction = Callable[[Arguments, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class OpSpec:
    """One op. A call has the traits of its `kind`, so `clamp(x, 0, 6)` is treated as `relu6`.

    Kinds are part of `state_dict` keys, and must never be renamed.
    """

    name: str
    kind: str | Callable[["Call"], str]  # the op whose traits apply, or a function that picks it from the arguments
    parameters: Mapping[str, Any]  # in positional order, with defaults
    operands: int = 1  # how many leading parameters may be activations
    aten: str = ""  # its names below autograd, where compression meets it
    inplace_position: int = sys.maxsize  # of its `inplace` flag, if it has one
    out_of_place: Function | None = None  # set for an in-place spelling

    weighted: bool = False  # a convolution or Linear
    pool: bool = False
    reduces: bool = False  # several elements of a channel give one
    view: bool = False  # presents the same values anew, so it needs no quantizer
    aliases: bool = False  # the chip may round for it, though in torch its result is a view
    copies: bool = False  # each output is one of the inputs, or zero
    keeps_max: bool = False  # it copies, and the largest input is among the outputs
    pointwise: bool = False  # the same function of each element
    clamps: bool = False  # a ReLU, with or without a ceiling
    hidden_layer: bool = False  # belongs to the network even after the last weights, and not to decoding
    in_epilogue: bool = False  # the fused kernel has code for it: BatchNorm, and ReLU with a slope or a ceiling
    saves_input: bool = False  # its backward needs its input
    takes_list: bool = False  # its operands come as one list
    # NNIE runs it only where a layer needs it, and int8 never: version 0.1 left it float, and its checkpoints and its
    # users' board programs expect that. For the same reason it has a kind of its own, which shifts no call's number.
    only_if_needed: bool = False
    # With these two, a pointwise op can run as a look-up table over its input's codes.
    function: PointwiseFunction | None = None
    derivative: PointwiseFunction | None = None


class Call:
    """One call of a function in the table."""

    def __init__(self, function: Function, op: OpSpec, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if len(args) > op.inplace_position:  # only `torch.compile` passes it by position
            args, kwargs = args[:-1], {**kwargs, "inplace": args[-1]}
        self.function, self.op, self.args, self.kwargs = function, op, args, kwargs
        self.in_place = op.out_of_place is not None or kwargs.get("inplace", False)

    @property
    def kind(self) -> str:
        if self.kwargs.get("out") is not None:  # it writes elsewhere than the plan could say
            return "other"
        return self.op.kind if isinstance(self.op.kind, str) else self.op.kind(self)

    def positional(self) -> Sequence[Any]:
        """Return every argument in order, defaults included."""
        return self.args if len(self.args) == len(self.op.parameters) else list(self.arguments().values())

    def arguments(self) -> dict[str, Any]:
        """Return every argument by name, defaults included."""
        named = {**self.op.parameters, **dict(zip(self.op.parameters, self.args, strict=False)), **self.kwargs}
        if "axis" in named:
            named["dim"] = named.pop("axis")
        if "rest" in named:  # as in x.permute(0, 2, 3, 1)
            rest = self.args[1:] or tuple(self.kwargs.values())
            named["rest"] = tuple(rest[0]) if len(rest) == 1 and isinstance(rest[0], tuple | list) else tuple(rest)
        return named

    def operands(self) -> list[Any]:
        """Return the arguments that may be activations."""
        count = self.op.operands
        found = (self.args if len(self.args) >= count else self.positional())[:count]
        return list(found[0] if self.op.takes_list else found)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_on(self, operands: Sequence[Any]) -> Any:
        """Run the same call out of place, with its leading arguments replaced."""
        leading = [list(operands)] if self.op.takes_list else operands
        kwargs = self.kwargs
        if kwargs:
            replaced = ["inplace", *list(self.op.parameters)[: len(leading)]]
            kwargs = {name: value for name, value in kwargs.items() if name not in replaced}
        return (self.op.out_of_place or self.function)(*leading, *self.args[len(leading) :], **kwargs)


def per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """Expand a size that is given once for all spatial axes, or once for each."""
    if not isinstance(value, tuple | list):
        return (int(value),) * axes
    return tuple(value) if len(value) == axes else tuple(value) * axes


def pooled_length(length: int, kernel: int, stride: int, padding: int, ceil_mode: bool) -> int:
    count = (length + 2 * padding - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1
    return count - 1 if ceil_mode and (count - 1) * stride >= length + padding else count


def relu6_ceiling(arguments: Arguments) -> float:
    """Return the upper bound of a ReLU6 in any of its spellings."""
    return float(arguments.get("max_val", arguments.get("max", 6.0)))


def index_parts(index: Any) -> tuple[Any, ...]:
    """Return an index as a tuple. Torch takes a list that holds a slice for one."""
    is_tuple = isinstance(index, tuple) or (isinstance(index, list) and any(isinstance(each, slice) for each in index))
    return tuple(index) if is_tuple else (index,)


def resample(x: Tensor, matrices: Sequence[Tensor | None]) -> Tensor:
    """Apply an (outputs, inputs) matrix, or None, to each of x's last axes. To a trace this is one call."""
    if has_torch_function((x,)) and not torch.compiler.is_exporting():
        return handle_torch_function(resample, (x,), x, matrices)
    for axis, matrix in enumerate(matrices, x.dim() - len(matrices)):
        if matrix is not None:
            x = (x.transpose(axis, -1) @ on_device(matrix, x.device).to(x.dtype).T).transpose(axis, -1)
    return x.contiguous()


def _arithmetic(kind: str) -> Callable[[Call], str]:
    """Tell a network's own sums and products from those of losses and drop-path masks, which only training runs.

    Only ranks and channel counts are looked at, since the answer must not change with batch or image size.
    """

    def classify(call: Call) -> str:
        a, b = call.operands()
        if not isinstance(a, Tensor) or (isinstance(b, Tensor) and b.dim() > a.dim()):
            a, b = b, a
        if not isinstance(a, Tensor) or a.dim() < 2 or not a.is_floating_point():
            return "other"
        if not isinstance(b, Tensor) or (b.dim() < 2 and b.numel() == 1):
            return "affine"
        channel = b.dim() - a.dim() + 1
        if not b.is_floating_point() or channel < 0:
            return "pixel_gain" if (kind, a.dim(), b.dim(), b.is_floating_point()) == ("mul", 4, 2, True) else "other"
        if a.shape[1] == b.shape[channel]:
            return kind
        if a.dim() != b.dim():
            return "scalar_gate" if b.numel() == 1 else "other"
        gate = a if a.shape[1] == 1 else b
        # One number an image may be a drop-path mask.
        return "scalar_gate" if all(side == 1 for side in gate.shape[1:]) else "gate"

    return classify


def _clamp_kind(call: Call) -> str:
    low, high = list(call.arguments().values())[1:3]
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return "other"
    return "clip" if low != 0 else "relu" if high is None else "relu6"


def _index_kind(call: Call) -> str:
    x, index = call.args
    parts = index_parts(index)
    if all(part is None or part is ... or (isinstance(part, slice) and part == slice(None)) for part in parts):
        return "reshape"
    if x.dim() < 2 or not x.is_floating_point() or any(isinstance(part, Tensor | bool) for part in parts):
        return "slice" if x.dim() >= 2 and all(part is ... or isinstance(part, slice) for part in parts) else "other"
    return "slice" if all(part is ... or isinstance(part, slice) for part in parts) else "pick"


def _extreme_kind(with_other: str, along_axis: str) -> Callable[[Call], str]:
    def classify(call: Call) -> str:
        second = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", call.kwargs.get("other"))
        return with_other if isinstance(second, Tensor) else along_axis if isinstance(second, int) else "other"

    return classify


OPS: dict[str, OpSpec] = {}
OPS_BY_FUNCTION: dict[Function, OpSpec] = {}
# Dynamo cannot look up a method that is written in Python, and passes on the builtin behind some functionals.
OPS_BY_FUNCTION_NAME: dict[str, OpSpec] = {}


def _call_method(name: str, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Call by name, since torch 2.11 cannot trace a method of Tensor that is kept in an attribute."""
    return getattr(x, name)(*args, **kwargs)


def _op(name: str, spellings: str = "", parameters: Arguments | None = None, kind: Any = None, **traits: Any) -> None:
    """Enter an op under each of these names that torch, Tensor or torch.nn.functional has, in place or not."""
    parameters = {**({} if traits.get("takes_list") else {"input": None}), **(parameters or {})}
    if "inplace" in parameters:
        traits["inplace_position"] = list(parameters).index("inplace")
    op = OPS[name] = OpSpec(name, kind or name, parameters, **traits)
    for spelling in spellings.split():
        in_place = f"__i{spelling[2:]}" if spelling.startswith("__") else f"{spelling}_"
        for owner in (torch, Tensor, F, *[torch.linalg, torch.special] * op.only_if_needed):
            function = getattr(owner, spelling, None)
            if callable(function):
                _enter(function, op)
                if hasattr(owner, in_place):
                    twin = partial(_call_method, spelling) if owner is Tensor else function
                    _enter(getattr(owner, in_place), replace(op, out_of_place=twin))


def _enter(function: Function, op: OpSpec) -> None:
    OPS_BY_FUNCTION[function] = OPS_BY_FUNCTION_NAME[function.__name__] = op


def _smooth(name: str, **traits: Any) -> None:
    """Enter a pointwise op that has no arguments. Torch has both `F.<name>` and `aten.<name>_backward`."""
    function, backward = getattr(F, name), getattr(torch.ops.aten, f"{name}_backward")
    traits.update(function=lambda _, x: function(x), derivative=lambda _, x: backward(torch.ones_like(x), x))
    _op(name, name, _INPLACE, pointwise=True, **traits)


def _in_all_ranks(name: str) -> str:
    return " ".join(f"{name}{axes}d" for axes in (1, 2, 3))


_INPLACE = {"inplace": False}
_WEIGHTS = {"weight": None, "bias": None}
_WINDOW = {"kernel_size": None, "stride": None, "padding": 0}
_LAYER: Arguments = {"weighted": True, "saves_input": True}
_POOL: Arguments = {"pool": True, "reduces": True, "hidden_layer": True}
_RECTIFIER: Arguments = {"pointwise": True, "hidden_layer": True, "in_epilogue": True}
_VIEW: Arguments = {"view": True, "copies": True}
_PART: Arguments = {"aliases": True, "copies": True}

# Layers.
_op("conv", _in_all_ranks("conv"), {**_WEIGHTS, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}, **_LAYER)
_op(
    "deconv",
    _in_all_ranks("conv_transpose"),
    {**_WEIGHTS, "stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1},
    **_LAYER,
)
_op("linear", "linear", _WEIGHTS, **_LAYER)
_op(
    "batch_norm",
    "batch_norm",
    {"running_mean": None, "running_var": None, **_WEIGHTS, "training": False, "momentum": 0.1, "eps": 1e-5},
    hidden_layer=True,
    in_epilogue=True,
    saves_input=True,
)
del OPS_BY_FUNCTION[torch.batch_norm]  # the same name as the functional, with other arguments

# Activations.
_op("relu", "relu", _INPLACE, clamps=True, **_RECTIFIER)
_op(
    "relu6",
    "relu6",
    _INPLACE,
    clamps=True,
    function=lambda arguments, x: x.clamp(0, relu6_ceiling(arguments)),
    derivative=lambda arguments, x: ((x >= 0) & (x < relu6_ceiling(arguments))).to(x.dtype),
    **_RECTIFIER,
)
_op("hardtanh", "hardtanh", {"min_val": -1.0, "max_val": 1.0, **_INPLACE}, _clamp_kind)
_op("clamp", "clamp clip", {"min": None, "max": None}, _clamp_kind)
_op(
    "leaky_relu",
    "leaky_relu",
    {"negative_slope": 0.01, **_INPLACE},
    function=lambda arguments, x: F.leaky_relu(x, arguments["negative_slope"]),
    derivative=lambda arguments, x: torch.ones_like(x).where(x > 0, arguments["negative_slope"]),
    **_RECTIFIER,
)
_smooth("silu", hidden_layer=True)
_smooth("hardswish", hidden_layer=True)
_smooth("hardsigmoid")
_op("sigmoid", "sigmoid", _INPLACE, pointwise=True)
_op("tanh", "tanh", _INPLACE, pointwise=True)
_op("prelu", "prelu", {"weight": None}, hidden_layer=True)
_op("rescaled", parameters={"function": None, "scale": None, "shift": None}, hidden_layer=True)
_enter(rescaled, OPS["rescaled"])
_op("softmax", "softmax", {"dim": None})

# Pooling and resizing.
_op(
    "max_pool",
    _in_all_ranks("max_pool"),
    {**_WINDOW, "dilation": 1, "ceil_mode": False},
    copies=True,
    keeps_max=True,
    **_POOL,
)
_op(
    "avg_pool",
    _in_all_ranks("avg_pool"),
    {**_WINDOW, "ceil_mode": False, "count_include_pad": True, "divisor_override": None},
    saves_input=True,
    **_POOL,
)
_op("adaptive_avg_pool", _in_all_ranks("adaptive_avg_pool"), {"output_size": None}, saves_input=True, **_POOL)
_op("adaptive_max_pool", _in_all_ranks("adaptive_max_pool"), {"output_size": None}, copies=True, **_POOL)
_op(
    "lp_pool",
    "lp_pool1d lp_pool2d",
    {"norm_type": None, "kernel_size": None, "stride": None, "ceil_mode": False},
    **_POOL,
)
_op("mean", "mean", {"dim": None, "keepdim": False}, reduces=True)
_op("amax", "amax", {"dim": None, "keepdim": False}, reduces=True, copies=True)
_op("resize")
_op("resample", parameters={"matrices": None})
_enter(resample, OPS["resample"])
_op(
    "interpolate",
    "interpolate",
    {
        "size": None,
        "scale_factor": None,
        "mode": "nearest",
        "align_corners": None,
        "recompute_scale_factor": None,
        "antialias": False,
    },
    "resize",
)

# Arithmetic. With a single number it has the kind "affine", which has nothing to do with that format.
_op("add", "add __add__ __radd__", {"other": None, "alpha": 1}, _arithmetic("add"), operands=2)
_op("sub", "sub subtract __sub__", {"other": None, "alpha": 1}, _arithmetic("add"), operands=2)
_op("rsub", "rsub __rsub__", {"other": None, "alpha": 1}, _arithmetic("add"), operands=2)
_op("mul", "mul multiply __mul__ __rmul__", {"other": None}, _arithmetic("mul"), operands=2, saves_input=True)
_op("div", "div divide true_divide __truediv__", {"other": None, "rounding_mode": None}, _arithmetic("mul"), operands=2)
_op("maximum", "maximum", {"other": None}, _arithmetic("maximum"), operands=2, saves_input=True)
_op("affine")
_op("neg", "neg __neg__", kind="affine")

# Copies and views.
_op("cat", "cat concat concatenate", {"tensors": None, "dim": 0}, copies=True, keeps_max=True, takes_list=True)
_op("split", "split split_with_sizes", {"sizes": None, "dim": 0}, aten="split split_with_sizes unbind", **_PART)
_op("chunk", "chunk", {"chunks": None, "dim": 0}, "split")
_op("slice", aten="slice select", **_PART)
_op("index", "__getitem__", {"index": None}, _index_kind)
_op("pad", "pad", {"pad": None, "mode": "constant", "value": None}, copies=True)
_op("pick_channels", **_PART)  # joined from several calls, in `patterns`
_op("channel_shuffle", "channel_shuffle", {"groups": None}, copies=True)
_op("pixel_shuffle", "pixel_shuffle", {"upscale_factor": None}, copies=True)
_op("pixel_unshuffle", "pixel_unshuffle", {"downscale_factor": None}, copies=True)
_op(
    "reshape",
    "view reshape flatten unflatten squeeze unsqueeze view_as reshape_as",
    aten="view _unsafe_view reshape squeeze unsqueeze alias",
    **_VIEW,
)
_op("permute", "permute", {"rest": None}, aten="permute t transpose", **_VIEW)
_op("transpose", "transpose swapaxes", {"dim0": None, "dim1": None}, "permute")
_op("expand", "expand expand_as", aten="expand", **_VIEW)
_op(
    "identity",
    "contiguous clone detach to type_as float half bfloat16 double",
    aten="clone _to_copy convert_element_type _reshape_alias",
    keeps_max=True,
    **_VIEW,
)
_op(
    "dropout", f"dropout {_in_all_ranks('dropout')} alpha_dropout", {"p": 0.5, "training": True, **_INPLACE}, "identity"
)

# Ops with `only_if_needed`. Those without spellings are kinds that the functions above, or a target's patterns, give.
_if_needed = partial(_op, only_if_needed=True)
_smooth("mish", only_if_needed=True)
_if_needed(
    "gelu",
    "gelu",
    {"approximate": "none"},
    pointwise=True,
    function=lambda arguments, x: F.gelu(x, approximate=arguments["approximate"]),
    derivative=lambda arguments, x: torch.ops.aten.gelu_backward(
        torch.ones_like(x), x, approximate=arguments["approximate"]
    ),
)
_if_needed("softplus", "softplus", {"beta": 1.0, "threshold": 20.0})
_if_needed("clamp_min", "clamp_min", {"min": None}, "clip")
_if_needed("clamp_max", "clamp_max", {"max": None}, "clip")
_if_needed("pow", "pow __pow__", {"exponent": None})
for _name in ("abs", "erf", "expit", "reciprocal", "rsqrt", "sqrt", "square"):
    _if_needed(_name, _name)
_if_needed("minimum", "minimum", {"other": None}, operands=2)
_if_needed("max", "max", {"other": None, "keepdim": False}, _extreme_kind("larger", "max_along"), operands=2)
_if_needed("min", "min", {"other": None, "keepdim": False}, _extreme_kind("minimum", "other"), operands=2)
_if_needed("sum", "sum", {"dim": None, "keepdim": False})
_if_needed("norm", "norm vector_norm", {"p": None, "dim": None, "keepdim": False})
_if_needed("normalize", "normalize", {"p": 2.0, "dim": 1, "eps": 1e-12})
_if_needed("local_response_norm", "local_response_norm", {"size": None, "alpha": 1e-4, "beta": 0.75, "k": 1.0})
_if_needed("matmul", "matmul mm __matmul__", {"other": None})
_if_needed("stack", "stack", {"tensors": None, "dim": 0}, takes_list=True, copies=True)
_if_needed("select", "select", {"dim": None, "index": None}, **_PART)
_if_needed("narrow", "narrow", {"dim": None, "start": None, "length": None}, **_PART)
_if_needed("unbind", "unbind", {"dim": 0}, **_PART)
_if_needed("index_select", "index_select", {"dim": None, "index": None}, copies=True)
_if_needed("flip", "flip", {"rest": None}, copies=True)
_if_needed("roll", "roll", {"shifts": None, "dims": None}, copies=True)
_if_needed("repeat", "repeat tile", copies=True)
_if_needed("repeat_interleave", "repeat_interleave", {"repeats": None, "dim": None}, copies=True)
for _name in ("clip", "gate", "scalar_gate", "pixel_gain", "larger", "max_along", "stacked_total"):
    _if_needed(_name)
for _name in ("pick", "rearrange", "broadcast"):
    _if_needed(_name, **_PART)

_op("other")  # every call that is not in the table

ATEN_COPIES = {name for op in OPS.values() if op.copies for name in op.aten.split()}
# Those that depend on neither their input's dtype nor its strides.
ATEN_RESHAPES = {name for op in OPS.values() if op.view and op.name != "identity" for name in op.aten.split()}


def _activation_call(function: Function) -> Callable[[Any, Tensor], Call]:
    op = OPS_BY_FUNCTION[function]
    names = list(op.parameters)[1:]
    return lambda module, x: Call(function, op, (x,), {name: getattr(module, name) for name in names})


def as_rectifier(call: Call) -> Call:
    """Give a clamp a ReLU's gradient at its bounds, where some versions of torch give it another.

    `F.relu` would not do: it saves its result, which the model is free to overwrite after a clamp.
    """
    ceiling = math.inf if call.kind == "relu" else relu6_ceiling(call.arguments())
    bounds = {"min_val": 0.0, "max_val": ceiling, "inplace": call.in_place}
    return Call(F.hardtanh, OPS["hardtanh"], call.operands(), bounds)


def norm_call(module: Any, x: Tensor) -> Call:
    return Call(F.batch_norm, OPS["batch_norm"], (x,), {})


def _convolution_call(module: Any, x: Tensor) -> Call:
    args = (x, module.weight, module.bias, module.stride, module.padding, module.dilation, module.groups)
    return Call(F.conv2d, OPS["conv"], args, {})


# The one call that each of these `forward`s makes. BatchNorm's may only be skipped, and Conv2d's needs zero padding.
MODULE_CALLS: dict[Function, Callable[[Any, Tensor], Call]] = {
    nn.Conv2d.forward: _convolution_call,
    nn.BatchNorm2d.forward: norm_call,
    nn.ReLU.forward: _activation_call(F.relu),
    nn.Hardtanh.forward: _activation_call(F.hardtanh),
    nn.LeakyReLU.forward: _activation_call(F.leaky_relu),
    nn.SiLU.forward: _activation_call(F.silu),
    nn.Hardswish.forward: _activation_call(F.hardswish),
}

# Calls that read a tensor's shape, type or device, and none of its values.
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_nested")]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_contiguous, Tensor.is_floating_point]
    + [Tensor.__len__, torch.numel, torch.is_floating_point, torch._assert]
)
