"""Tells from the autograd graph what a tensor is."""

from typing import Any

from torch import Tensor, nn

_MOST_STEPS = 8
_MOVES = {"T", "Transpose", "Permute", "View", "UnsafeView", "Reshape", "ReshapeAlias", "Expand", "Clone", "ToCopy"}
_MOVES |= {"Split", "SplitWithSizes", "Slice", "Select", "Unbind", "Squeeze", "Unsqueeze"}
# What is made of weights through these alone is still a weight.
_ON_WEIGHTS = _MOVES | {"Cat", "Mul", "Div", "Add", "Sub", "Mv", "Dot", "Vdot", "WeightNormInterface", "_Substitute"}
_LAYERS = {"Convolution", "ChunkedConvolution", "Addmm", "Mm", "Relu", "LeakyRelu", "Hardtanh", "Gelu", "Silu", "Mish"}
_LAYERS |= {"Hardswish", "NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm", "NativeLayerNorm", "NativeGroupNorm"}


def op_name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def is_parameter(x: Tensor) -> bool:
    """Or autocast's copy of one."""
    node: Any = x.grad_fn
    if node is None or type(node).__name__ != "ToCopyBackward0":
        return isinstance(x, nn.Parameter)
    return isinstance(getattr(node.next_functions[0][0], "variable", None), nn.Parameter)


def is_weight(node: Any, steps: int = _MOST_STEPS) -> bool:
    if hasattr(node, "variable"):
        return isinstance(node.variable, nn.Parameter)
    if not steps or op_name(node) not in _ON_WEIGHTS:
        return False
    return all(is_weight(each, steps - 1) for each, _ in node.next_functions if each is not None)


def is_feature(node: Any) -> bool:
    """Whether a layer or an activation made it. Other tensors, such as masked logits, can span too wide a range."""
    return op_name(_maker(node, _MOVES)) in _LAYERS


def softmax_behind(node: Any) -> Any:
    """The softmax whose result this is, perhaps after dropout; or None."""
    found = _maker(node, _MOVES | {"Mul", "NativeDropout"})
    return found if op_name(found) in ("Softmax", "SafeSoftmax") else None


def _maker(node: Any, through: set[str]) -> Any:
    for _ in range(_MOST_STEPS):
        if op_name(node) not in through:
            break
        node = node.next_functions[0][0]
    return node
