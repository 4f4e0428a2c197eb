"""The rule table: for each kind of autograd node, how to compress the tensors that it saved.

A rule keeps what the node's backward needs. A node or a slot that has no rule stays exact.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.ops import ATEN_COPIES, per_axis
from ..kernels.packing import channel_scales
from ..kernels.strides import channel_stride
from ..torch_internals import require_slots, saved_value, version
from .allocation import MAX_BITS
from .codecs import (
    ATTENTION_VARIANTS,
    MAX_IMAGE_CHANNELS,
    MIN_ATTENTION_BITS,
    MIN_ROWS,
    SMOOTH_ACTIVATIONS,
    SOFTMAX_BITS,
    AttentionRerun,
    PoolWindow,
    RecomputedAttention,
    RecomputedConvolution,
)
from .context import SavedContext, op_name, saved_by

Rule = Callable[[SavedContext], None]

_UNBOUNDED = math.nan
_MIN_WIDENING = 3  # output channels per input channel, for a 1x1 convolution to be run again
_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_SYNCED = ("tensors0", "tensors2", "tensors3")  # SyncBatchNorm's input, mean and inverse deviation
_ATTENTION_CALLS = ("scaled_dot_product_attention", "multi_head_attention_forward")

_MAX_DEPTH = 8  # of a walk up the autograd graph
# Ops that only move or cast values, as autograd names them.
_MOVES = {name.title().replace("_", "") for name in ATEN_COPIES}
# A tensor that is computed from weights through these alone is still a weight.
_ON_WEIGHTS = _MOVES | {"Cat", "Mul", "Div", "Add", "Sub", "Mv", "Dot", "Vdot"}
_ON_WEIGHTS |= {"WeightNormInterface", "_StraightThrough"}
_LAYERS = {"Convolution", "ChunkedConvolution", "Addmm", "Mm", "Relu", "LeakyRelu", "Hardtanh", "Gelu", "Silu", "Mish"}
_LAYERS |= {"Hardswish", "NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm", "NativeLayerNorm", "NativeGroupNorm"}


def _is_weight(node: Any, depth: int = _MAX_DEPTH) -> bool:
    """Return whether a `grad_fn` is a parameter's, or is computed from parameters alone."""
    if hasattr(node, "variable"):
        return isinstance(node.variable, nn.Parameter)
    if not depth or op_name(node) not in _ON_WEIGHTS:
        return False
    return all(_is_weight(each, depth - 1) for each, _ in node.next_functions if each is not None)


def _is_layer_output(node: Any) -> bool:
    """Return whether a layer or an activation made it. Others, such as masked logits, can span too wide a range."""
    return op_name(_producer(node, _MOVES)) in _LAYERS


def _upstream_softmax(node: Any) -> Any:
    """Return the softmax node whose result this is, perhaps after dropout, or None."""
    found = _producer(node, _MOVES | {"Mul", "NativeDropout"})
    return found if op_name(found) in ("Softmax", "SafeSoftmax") else None


def _producer(node: Any, through: set[str]) -> Any:
    """Follow first inputs past the ops in `through`, and return the node there."""
    for _ in range(_MAX_DEPTH):
        if op_name(node) not in through:
            break
        node = node.next_functions[0][0]
    return node


def _by_channel(axis: int, x: Tensor) -> tuple[Tensor, Tensor, int] | None:
    """Return a centre and factor for each channel, if the channels are innermost and have enough rows."""
    channels = x.shape[axis]
    if x.stride(axis) != 1 or not 1 < channels <= x.numel() // MIN_ROWS:
        return None
    return *channel_scales(x, channels), 1


_BY_CHANNEL, _BY_FEATURE = partial(_by_channel, 1), partial(_by_channel, -1)


def _convolution(ctx: SavedContext, names: tuple[str, str] = ("input", "weight")) -> None:
    x, weight = map(ctx.tensor, names)
    if ctx.input_node(1) is None:
        ctx.drop(names[0])
    elif ctx.is_lossy and ctx.can_encode(names[0]) and x is not None and weight is not None:
        outputs, inputs = weight.shape[:2]
        fan = weight.numel() / max(outputs, 1)
        # An image stays exact. The caller holds it anyway, and the first layer's gradient is often the largest.
        is_image = ctx.input_node(0) is None and x.shape[1] <= MAX_IMAGE_CHANNELS
        widens = fan == inputs and outputs >= _MIN_WIDENING * inputs
        if (is_image or widens) and ctx.name == "Convolution" and _can_rerun(ctx.node, any_stride=is_image):
            ctx.postpone("input", partial(_convolution_and_norm, None if is_image else fan))
        elif not is_image:
            ctx.encode(names[0], fan, _BY_CHANNEL)


def _can_rerun(convolution: Any, any_stride: bool) -> bool:
    has_bias = any(saved_value(convolution, "bias_sym_sizes_opt") or ())  # the node does not save the bias
    is_plain = saved_value(convolution, "groups") == 1 and not saved_value(convolution, "transposed")
    return is_plain and not has_bias and (any_stride or max(saved_value(convolution, "stride")) == 1)


