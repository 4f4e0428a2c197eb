"""The rule table: for each kind of autograd node, how to compress the tensors that it saved.

A rule keeps what the node's backward needs. A node or a slot that has no rule stays exact.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graph.ops import per_axis
from ..kernels.bundles import UNSCALED, Scales
from ..kernels.strides import channel_stride
from ..saved_tensors import saved_by
from ..torch_internals import require_slots, saved_value, version
from .allocation import MAX_BITS
from .attention import VARIANTS, fused_attention_rule
from .codecs import (
    MAX_IMAGE_CHANNELS,
    MIN_CHAIN_BITS,
    MIN_SCORE_BITS,
    SMOOTH_ACTIVATIONS,
    SOFTMAX_BITS,
    PoolWindow,
    RecomputedConvolution,
)
from .context import SavedContext
from .inputs import keep_projected
from .lineage import is_layer_output, is_weight, upstream_softmax
from .op_facts import ATTENTION_CALLS, SHAPE_ONLY_OPS, node_name, variant_name
from .replay import INPUT_ROLE
from .scaling import Standardizer, by_channel, by_token, for_linear, given

Rule = Callable[[SavedContext], None]

_UNBOUNDED = math.nan
_MIN_CONVOLUTION_WIDENING = 3  # output channels per input channel, for a 1x1 convolution to be run again
_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_IMAGE = "it reads the network's input, which the caller holds anyway"
_STATISTICS = "it has one number for each row of a norm"
_NO_DATA = "it reads a computed weight, or a softmax that may feed a logarithm"
_SYNCED = ("tensors0", "tensors2", "tensors3")  # SyncBatchNorm's input, mean and inverse deviation


def _convolution(ctx: SavedContext, names: tuple[str, str] = ("input", "weight")) -> None:
    x, weight = map(ctx.tensor, names)
    if ctx.input_node(1) is None:
        ctx.drop(names[0])
    elif ctx.is_lossy and ctx.can_encode(names[0]) and x is not None and weight is not None:
        outputs, inputs = weight.shape[:2]
        # An image stays exact. The caller holds it anyway, and the first layer's gradient is often the largest.
        is_image = ctx.input_node(0) is None and x.shape[1] <= MAX_IMAGE_CHANNELS
        widens = weight.numel() == outputs * inputs and outputs >= _MIN_CONVOLUTION_WIDENING * inputs
        if is_image:
            ctx.why = _IMAGE
        elif ctx.replay_if_free(names[0]):
            return
        if (is_image or widens) and ctx.name == "Convolution" and _can_rerun(ctx.node, any_stride=is_image):
            ctx.postpone("input", partial(_convolution_and_norm, is_image))
        elif not is_image:
            ctx.encode(names[0], by_channel)


def _can_rerun(convolution: Any, any_stride: bool) -> bool:
    has_bias = any(saved_value(convolution, "bias_sym_sizes_opt") or ())  # the node does not save the bias
    is_plain = saved_value(convolution, "groups") == 1 and not saved_value(convolution, "transposed")
    return is_plain and not has_bias and (any_stride or max(saved_value(convolution, "stride")) == 1)


def _convolution_and_norm(is_image: bool, ctx: SavedContext, following: SavedContext | None) -> None:
    """Encode a cheap convolution's input, and recompute from it the input of a BatchNorm that follows.

    Noise in a BatchNorm's input does the most harm. The convolution's input is the smaller tensor, and gets the bits of
    both. An image stays exact.
    """
    x, bits = ctx.saved["input"], 0
    if following is not None and following.name.endswith("BatchNorm") and following.input_node(0) is ctx.node:
        y = following.tensor(slot := _SYNCED[0] if following.name == "SyncBatchNorm" else "input")
        is_free = not (ctx.has_fixed_bits() or following.has_fixed_bits())
        if is_free and x.tensor is not None and y is not None and following.can_encode(slot) and not version(y):
            bits = min(int((ctx.block.bits or 0) * (1 + y.numel() / x.tensor.numel())), MAX_BITS)
            geometry = [saved_value(ctx.node, name) for name in _GEOMETRY]
            following.recompute(slot, RecomputedConvolution(x, ctx.saved["weight"], geometry, y.stride()))
    if is_image:
        ctx.why = _IMAGE
    else:
        ctx.encode("input", by_channel, min_bits=bits, floor=None if bits else 1)


def _matmul(left: str, right: str, first: int, ctx: SavedContext) -> None:
    """Encode the operands that are activations. `first` is the left one's position among the node's inputs.

    Data that needs no gradient looks like a frozen weight. It counts as data if it stands left of a trained weight.
    """
    sources = ctx.input_node(first), ctx.input_node(first + 1)
    ctx.why = _NO_DATA
    softmaxes = [upstream_softmax(source) for source in sources]
    # Such a product is most often attention's scores. Its keys share a large mean, which the gradient does not see.
    is_scores = ctx.name in ("Bmm", "Baddbmm") and None not in sources and softmaxes == [None, None]
    bits = MIN_SCORE_BITS if is_scores and (ctx.block.bits or 0) >= MIN_CHAIN_BITS else 0
    for slot, source, softmax in zip((left, right), sources, softmaxes, strict=True):
        if softmax is not None:
            if ctx.is_lossy and _is_attention(ctx, softmax):
                ctx.reopen(softmax).encode("result", min_bits=SOFTMAX_BITS, floor=None, role=INPUT_ROLE)
                if not ctx.replay_if_free(slot):
                    ctx.encode(slot, min_bits=SOFTMAX_BITS, floor=None, role=INPUT_ROLE)
        elif (
            slot in ctx.pending
            and _is_data(source, sources[1], slot == left)
            and (bits or not ctx.replay_if_free(slot))
        ):
            ctx.encode(slot, for_linear if ctx.name in ("Mm", "Addmm") else None, bits)


def _is_data(source: Any, right: Any, is_left: bool) -> bool:
    return not is_weight(source) if source is not None else is_left and is_weight(right)


def linear_input(ctx: SavedContext, source: Any) -> None:
    """Do as `_matmul` does, for a Linear whose weight is a parameter. `source` is its input's `grad_fn`."""
    if source is None or not (is_weight(source) or upstream_softmax(source)):
        ctx.encode("0", for_linear)
    ctx.finish(_NO_DATA)


