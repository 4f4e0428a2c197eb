"""Changes to a marked graph that keep its values, and without which an engine is slow or wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from .editing import LAYERS, constant_input, index_of, initializer, input_of, is_activation_mark, new_node
from .engines import ONNXRUNTIME, Engine

_MOVES = ("Reshape", "Transpose", "MaxPool", "Squeeze", "Unsqueeze", "Slice")  # engines carry quantizers across


def suit_engine(model: ir.Model, engine: Engine, levels: Sequence[object]) -> None:
    """`levels` has an entry for each activation quantizer, equal for those that round alike."""
    _fold_pads(model.graph)
    _spell_out_ceil_mode(model.graph)
    passes.CommonSubexpressionEliminationPass()(model)  # a layer is fused only if its result has one quantizer
    if engine is not ONNXRUNTIME and engine.rounds_results:
        _round_right_after_products(model.graph)
    if engine.adds_bias_apart and any(node.op_type == "Shape" for node in model.graph):
        _add_biases_apart(model.graph)
    if engine is ONNXRUNTIME:
        _shield_float_layers(model.graph)
        _shield_quantizers(model.graph, levels)
        _keep_cubic_resizes_planar(model.graph)


def _fold_pads(graph: ir.Graph) -> None:
    """Move zero padding that precedes a convolution's quantizer into the convolution."""
    for mark in filter(is_activation_mark, graph):
        pad, result = input_of(mark).producer(), mark.outputs[0]
        if pad is None or pad.op_type != "Pad" or pad.attributes.get_string("mode", "constant") != "constant":
            continue
        sides = constant_input(pad, 1, None)
        if sides is None or len(pad.inputs) > 3 or constant_input(pad, 2, 0) != 0 or sides.min() < 0:
            continue
        sides, layers = sides.reshape(2, -1), result.consumers()
        explicit = all(each.op_type == "Conv" and "pads" in each.attributes for each in layers)
        if explicit and not sides[:, :2].any() and not result.is_graph_output():
            mark.replace_input_with(0, input_of(pad))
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
            [each.shape for each in (input_of(pool), pool.outputs[0])],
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


def _round_right_after_products(graph: ir.Graph) -> None:
    """Repeat a quantizer directly after its Gemm, where a Reshape comes between. That changes no value."""
    for mark in list(filter(is_activation_mark, graph)):
        value, passed = input_of(mark), list[str]()
        while (source := value.producer()) is not None and len(value.uses()) == 1 and not value.is_graph_output():
            if source.op_type == "Gemm" and "Reshape" in passed:
                twin = ir.node(
                    mark.op_type,
                    [None],
                    mark.attributes,
                    domain=mark.domain,
                    outputs=[ir.Value(name=f"{value.name}/rounded")],
                )
                value.replace_all_uses_with(twin.outputs[0])
                twin.replace_input_with(0, value)
                source.append(twin)
            if source.op_type not in ("Reshape", "Relu", "Clip"):
                break
            value, passed = input_of(source), [*passed, source.op_type]


def _add_biases_apart(graph: ir.Graph) -> None:
    """Give each convolution's bias an Add of its own.

    OpenVINO takes a free size, as for a class token's batch, from the result of a convolution that has a bias. It then
    adds the first channel's bias to all.
    """
    for layer in [node for node in graph if node.op_type in ("Conv", "ConvTranspose") and any(node.inputs[2:])]:
        result, sides = layer.outputs[0], len(layer.attributes["strides"].as_ints())
        axes = initializer(graph, f"axes_to_{sides}", range(1, sides + 1), np.int64)
        bias = new_node("Unsqueeze", [input_of(layer, 2), axes], f"{result.name}/bias")
        total = new_node("Add", [None, bias.outputs[0]], result.name)
        result.name = f"{result.name}/product"
        result.replace_all_uses_with(total.outputs[0], replace_graph_outputs=True)
        total.replace_input_with(0, result)
        layer.resize_inputs(2)
        layer.append([bias, total])


def _shield_float_layers(graph: ir.Graph) -> None:
    """Put a sum of one term before each op that onnxruntime must not run in integers, such as a float layer."""
    for layer in graph:
        is_float_layer = layer.op_type in LAYERS and input_of(layer, 1).is_initializer()
        if (is_float_layer and _follows_quantizer(layer)) or _is_wrong_in_integers(layer):
            _shield(layer)


def _shield_quantizers(graph: ir.Graph, levels: Sequence[object]) -> None:
    """Keep onnxruntime from merging two unlike quantizers, and from moving one up onto an output of the model."""
    for mark in list(filter(is_activation_mark, graph)):
        value, passes_output = input_of(mark), False
        while (source := value.producer()) is not None and source.op_type in (*_MOVES, "Relu", "Clip"):
            value = input_of(source)
            passes_output |= value.is_graph_output() and source.op_type in _MOVES
        if source is not None and is_activation_mark(source):
            if levels[index_of(source)] != levels[index_of(mark)]:
                _shield(mark)
        elif passes_output:
            _shield(mark)


def _shield(node: ir.Node) -> None:
    shield = new_node("Sum", [input_of(node)], f"{node.outputs[0].name}/input")
    node.prepend(shield)
    node.replace_input_with(0, shield.outputs[0])


def _follows_quantizer(node: ir.Node) -> bool:
    source = input_of(node).producer()
    return source is not None and (
        is_activation_mark(source) or (source.op_type in _MOVES and _follows_quantizer(source))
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
            shape = initializer(graph, "same_shape", [0, 0, 0, -1], np.int64)
            barrier = new_node("Reshape", [input_of(resize), shape], f"{resize.outputs[0].name}/input")
            resize.prepend(barrier)
            resize.replace_input_with(0, barrier.outputs[0])
