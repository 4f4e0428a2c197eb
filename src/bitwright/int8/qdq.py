"""Turn the marks in an ONNX graph into QuantizeLinear and DequantizeLinear, placed so that engines can fuse them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import ModelProto
from onnx_ir.passes import common as passes
from torch import Tensor

from .marks import ACTIVATION, DOMAIN, WEIGHT, Integers

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_MOVES = ("Reshape", "Transpose", "MaxPool", "Squeeze", "Unsqueeze", "Slice")  # onnxruntime carries quantizers across


class ActivationQParams(NamedTuple):
    """Describes one activation's quantizer. `qmin` and `qmax` are its lowest and highest uint8 code."""

    name: str
    scale: float
    zero_point: int
    qmin: int
    qmax: int


def write_qdq(model: ModelProto, activations: Sequence[ActivationQParams], layers: Sequence[Integers]) -> None:
    """Replace the marks in place. A mark's `index` selects its entry of `activations` or `layers`."""
    edited = ir.from_proto(model)
    graph = edited.graph
    for node in graph:
        if node.domain == DOMAIN and node.op_type != ACTIVATION:
            node.resize_inputs(0)  # a weight's mark reads the activation only to get through the exporter
    passes.LiftConstantsToInitializersPass(size_limit=0)(edited)
    passes.RemoveUnusedNodesPass()(edited)
    _fold_pads(graph)
    _spell_out_ceil_mode(graph)
    passes.CommonSubexpressionEliminationPass()(edited)  # a layer is fused only if its result has one quantizer
    _shield_float_layers(graph)
    _shield_quantizers(graph, activations)
    _keep_cubic_resizes_planar(graph)
    for mark in [node for node in graph if node.domain == DOMAIN]:
        if mark.op_type == ACTIVATION:
            nodes = _activation_nodes(graph, mark, activations[_index(mark)])
        else:
            nodes = [_parameter_node(graph, mark, layers[_index(mark)])]
        ir.convenience.replace_nodes_and_values(graph, mark, [mark], nodes, mark.outputs, nodes[-1].outputs)
    passes.RemoveUnusedNodesPass()(edited)
    passes.RemoveUnusedOpsetsPass()(edited)
    model.CopyFrom(ir.to_proto(edited))
    model.graph.ClearField("value_info")


def marked_rows(model: ModelProto) -> set[int]:
    """Return the indices of the activation quantizers that came through the exporter."""
    return {_index(node) for node in ir.from_proto(model).graph if _is_activation_mark(node)}


def _is_activation_mark(node: ir.Node | None) -> bool:
    return node is not None and node.domain == DOMAIN and node.op_type == ACTIVATION


def _index(mark: ir.Node) -> int:
    return mark.attributes["index"].as_int()


def _input(node: ir.Node, position: int = 0) -> ir.Value:
    """Return an input that the op requires."""
    value = node.inputs[position]
    assert value is not None
    return value


def _constant_input(node: ir.Node, position: int, default: Any) -> Any:
    """Return an input as an array, `default` if it is omitted, or None if it is computed."""
    if position >= len(node.inputs) or (value := node.inputs[position]) is None:
        return default
    return None if value.const_value is None else value.const_value.numpy()


def _fold_pads(graph: ir.Graph) -> None:
    """Move zero padding that precedes a convolution's quantizer into the convolution."""
    for mark in filter(_is_activation_mark, graph):
        pad, result = _input(mark).producer(), mark.outputs[0]
        if pad is None or pad.op_type != "Pad" or pad.attributes.get_string("mode", "constant") != "constant":
            continue
        sides = _constant_input(pad, 1, None)
        if sides is None or len(pad.inputs) > 3 or _constant_input(pad, 2, 0) != 0 or sides.min() < 0:
            continue
        sides, layers = sides.reshape(2, -1), result.consumers()
        explicit = all(each.op_type == "Conv" and "pads" in each.attributes for each in layers)
        if explicit and not sides[:, :2].any() and not result.is_graph_output():
            mark.replace_input_with(0, _input(pad))
            for layer in layers:
                pads = sides[:, 2:].flatten() + layer.attributes["pads"].as_ints()
                layer.attributes["pads"] = ir.AttrInt64s("pads", pads.tolist())