def _convolution_and_norm(fan: float | None, ctx: SavedContext, following: SavedContext | None) -> None:
    """Encode a cheap convolution's input, and recompute from it the input of a BatchNorm that follows.

    Noise in a BatchNorm's input does the most harm. The convolution's input is the smaller tensor, and gets the bits of
    both. If `fan` is None it stays exact.
    """
    x, bits = ctx.saved["input"], 0
    if following is not None and following.name.endswith("BatchNorm") and following.input_node(0) is ctx.node:
        y = following.tensor(slot := _SYNCED[0] if following.name == "SyncBatchNorm" else "input")
        is_free = not (ctx.has_fixed_bits() or following.has_fixed_bits())
        if is_free and x.tensor is not None and y is not None and following.can_encode(slot) and not version(y):
            bits = min(int((ctx.block.bits or 0) * (1 + y.numel() / x.tensor.numel())), MAX_BITS)
            geometry = [saved_value(ctx.node, name) for name in _GEOMETRY]
            following.recompute(slot, RecomputedConvolution(x, ctx.saved["weight"], geometry, y.stride()))
    if fan is not None:
        ctx.encode("input", fan, _BY_CHANNEL, min_bits=bits)


def _matmul(left: str, right: str, first: int, ctx: SavedContext) -> None:
    """Encode the operands that are activations. `first` is the left one's position among the node's inputs.

    Data that needs no gradient looks like a frozen weight. It counts as data if it stands left of a trained weight.
    """
    sources = ctx.input_node(first), ctx.input_node(first + 1)
    for slot, source, axis in zip((left, right), sources, (-1, -2), strict=True):
        is_data = not _is_weight(source) if source is not None else slot == left and _is_weight(sources[1])
        if (softmax := _upstream_softmax(source)) is not None:
            if ctx.is_lossy and _is_attention(ctx, softmax):
                ctx.reopen(softmax).encode("result", min_bits=SOFTMAX_BITS)
                ctx.encode(slot, min_bits=SOFTMAX_BITS)
        elif is_data and (x := ctx.tensor(slot)) is not None:
            ctx.encode(slot, fan=x.shape[axis], standardize=_BY_FEATURE if x.dim() == 2 else None)


def _is_attention(product: SavedContext, softmax: Any) -> bool:
    """Return whether the softmax has heads. Any other may feed a logarithm, which would magnify its errors."""
    if "attention" in product.block.exact or product.name not in ("Bmm", "Baddbmm"):
        return False
    result = saved_by(softmax).get("result")
    has_heads = result is not None and (result.tensor is None or result.tensor.dim() == 4)
    return has_heads or product.call in _ATTENTION_CALLS


def _elementwise_product(ctx: SavedContext) -> None:
    """Encode the factors that layers made. On the CPU dropout is a product too, and keeps a mask."""
    in_attention = ctx.call in _ATTENTION_CALLS and _upstream_softmax(ctx.input_node(0)) is not None
    if (in_attention or ctx.call.startswith("dropout")) and (noise := ctx.tensor("other")) is not None:
        ctx.mask_of_two_values("other", noise.amax())
    for position, slot in enumerate(("self", "other")):
        if _is_layer_output(ctx.input_node(position)):
            # In h * layer(h), noise shared by both ops would be squared in the layer's gradient, and bias it.
            ctx.encode(slot, fan=1, role="factor")


def _batch_norm(ctx: SavedContext, slots: tuple[str, str, str] = ("input", "result1", "result2")) -> None:
    x, centres, factors = map(ctx.tensor, slots)
    if x is None or centres is None or factors is None:
        return
    if slots != _SYNCED and not saved_value(ctx.node, "training"):
        require_slots(ctx.node, "running_mean", "running_var")
        centres, variances = ctx.tensor("running_mean"), ctx.tensor("running_var")
        assert centres is not None
        assert variances is not None
        centres, factors = centres.clone(), (variances.float() + 1e-5).rsqrt()
    ctx.encode(slots[0], is_norm=True, standardize=lambda x: (centres, factors, channel_stride(x.shape, x.stride(), 1)))