def _is_attention(product: SavedContext, softmax: Any) -> bool:
    """Return whether the softmax has heads. Any other may feed a logarithm, which would magnify its errors."""
    if "attention" in product.block.exact or product.name not in ("Bmm", "Baddbmm"):
        return False
    result = saved_by(softmax).get("result")
    has_heads = result is not None and (result.tensor is None or result.tensor.dim() == 4)
    return has_heads or product.call in ATTENTION_CALLS


def _elementwise_product(ctx: SavedContext) -> None:
    """Encode the factors that layers made. On the CPU dropout is a product too, and keeps a mask."""
    in_attention = ctx.call in ATTENTION_CALLS and upstream_softmax(ctx.input_node(0)) is not None
    if (in_attention or ctx.call.startswith("dropout")) and (noise := ctx.tensor("other")) is not None:
        ctx.mask_of_two_values("other", noise.amax())
    ctx.why = "it is a factor that no layer made"
    for position, slot in enumerate(("self", "other")):
        if slot in ctx.pending and is_layer_output(ctx.input_node(position)):
            ctx.encode_factor(slot)


def _encode_for_norm(ctx: SavedContext, slot: str, standardize: Standardizer, starts_chain: bool) -> None:
    """Encode a norm's input. Noise in norms compounds from layer to layer, so adaptive bits never lower theirs."""
    found = ctx.pending.get(slot)
    form = ctx.encode(slot, standardize, floor=math.ceil(ctx.block.bits or 0))
    if found and starts_chain and form is not None and form.bits >= MIN_CHAIN_BITS:
        x, info = found
        info.keep(INPUT_ROLE, form)
        cast = ctx.block.values.of(x).computed  # if autocast made it, the chain starts from the norm's argument
        if cast is not None and cast.is_cast_of_all() and cast.numel == x.numel():
            cast.operands[0].info.keep(INPUT_ROLE, form)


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

    def standardize(x: Tensor) -> Scales:
        return given(centres, factors, channel_stride(x.shape, x.stride(), 1))

    _encode_for_norm(ctx, slots[0], standardize, starts_chain=ctx.call == "instance_norm")