def _spell_out_ceil_mode(graph: ir.Graph) -> None:
    """Pad each pool's far side in place of `ceil_mode`, under which this opset keeps a last window that torch drops."""
    for pool in graph:
        if pool.op_type not in ("MaxPool", "AveragePool") or not pool.attributes.get_int("ceil_mode", 0):
            continue
        kernel, sizes = (
            pool.attributes["kernel_shape"].as_ints(),
            [each.shape for each in (_input(pool), pool.outputs[0])],
        )
        strides, dilations = (pool.attributes.get_ints(name, [1] * len(kernel)) for name in ("strides", "dilations"))
        pads = list(pool.attributes.get_ints("pads", [0, 0] * len(kernel)))
        lengths: list[Any] = [each[2 + axis] for axis in range(len(kernel)) for each in sizes if each is not None]
        counts_pads = pool.attributes.get_int("count_include_pad", 0) and any(pads)
        if len(lengths) < 2 * len(kernel) or not all(isinstance(each, int) for each in lengths):
            continue
        spans = zip(lengths[::2], lengths[1::2], kernel, strides, dilations, pads, pads[len(kernel) :], strict=False)
        ends = [
            max(end, (count - 1) * s + (k - 1) * d + 1 - length - begin) for length, count, k, s, d, begin, end in spans
        ]
        if (counts_pads and ends != pads[len(kernel) :]) or any(map(int.__ge__, ends, kernel)):
            continue
        pool.attributes["pads"] = ir.AttrInt64s("pads", pads[: len(kernel)] + ends)
        for name in ("ceil_mode", *(() if counts_pads else ("count_include_pad",))):
            pool.attributes.pop(name, None)


def _shield_float_layers(graph: ir.Graph) -> None:
    """Put a sum of one term before each op that onnxruntime must not run in integers, such as a float layer."""
    for layer in graph:
        is_float_layer = layer.op_type in _LAYERS and _input(layer, 1).is_initializer()
        if (is_float_layer and _follows_quantizer(layer)) or _is_wrong_in_integers(layer):
            _shield(layer)


def _shield_quantizers(graph: ir.Graph, activations: Sequence[ActivationQParams]) -> None:
    """Keep onnxruntime from merging two unlike quantizers, and from moving one up onto an output of the model."""
    for mark in list(filter(_is_activation_mark, graph)):
        value, passes_output = _input(mark), False
        while (source := value.producer()) is not None and source.op_type in (*_MOVES, "Relu", "Clip"):
            value = _input(source)
            passes_output |= value.is_graph_output() and source.op_type in _MOVES
        if source is not None and _is_activation_mark(source):
            if activations[_index(source)][1:3] != activations[_index(mark)][1:3]:
                _shield(mark)
        elif passes_output:
            _shield(mark)


def _shield(node: ir.Node) -> None:
    shield = _node("Sum", [_input(node)], f"{node.outputs[0].name}/input")
    node.prepend(shield)
    node.replace_input_with(0, shield.outputs[0])


def _follows_quantizer(node: ir.Node) -> bool:
    source = _input(node).producer()
    return source is not None and (
        _is_activation_mark(source) or (source.op_type in _MOVES and _follows_quantizer(source))
    )


def _is_wrong_in_integers(node: ir.Node) -> bool:
    """onnxruntime's integer Softmax can be far off, and its average counts a window's overhang in ceil mode."""
    if node.op_type == "Softmax":
        return _follows_quantizer(node)
    get = node.attributes.get_int
    return node.op_type == "AveragePool" and bool(get("ceil_mode", 0) and get("count_include_pad", 0))