def _row_norm(ctx: SavedContext) -> None:
    """Encode the input of LayerNorm or GroupNorm, standardized by each row's statistics if it is contiguous."""
    x, centres, factors = (ctx.tensor(slot) for slot in ("input", "result1", "result2"))
    if x is not None and centres is not None and factors is not None:
        found = (centres, factors, x.numel() // centres.numel())
        ctx.encode("input", is_norm=True, standardize=lambda x: found if x.is_contiguous() else None)


def _relu(ctx: SavedContext) -> None:
    ctx.mask("result", 0.0, _UNBOUNDED, on=1.0, off=0.0, marks_zeros=True)


def _step_derivative(slot: str, low: str | float, high: str | float, ctx: SavedContext) -> None:
    """Keep a mask for an op whose derivative has one value strictly between two bounds, and another elsewhere."""
    low, high = (float(saved_value(ctx.node, each)) if isinstance(each, str) else each for each in (low, high))
    x = ctx.tensor(slot)
    if x is not None and math.isfinite(low) and _is_representable(x.dtype, low) and _is_representable(x.dtype, high):
        on = (low + high) / 2 if math.isfinite(high) else low + abs(low) + 1
        ctx.mask(slot, low, high, on=on, off=low)


def _is_representable(dtype: torch.dtype, bound: float) -> bool:
    """Return whether the dtype holds the bound exactly. Back ends differ in how they compare with a rounded one."""
    return math.isnan(bound) or float(torch.tensor(bound, dtype=torch.float64, device="cpu").to(dtype)) == bound


def _smooth_activation(name: str, ctx: SavedContext) -> None:
    if name == "gelu" and saved_value(ctx.node, "approximate") == "tanh":
        name = "gelu_tanh"
    ctx.derivative("self", name)


def _max_pool(axes: int, ctx: SavedContext) -> None:
    if (x := ctx.tensor("self")) is not None:
        kernel, stride, padding, dilation = (
            saved_value(ctx.node, name) for name in ("kernel_size", "stride", "padding", "dilation")
        )
        sides = (per_axis(each, axes) for each in (kernel, stride or kernel, padding, dilation))
        ctx.positions("result1", PoolWindow(tuple(x.shape[-axes:]), *sides))
        ctx.drop("self")


def _attention(ctx: SavedContext) -> None:
    """Encode fused attention's query, key and value, and compute its outputs again in backward."""
    variant = ATTENTION_VARIANTS[type(ctx.node).__name__]
    inputs = [ctx.saved.get(slot) for slot in ("query", "key", "value")]
    if saved_value(ctx.node, "dropout_p") or not ctx.is_lossy or not ctx.can_encode("query"):
        return  # with dropout, a second run would give another output
    require_slots(ctx.node, "key", "value", "output", variant.logsumexp, *filter(None, [variant.mask]))
    options = {name: saved_value(ctx.node, name) for name in ("is_causal", "scale")}
    rerun = AttentionRerun(variant, list(filter(None, inputs)), ctx.saved.get(variant.mask or ""), options)
    for slot in ("query", "key", "value"):
        ctx.encode(slot, min_bits=MIN_ATTENTION_BITS)
    for index, slot in enumerate(("output", variant.logsumexp)):
        ctx.recompute(slot, RecomputedAttention(rerun, index))


def _shape_only(ctx: SavedContext) -> None:
    ctx.drop("self")


# Keyed by the name that switches them off in `exact=`.
LOSSY: dict[str, dict[str, Rule]] = {
    "convolution": {
        "ConvolutionBackward0": _convolution,
        "ChunkedConvolutionBackward": partial(_convolution, names=("tensors0", "tensors1")),
    },
    "matmul": {
        **dict.fromkeys(["MmBackward0", "BmmBackward0"], partial(_matmul, "self", "mat2", 0)),
        "AddmmBackward0": partial(_matmul, "mat1", "mat2", 1),
        "BaddbmmBackward0": partial(_matmul, "batch1", "batch2", 1),
    },
    "multiply": {"MulBackward0": _elementwise_product},
    "batch_norm": {
        **{f"{backend}BatchNormBackward0": _batch_norm for backend in ("Native", "Cudnn", "Miopen")},
        "SyncBatchNormBackward": partial(_batch_norm, slots=_SYNCED),
    },
    "layer_norm": {
        **dict.fromkeys(["NativeLayerNormBackward0", "NativeGroupNormBackward0"], _row_norm),
        "FusedRmsNormBackward0": lambda ctx: ctx.encode("input", is_norm=True),
    },
    "activation": {
        f"{name.capitalize()}Backward0": partial(_smooth_activation, name)
        for name in SMOOTH_ACTIVATIONS
        if name != "gelu_tanh"
    },
    "attention": dict.fromkeys(ATTENTION_VARIANTS, _attention),
}
LOSSLESS: dict[str, Rule] = {
    "ReluBackward0": _relu,
    "LeakyReluBackward0": partial(_step_derivative, "self", 0.0, _UNBOUNDED),
    "LeakyReluBackward1": partial(_step_derivative, "result", 0.0, _UNBOUNDED),
    "ThresholdBackward0": partial(_step_derivative, "self", "threshold", _UNBOUNDED),
    "HardtanhBackward0": partial(_step_derivative, "self", "min_val", "max_val"),
    "HardsigmoidBackward0": partial(_step_derivative, "self", -3.0, 3.0),
    "MaxPool2DWithIndicesBackward0": partial(_max_pool, 2),
    "MaxPool3DWithIndicesBackward0": partial(_max_pool, 3),
    **{f"{kind}Pool{axes}DBackward0": _shape_only for kind in ("Avg", "AdaptiveAvg", "AdaptiveMax") for axes in (2, 3)},
    **{f"{kind}Pad{axes}DBackward0": _shape_only for kind in ("Reflection", "Replication") for axes in (1, 2, 3)},
}


def rules_without(families: Collection[str]) -> dict[str, Rule]:
    """Return the rules by node class name, leaving out these families of lossy ones."""
    kept = (rules for family, rules in LOSSY.items() if family not in families)
    return LOSSLESS | {name: rule for rules in kept for name, rule in rules.items()}
