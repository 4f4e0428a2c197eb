"""The rule table: for each kind of autograd node, what its backward needs of the tensors that it saved.

A node or a slot that is not here stays exact.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..capture.ops import per_axis
from ..kernels.layout import channel_stride
from ..kernels.scales import channel_scales
from ..torch_internals import saved_value, version
from .allocation import MOST_BITS
from .claim import Claim, saved_by
from .codecs import Window
from .lineage import is_feature, is_weight, softmax_behind
from .policy import LEAST_ATTENTION_BITS, LEAST_ROWS, MOST_IMAGE_CHANNELS, SOFTMAX_BITS
from .recompute import VARIANTS, Recomputed, Reconvolved, Rerun

Rule = Callable[[Claim], None]

_NONE = math.nan  # as a bound of a mask
_LEAST_WIDENING = 3
_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_SYNCED = ("tensors0", "tensors2", "tensors3")  # SyncBatchNorm's input, mean and inverse deviation
_ATTENTION_CALLS = ("scaled_dot_product_attention", "multi_head_attention_forward")


def _by_channel(axis: int, x: Tensor) -> tuple[Tensor, Tensor, int] | None:
    channels = x.shape[axis]
    if x.stride(axis) != 1 or not 1 < channels <= x.numel() // LEAST_ROWS:
        return None
    return *channel_scales(x, channels), 1


_BY_CHANNEL, _BY_FEATURE = partial(_by_channel, 1), partial(_by_channel, -1)


def _convolution(claim: Claim, names: tuple[str, str] = ("input", "weight")) -> None:
    x, weight = map(claim.tensor, names)
    if claim.source(1) is None:
        claim.drop(names[0])
    elif claim.is_lossy and claim.is_open(names[0]) and x is not None and weight is not None:
        outputs, inputs = weight.shape[:2]
        fan = weight.numel() / max(outputs, 1)
        # An image stays exact. Its holder keeps it anyway, and the first layer's gradient is often the largest.
        is_image = claim.source(0) is None and x.shape[1] <= MOST_IMAGE_CHANNELS
        widens = fan == inputs and outputs >= _LEAST_WIDENING * inputs
        if (is_image or widens) and claim.name == "Convolution" and _can_repeat(claim.node, any_stride=is_image):
            claim.postpone("input", partial(_convolution_and_norm, None if is_image else fan))
        elif not is_image:
            claim.code(names[0], fan, _BY_CHANNEL)


def _can_repeat(convolution: Any, any_stride: bool) -> bool:
    has_bias = any(saved_value(convolution, "bias_sym_sizes_opt") or ())  # which the node does not keep
    is_plain = saved_value(convolution, "groups") == 1 and not saved_value(convolution, "transposed")
    return is_plain and not has_bias and (any_stride or max(saved_value(convolution, "stride")) == 1)


def _convolution_and_norm(fan: float | None, claim: Claim, following: Claim | None) -> None:
    """Noise in a BatchNorm's input does the most harm. After a cheap convolution of a smaller tensor, that input is
    made again, and the smaller tensor gets the bits of both. Without `fan` it stays exact."""
    x, bits = claim.saved["input"], 0
    if following is not None and following.name.endswith("BatchNorm") and following.source(0) is claim.node:
        y = following.tensor(slot := _SYNCED[0] if following.name == "SyncBatchNorm" else "input")
        if x.tensor is not None and y is not None and following.is_open(slot) and not version(y):
            bits = min(int((claim.shared.bits or 0) * (1 + y.numel() / x.tensor.numel())), MOST_BITS)
            geometry = [saved_value(claim.node, name) for name in _GEOMETRY]
            following.recompute(slot, Reconvolved(x, claim.saved["weight"], geometry, y.stride()))
    if fan is not None:
        claim.code("input", fan, _BY_CHANNEL, least_bits=bits)


def _product(left: str, right: str, first: int, claim: Claim) -> None:
    """Data that needs no gradient looks like a frozen weight. It is told apart by standing left of a trained one."""
    sources = claim.source(first), claim.source(first + 1)
    for slot, source, axis in zip((left, right), sources, (-1, -2), strict=True):
        is_data = not is_weight(source) if source is not None else slot == left and is_weight(sources[1])
        if (softmax := softmax_behind(source)) is not None:
            if claim.is_lossy and _is_attention(claim, softmax):
                claim.reopened(softmax).code("result", least_bits=SOFTMAX_BITS)
                claim.code(slot, least_bits=SOFTMAX_BITS)
        elif is_data and (x := claim.tensor(slot)) is not None:
            claim.code(slot, fan=x.shape[axis], standard=_BY_FEATURE if x.dim() == 2 else None)


def _is_attention(product: Claim, softmax: Any) -> bool:
    """Whether the softmax has heads. Any other may lead to a logarithm, which would magnify its errors."""
    if "attention" in product.shared.exact or product.name not in ("Bmm", "Baddbmm"):
        return False
    result = saved_by(softmax).get("result")
    has_heads = result is not None and (result.tensor is None or result.tensor.dim() == 4)
    return has_heads or product.within in _ATTENTION_CALLS


def _elementwise_product(claim: Claim) -> None:
    """On the CPU, dropout is one too."""
    in_attention = claim.within in _ATTENTION_CALLS and softmax_behind(claim.source(0)) is not None
    if (in_attention or claim.within.startswith("dropout")) and (noise := claim.tensor("other")) is not None:
        claim.mask_of_two_values("other", noise.amax())
    for position, slot in enumerate(("self", "other")):
        if is_feature(claim.source(position)):
            # In h * layer(h), noise that both ops shared would meet itself in the layer's gradient, and bias it.
            claim.code(slot, fan=1, role="factor")


def _batch_norm(claim: Claim, slots: tuple[str, str, str] = ("input", "result1", "result2")) -> None:
    x, centres, factors = map(claim.tensor, slots)
    if x is None or centres is None or factors is None:
        return
    if slots != _SYNCED and not saved_value(claim.node, "training"):
        centres, variances = claim.tensor("running_mean"), claim.tensor("running_var")
        assert centres is not None
        assert variances is not None
        centres, factors = centres.clone(), (variances.float() + 1e-5).rsqrt()
    claim.code(slots[0], is_norm=True, standard=lambda x: (centres, factors, channel_stride(x.shape, x.stride(), 1)))


def _row_norm(claim: Claim) -> None:
    """LayerNorm and GroupNorm have statistics for each stretch of a contiguous input."""
    x, centres, factors = (claim.tensor(slot) for slot in ("input", "result1", "result2"))
    if x is not None and centres is not None and factors is not None:
        found = (centres, factors, x.numel() // centres.numel())
        claim.code("input", is_norm=True, standard=lambda x: found if x.is_contiguous() else None)


def _relu(claim: Claim) -> None:
    claim.mask("result", 0.0, _NONE, on=1.0, off=0.0, marks_zeros=True)


def _step(slot: str, low: str | float, high: str | float, claim: Claim) -> None:
    """The gradient is one thing strictly between two bounds, and another elsewhere."""
    low, high = (float(saved_value(claim.node, each)) if isinstance(each, str) else each for each in (low, high))
    x = claim.tensor(slot)
    if x is not None and math.isfinite(low) and _holds(x.dtype, low) and _holds(x.dtype, high):
        on = (low + high) / 2 if math.isfinite(high) else low + abs(low) + 1
        claim.mask(slot, low, high, on=on, off=low)


def _holds(dtype: torch.dtype, bound: float) -> bool:
    """Back ends differ in how they compare with a bound that the tensor's type would round."""
    return math.isnan(bound) or float(torch.tensor(bound, dtype=torch.float64, device="cpu").to(dtype)) == bound