def _keep_cubic_resizes_planar(graph: ir.Graph) -> None:
    """Put a reshape before each bicubic resize. onnxruntime would make it channels-last, and then refuse to shrink."""
    for resize in graph:
        if resize.op_type == "Resize" and resize.attributes.get_string("mode", "") == "cubic":
            shape = _initializer(graph, "same_shape", [0, 0, 0, -1], np.int64)
            barrier = _node("Reshape", [_input(resize), shape], f"{resize.outputs[0].name}/input")
            resize.prepend(barrier)
            resize.replace_input_with(0, barrier.outputs[0])


def _activation_nodes(graph: ir.Graph, mark: ir.Node, qparams: ActivationQParams) -> list[ir.Node]:
    """Build the QuantizeLinear and DequantizeLinear, with a Clip between them unless all 256 codes are used."""
    result, (source, low, high) = mark.outputs[0].name, _fold_clamp(_input(mark), qparams)
    scale = _initializer(graph, f"{qparams.name}/scale", qparams.scale, np.float32)
    zero_point = _initializer(graph, f"{qparams.name}/zero_point", qparams.zero_point, np.uint8)
    nodes = [_node("QuantizeLinear", [source, scale, zero_point], f"{result}/codes")]
    if (low, high) != (0, 255):
        limits = [_initializer(graph, f"code{each}", each, np.uint8) for each in (low, high)]
        nodes.append(_node("Clip", [nodes[0].outputs[0], *limits], f"{result}/clipped"))
    return [*nodes, _node("DequantizeLinear", [nodes[-1].outputs[0], scale, zero_point], result)]


def _fold_clamp(source: ir.Value, qparams: ActivationQParams) -> tuple[ir.Value, int, int]:
    """Return the value to quantize and its lowest and highest code, skipping a Relu or Clip that makes `source`.

    Clamping the codes gives the same as clamping the values, and leaves the quantizer next to the layer.
    """
    clamp = source.producer()
    if clamp is not None and clamp.op_type in ("Relu", "Clip"):
        ends = [_constant_input(clamp, 1, 0 if clamp.op_type == "Relu" else -np.inf), _constant_input(clamp, 2, np.inf)]
        if all(end is not None for end in ends):
            codes = np.rint(np.array(ends, np.float32) * (1 / np.float32(qparams.scale))) + qparams.zero_point
            low, high = codes.clip(qparams.qmin, qparams.qmax).astype(int).tolist()
            return _input(clamp), low, high
    return source, qparams.qmin, qparams.qmax


def _parameter_node(graph: ir.Graph, mark: ir.Node, layer: Integers) -> ir.Node:
    """Store a weight as int8 or a bias as int32, and build its DequantizeLinear."""
    is_weight = mark.op_type == WEIGHT
    codes, scale = (layer.weight, layer.weight_scale) if is_weight else (layer.bias, layer.bias_scale)
    assert scale is not None
    name, dtype = f"{layer.site.name}:{mark.op_type.lower()}", np.int8 if is_weight else np.int32
    inputs = [_initializer(graph, name, codes, dtype), _initializer(graph, f"{name}/scale", scale, np.float32)]
    if is_weight:
        inputs.append(_initializer(graph, f"{name}/zero_point", np.zeros(scale.shape), dtype))
    return _node("DequantizeLinear", inputs, mark.outputs[0].name, **({"axis": 0} if scale.dim() else {}))


def _initializer(graph: ir.Graph, name: str, values: Any, dtype: Any) -> ir.Value:
    """Return the initializer of that name, and add it if it is new."""
    if name not in graph.initializers:
        array = np.asarray(values.cpu().numpy() if isinstance(values, Tensor) else values, dtype)
        graph.register_initializer(ir.Value(name=name, const_value=ir.tensor(array, name=name)))
    return graph.initializers[name]


def _node(op: str, inputs: list[ir.Value], output: str | None, **attributes: Any) -> ir.Node:
    return ir.node(op, inputs, attributes, outputs=[ir.Value(name=output)], name=f"{output}/{op}")
