"""Hold a file to the rules that NVIDIA documents for TensorRT's explicit int8 quantization."""

from collections.abc import Iterator
from typing import Any

import numpy as np

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_INTEGER_OPS = ("ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")


def broken_rules(model: Any) -> list[str]:
    """Return each breach in a ModelProto, as a clause."""
    from onnx import numpy_helper

    nodes = model.graph.node
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    producers = {name: node for node in nodes for name in node.output}
    codes = {node.input[0] for node in nodes if node.op_type == _DQ} | {
        node.output[0] for node in nodes if node.op_type == _Q
    }
    found = [f"the output {each.name} holds codes" for each in model.graph.output if each.name in codes]
    for node in nodes:
        breaches = []
        if node.op_type.startswith("QLinear") or node.op_type in _INTEGER_OPS:
            breaches.append("is an integer op, and only QuantizeLinear and DequantizeLinear are read")
        if node.op_type != _DQ and not codes.isdisjoint(node.input):
            breaches.append("reads codes, which only DequantizeLinear may")
        if node.op_type in (_Q, _DQ):
            breaches += _quantizer_breaches(node, constants, producers)
        if node.op_type in _LAYERS:
            breaches += _layer_breaches(node, constants, producers)
        found += [f"{node.op_type} {node.name!r} {each}" for each in breaches]
    return found


def _quantizer_breaches(node: Any, constants: dict[str, Any], producers: dict[str, Any]) -> Iterator[str]:
    source, (scale, zero) = node.input[0], (constants.get(name) for name in [*node.input, ""][1:3])
    if scale is None or scale.dtype != np.float32 or not (np.isfinite(scale) & (scale > 0)).all():
        yield "needs a constant, positive float32 scale"
    elif zero is None or zero.dtype != np.int8 or zero.any() or zero.shape != scale.shape:
        yield "needs int8 zero points of 0, one for each scale"
    elif source not in constants and scale.size > 1:
        yield "has several scales for an activation"
    if node.op_type == _DQ and source not in constants and getattr(producers.get(source), "op_type", None) != _Q:
        yield "reads neither a constant nor a QuantizeLinear"


def _layer_breaches(node: Any, constants: dict[str, Any], producers: dict[str, Any]) -> Iterator[str]:
    x, weight, bias = (
        each if (each := producers.get(name)) is not None and each.op_type == _DQ else None
        for name in [*node.input, ""][:3]
    )
    if bias is not None:
        yield "has a quantized bias, and needs a float one"
    if weight is None or weight.input[0] not in constants:
        return
    if x is None:
        yield "has int8 weights and a float input"
    has_outputs_first = node.op_type == "Conv" or (node.op_type == "Gemm" and _attribute(node, "transB", 0))
    if np.size(constants.get(weight.input[1], 0)) > 1 and _attribute(weight, "axis", 1) != int(not has_outputs_first):
        yield "has weight scales on another axis than its output channels"


def _attribute(node: Any, name: str, default: int) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)