def _smooth(name: str, claim: Claim) -> None:
    if name == "gelu" and saved_value(claim.node, "approximate") == "tanh":
        name = "gelu_tanh"
    claim.derivative("self", name)


def _max_pool(axes: int, claim: Claim) -> None:
    if (x := claim.tensor("self")) is not None:
        kernel, stride, padding, dilation = (
            saved_value(claim.node, name) for name in ("kernel_size", "stride", "padding", "dilation")
        )
        sides = (per_axis(each, axes) for each in (kernel, stride or kernel, padding, dilation))
        claim.positions("result1", Window(tuple(x.shape[-axes:]), *sides))
        claim.drop("self")


def _attention(claim: Claim) -> None:
    variant = VARIANTS[type(claim.node).__name__]
    inputs = [claim.saved.get(slot) for slot in ("query", "key", "value")]
    if saved_value(claim.node, "dropout_p") or not claim.is_lossy or not claim.is_open("query"):
        return  # with dropout, a second run would give another output
    options = {name: saved_value(claim.node, name) for name in ("is_causal", "scale")}
    rerun = Rerun(variant, list(filter(None, inputs)), claim.saved.get(variant.mask or ""), options)
    for slot in ("query", "key", "value"):
        claim.code(slot, least_bits=LEAST_ATTENTION_BITS)
    for index, slot in enumerate(("output", variant.logsumexp)):
        claim.recompute(slot, Recomputed(rerun, index))


