"""Turn the marks in an ONNX graph into QuantizeLinear and DequantizeLinear, in the form that an engine takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import ModelProto
from onnx_ir.passes import common as passes
from torch import Tensor

from ..formats import Affine, Format
from .editing import constant_input, index_of, initializer, input_of, is_activation_mark, new_node
from .engines import Engine
from .marks import ACTIVATION, BIAS, DOMAIN, EMBEDDING, WEIGHT, Integers
from .workarounds import suit_engine


class ActivationQParams(NamedTuple):
    """Describes one activation's quantizer. `qmin` and `qmax` are its lowest and highest code."""

    name: str
    scale: float
    zero_point: int
    qmin: int
    qmax: int
    dtype: Any

    @staticmethod
    def of(name: str, fmt: Format, qparams: Tensor, engine: Engine) -> "ActivationQParams":
        assert isinstance(fmt, Affine)
        is_signed = fmt.full_range and not engine.unsigned_codes  # without the lowest code it needs a Clip anyway
        dtype = np.dtype(f"{'int' if is_signed else 'uint'}{16 if fmt.bits > 8 else 8}")
        scale, zero = float(fmt.scale(qparams)), int(fmt.zero_point(qparams))
        if fmt.symmetric and not is_signed:
            zero = np.iinfo(dtype).max // 2 + 1
        qmin, qmax = (zero + round(float(level) / scale) for level in fmt.limits(qparams))
        return ActivationQParams(name, scale, zero, qmin, qmax, dtype)


class Table(NamedTuple):
    """An embedding's int8 codes, with a scale for each row."""

    path: str
    codes: Tensor
    scales: Tensor

    @staticmethod
    def of(path: str, fmt: Format, weight: Tensor) -> "Table":
        assert isinstance(fmt, Affine)
        qparams = fmt.weight_qparams(weight, 1)
        return Table(path, fmt.encode(weight.detach(), qparams), fmt.scale(qparams))


def write_qdq(
    model: ModelProto,
    engine: Engine,
    activations: Sequence[ActivationQParams],
    layers: Sequence[Integers],
    tables: Sequence[Table],
) -> None:
    """Replace the marks in place. A mark's `index` selects its entry of `activations`, `layers` or `tables`."""
    edited = ir.from_proto(model)
    graph = edited.graph
    for node in graph:
        if node.domain == DOMAIN and node.op_type in (WEIGHT, BIAS):
            node.resize_inputs(0)  # it reads the activation only to get through the exporter
    passes.LiftConstantsToInitializersPass(size_limit=0)(edited)
    passes.RemoveUnusedNodesPass()(edited)
    suit_engine(edited, engine, [(each.scale, each.zero_point) for each in activations])
    for mark in [node for node in graph if node.domain == DOMAIN]:
        if mark.op_type == ACTIVATION:
            nodes = _activation_nodes(graph, mark, activations[index_of(mark)], engine)
        elif mark.op_type == EMBEDDING:
            nodes = _embedding_nodes(graph, mark, tables[index_of(mark)], engine)
        else:
            build = _weight_nodes if mark.op_type == WEIGHT else _bias_nodes
            nodes = build(graph, mark, layers[index_of(mark)], engine)
        ir.convenience.replace_nodes_and_values(graph, mark, [mark], nodes, mark.outputs, nodes[-1].outputs)
    if engine.float_bias:
        passes.IdentityEliminationPass()(edited)
    passes.RemoveUnusedNodesPass()(edited)
    passes.RemoveUnusedOpsetsPass()(edited)
    model.CopyFrom(ir.to_proto(edited))
    model.graph.ClearField("value_info")


def marked_rows(model: ModelProto) -> set[int]:
    """Return the indices of the activation quantizers that came through the exporter."""
    return {index_of(node) for node in ir.from_proto(model).graph if is_activation_mark(node)}


def _activation_nodes(graph: ir.Graph, mark: ir.Node, qparams: ActivationQParams, engine: Engine) -> list[ir.Node]:
    """Build the quantizer. A Relu or Clip before it goes, or moves to where the engine still fuses the layer."""
    result, (source, low, high) = mark.outputs[0].name, _fold_clamp(input_of(mark), qparams)
    clips_codes = engine.computes_on_codes and qparams.dtype.itemsize == 1
    if clips_codes or (low, high) == (qparams.qmin, qparams.qmax):
        return _quantizer(graph, source, qparams._replace(qmin=low, qmax=high), result)
    if not engine.rounds_results:
        return _quantizer(graph, input_of(mark), qparams, result)
    # Rounding on both sides of a clamp gives the same as rounding after it.
    first, clamp = _quantizer(graph, source, qparams, f"{result}/unclamped"), input_of(mark).producer()
    assert clamp is not None
    again = new_node(clamp.op_type, [first[-1].outputs[0], *clamp.inputs[1:]], f"{result}/clamped")
    return [*first, again, *_quantizer(graph, again.outputs[0], qparams, result)]