def _row_norm(ctx: SavedContext) -> None:
    """Encode the input of LayerNorm or GroupNorm, standardized by each row's statistics if it is contiguous."""
    centres, factors = ctx.tensor("result1"), ctx.tensor("result2")
    if centres is None or factors is None:
        return

    def standardize(x: Tensor) -> Scales:
        span = x.numel() // centres.numel()
        if span == x.size(-1):
            return by_token(x, rows=(centres, factors) if x.is_contiguous() else None)
        return given(centres, factors, span) if x.is_contiguous() else UNSCALED

    ctx.why = _STATISTICS
    _encode_for_norm(ctx, "input", standardize, starts_chain=True)


def _rms_norm(ctx: SavedContext) -> None:
    ctx.why = _STATISTICS
    _encode_for_norm(ctx, "input", by_token, starts_chain=True)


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


def _smooth_activation(ctx: SavedContext) -> None:
    approximate = saved_value(ctx.node, "approximate") if ctx.name == "Gelu" else None
    ctx.derivative("self", variant_name(ctx.name.lower(), approximate))


def _max_pool(axes: int, ctx: SavedContext) -> None:
    if (x := ctx.tensor("self")) is not None:
        kernel, stride, padding, dilation = (
            saved_value(ctx.node, name) for name in ("kernel_size", "stride", "padding", "dilation")
        )
        sides = (per_axis(each, axes) for each in (kernel, stride or kernel, padding, dilation))
        ctx.positions("result1", PoolWindow(tuple(x.shape[-axes:]), *sides))
        ctx.drop("self")


def _from_projection(slot: str, ctx: SavedContext) -> None:
    """Compute a loss's tensor again from the Linear that made the logits. Nothing is lost."""
    ctx.why = "it is part of a loss"
    if not ctx.is_lossy or not ctx.can_encode(slot) or (x := ctx.tensor(slot)) is None:
        return
    view = ctx.block.values.view(x)
    ctx.why = "no Linear in this block widened a tensor to give the loss's logits"
    if view.value.are_constants_intact() and all(
        keep_projected(ctx.block, ctx.name, root) for root in view.value.inputs
    ):
        ctx.replay(slot, view)
        ctx.why = "it has one number for each row of a loss"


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
        "FusedRmsNormBackward0": _rms_norm,
    },
    "activation": {
        f"{name.capitalize()}Backward0": _smooth_activation for name in SMOOTH_ACTIVATIONS if name != "gelu_tanh"
    },
    "attention": dict.fromkeys(VARIANTS, fused_attention_rule),
    "loss": {
        "LogSoftmaxBackward0": partial(_from_projection, "result"),
        "LogsumexpBackward0": partial(_from_projection, "self"),
        "CrossEntropyBackward": partial(_from_projection, "tensors0"),
    },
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
    **dict.fromkeys(map(node_name, SHAPE_ONLY_OPS), _shape_only),
}


def rules_without(families: Collection[str]) -> dict[str, Rule]:
    """Return the rules by node class name, leaving out these families of lossy ones."""
    kept = (rules for family, rules in LOSSY.items() if family not in families)
    return LOSSLESS | {name: rule for rules in kept for name, rule in rules.items()}


FAMILIES = {name: family for family, rules in LOSSY.items() for name in rules}  # by node class name