def _shape_only(claim: Claim) -> None:
    claim.drop("self")


# By the name under which a user can switch them off.
LOSSY: dict[str, dict[str, Rule]] = {
    "convolution": {
        "ConvolutionBackward0": _convolution,
        "ChunkedConvolutionBackward": partial(_convolution, names=("tensors0", "tensors1")),
    },
    "matmul": {
        **dict.fromkeys(["MmBackward0", "BmmBackward0"], partial(_product, "self", "mat2", 0)),
        "AddmmBackward0": partial(_product, "mat1", "mat2", 1),
        "BaddbmmBackward0": partial(_product, "batch1", "batch2", 1),
    },
    "multiply": {"MulBackward0": _elementwise_product},
    "batch_norm": {
        **{f"{maker}BatchNormBackward0": _batch_norm for maker in ("Native", "Cudnn", "Miopen")},
        "SyncBatchNormBackward": partial(_batch_norm, slots=_SYNCED),
    },
    "layer_norm": {
        **dict.fromkeys(["NativeLayerNormBackward0", "NativeGroupNormBackward0"], _row_norm),
        "FusedRmsNormBackward0": lambda claim: claim.code("input", is_norm=True),
    },
    "activation": {
        f"{name.capitalize()}Backward0": partial(_smooth, name) for name in ("gelu", "silu", "mish", "hardswish")
    },
    "attention": dict.fromkeys(VARIANTS, _attention),
}
LOSSLESS: dict[str, Rule] = {
    "ReluBackward0": _relu,
    "LeakyReluBackward0": partial(_step, "self", 0.0, _NONE),
    "LeakyReluBackward1": partial(_step, "result", 0.0, _NONE),
    "ThresholdBackward0": partial(_step, "self", "threshold", _NONE),
    "HardtanhBackward0": partial(_step, "self", "min_val", "max_val"),
    "HardsigmoidBackward0": partial(_step, "self", -3.0, 3.0),
    "MaxPool2DWithIndicesBackward0": partial(_max_pool, 2),
    "MaxPool3DWithIndicesBackward0": partial(_max_pool, 3),
    **{f"{kind}Pool{axes}DBackward0": _shape_only for kind in ("Avg", "AdaptiveAvg", "AdaptiveMax") for axes in (2, 3)},
    **{f"{kind}Pad{axes}DBackward0": _shape_only for kind in ("Reflection", "Replication") for axes in (1, 2, 3)},
}


def rules_without(families: Collection[str]) -> dict[str, Rule]:
    kept = (rules for family, rules in LOSSY.items() if family not in families)
    return LOSSLESS | {name: rule for rules in kept for name, rule in rules.items()}