def _quantizer(graph: ir.Graph, source: ir.Value, qparams: ActivationQParams, result: str | None) -> list[ir.Node]:
    """Build a QuantizeLinear and a DequantizeLinear, with a Clip between them unless all codes are used."""
    scale = initializer(graph, f"{qparams.name}/scale", qparams.scale, np.float32)
    zero_point = initializer(graph, f"{qparams.name}/zero_point", qparams.zero_point, qparams.dtype)
    nodes, limits = (
        [new_node("QuantizeLinear", [source, scale, zero_point], f"{result}/codes")],
        (qparams.qmin, qparams.qmax),
    )
    if limits != (np.iinfo(qparams.dtype).min, np.iinfo(qparams.dtype).max):
        ends = [initializer(graph, f"{qparams.dtype}_code{each}", each, qparams.dtype) for each in limits]
        nodes.append(new_node("Clip", [nodes[0].outputs[0], *ends], f"{result}/clipped"))
    return [*nodes, new_node("DequantizeLinear", [nodes[-1].outputs[0], scale, zero_point], result)]


def _fold_clamp(source: ir.Value, qparams: ActivationQParams) -> tuple[ir.Value, int, int]:
    """Return the value to quantize and its lowest and highest code, skipping a Relu or Clip that makes `source`.

    Clamping the codes gives the same as clamping the values, and leaves the quantizer next to the layer.
    """
    clamp = source.producer()
    if clamp is not None and clamp.op_type in ("Relu", "Clip"):
        ends = [constant_input(clamp, 1, 0 if clamp.op_type == "Relu" else -np.inf), constant_input(clamp, 2, np.inf)]
        if all(end is not None for end in ends):
            codes = np.rint(np.array(ends, np.float32) * (1 / np.float32(qparams.scale))) + qparams.zero_point
            low, high = codes.clip(qparams.qmin, qparams.qmax).astype(int).tolist()
            return input_of(clamp), low, high
    return source, qparams.qmin, qparams.qmax


def _weight_nodes(graph: ir.Graph, mark: ir.Node, layer: Integers, engine: Engine) -> list[ir.Node]:
    assert layer.site.weights is not None
    name, result = f"{layer.site.name}:weight", mark.outputs[0].name
    dtype = ir.DataType.INT4.numpy() if layer.site.weights.format.bits <= 4 else np.int8
    codes, nodes = initializer(graph, name, layer.weight + engine.weight_zero_point, dtype), []
    if dtype != np.int8 and engine.unpacks_int4:
        nodes = [new_node("Cast", [codes], f"{result}/unpacked", to=ir.DataType.INT8.value)]
        codes, dtype = nodes[0].outputs[0], np.int8
    return [
        *nodes,
        _dequantizer(graph, name, codes, layer.weight_scale, dtype, layer.axis, result, engine.weight_zero_point),
    ]


def _bias_nodes(graph: ir.Graph, mark: ir.Node, layer: Integers, engine: Engine) -> list[ir.Node]:
    assert layer.bias is not None
    assert layer.bias_scale is not None
    name, result = f"{layer.site.name}:bias", mark.outputs[0].name
    if engine.float_bias:
        return [new_node("Identity", [initializer(graph, name, layer.bias * layer.bias_scale, np.float32)], result)]
    return [
        _dequantizer(graph, name, initializer(graph, name, layer.bias, np.int32), layer.bias_scale, np.int32, 0, result)
    ]


def _dequantizer(
    graph: ir.Graph, name: str, codes: ir.Value, scale: Tensor, dtype: Any, axis: int, result: str | None, zero: int = 0
) -> ir.Node:
    """The zero point is written even if it is 0, since some engines fail without it."""
    zero_point = initializer(graph, f"{name}/zero_point", np.full(scale.shape, zero), dtype)
    inputs = [codes, initializer(graph, f"{name}/scale", scale, np.float32), zero_point]
    return new_node("DequantizeLinear", inputs, result, **({"axis": axis} if scale.dim() else {}))


def _embedding_nodes(graph: ir.Graph, mark: ir.Node, table: Table, engine: Engine) -> list[ir.Node]:
    name, result = f"{table.path}:embedding", mark.outputs[0].name
    if not engine.has_int8_tables:
        levels = initializer(graph, name, table.codes * table.scales[:, None], np.float32)
        return [new_node("Gather", [levels, input_of(mark)], result)]
    codes, ids = initializer(graph, name, table.codes, np.int8), input_of(mark)
    if not engine.computes_on_codes:
        whole = _dequantizer(graph, name, codes, table.scales, np.int8, 0, f"{result}/table")
        return [whole, new_node("Gather", [whole.outputs[0], ids], result)]
    # onnxruntime would dequantize the whole table on every run.
    scales = initializer(graph, f"{name}/scale", table.scales[:, None], np.float32)
    nodes = [new_node("Gather", [x, ids], f"{result}/{part}") for part, x in {"scales": scales, "codes": codes}.items()]
    nodes.append(new_node("Cast", [nodes[1].outputs[0]], f"{result}/steps", to=ir.DataType.FLOAT.value))
    return [*nodes, new_node("Mul", [nodes[2].outputs[0], nodes[0].outputs[0]], result)]
