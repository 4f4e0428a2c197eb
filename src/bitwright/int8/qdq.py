"""Turns the marks in an ONNX graph into QuantizeLinear and DequantizeLinear, placed so that engines can fuse them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor

from .marks import ACTIVATION, DOMAIN, WEIGHT, Integers

_LAYERS = ("Conv", "ConvTranspose", "Gemm")


class Grid(NamedTuple):
    """One activation's quantizer."""

    name: str
    scale: float
    zero_point: int
    top: int  # the highest code


def write_qdq(model: ModelProto, grids: Sequence[Grid], layers: Sequence[Integers]) -> None:
    graph = _Graph(model)
    for step in (graph.detach_weights, graph.fold_pads, graph.merge_marks):
        step()
        graph.prune()
    graph.expand(grids, layers)
    graph.prune()
    kept = [each for each in model.opset_import if each.domain != DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(kept)


def marked_rows(model: ModelProto) -> set[int]:
    """The activations' quantizers that came through the exporter."""
    return {_attribute(node, "index") for node in model.graph.node if _is_mark(node, ACTIVATION)}


def _is_mark(node: NodeProto | None, kind: str) -> bool:
    return node is not None and node.domain == DOMAIN and node.op_type == kind


def _attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _reads(node: NodeProto) -> list[str]:
    """The branches of an If read the outer graph's tensors too."""
    inner = [name for each in node.attribute for child in each.g.node for name in _reads(child)]
    return [*node.input, *inner]


class _Graph:
    def __init__(self, model: ModelProto) -> None:
        self.graph, self.nodes = model.graph, list(model.graph.node)
        self.constants = {each.name: each for each in self.graph.initializer}
        for node in self.nodes:
            if node.op_type == "Constant" and (value := _attribute(node, "value")) is not None:
                value.name = node.output[0]
                self.constants[value.name] = value
        self.nodes = [node for node in self.nodes if node.output[0] not in self.constants]
        self.outputs = {each.name for each in self.graph.output}
        self.prune()

    def prune(self) -> None:
        """Drop what no output needs, and note who makes and who reads each tensor."""
        needed, kept = set(self.outputs), []
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                for name in _reads(node):
                    needed.add(name)
                    self.readers[name].append(node)
        self.nodes, self.needed = kept[::-1], needed
        self.makers = {name: node for node in self.nodes for name in node.output}

    def _constant(self, node: NodeProto, position: int, default: Any) -> Any:
        """None if it is computed."""
        if position >= len(node.input) or not node.input[position]:
            return default
        found = self.constants.get(node.input[position])
        return None if found is None else numpy_helper.to_array(found)

    def detach_weights(self) -> None:
        for node in self.nodes:
            if node.domain == DOMAIN and node.op_type != ACTIVATION:
                del node.input[:]

    def fold_pads(self) -> None:
        """Zero padding before a convolution's quantizer becomes the convolution's own."""
        for mark in self.nodes:
            pad = self.makers.get(mark.input[0]) if _is_mark(mark, ACTIVATION) else None
            if pad is None or pad.op_type != "Pad" or _attribute(pad, "mode", b"constant") != b"constant":
                continue
            sides, layers = self._constant(pad, 1, None), self.readers[mark.output[0]]
            if sides is None or len(pad.input) > 3 or self._constant(pad, 2, 0) != 0 or sides.min() < 0:
                continue
            sides = sides.reshape(2, -1)
            explicit = all(each.op_type == "Conv" and _attribute(each, "pads") for each in layers)
            if explicit and not sides[:, :2].any() and mark.output[0] not in self.outputs:
                mark.input[0] = pad.input[0]
                for layer in layers:
                    pads = next(each for each in layer.attribute if each.name == "pads")
                    pads.ints[:] = (sides[:, 2:].flatten() + pads.ints).tolist()

    def merge_marks(self) -> None:
        """A layer is fused only if its result has one quantizer."""
        first: dict[tuple[str, int], str] = {}
        for mark in self.nodes:
            if _is_mark(mark, ACTIVATION):
                name = first.setdefault((mark.input[0], _attribute(mark, "index")), mark.output[0])
                for reader in self.readers[mark.output[0]]:
                    reader.input[:] = [name if each == mark.output[0] else each for each in reader.input]

    def expand(self, grids: Sequence[Grid], layers: Sequence[Integers]) -> None:
        nodes = []
        for node in self.nodes:
            is_float_layer = node.op_type in _LAYERS and node.input[1] in self.constants
            if is_float_layer and _is_mark(self.makers.get(node.input[0]), ACTIVATION):
                # onnxruntime would quantize a float layer that lies between quantizers. A sum of one term hides that.
                nodes += [_node("Sum", [node.input[0]], f"{node.output[0]}/input"), node]
                node.input[0] = nodes[-2].output[0]
            elif node.domain != DOMAIN:
                nodes.append(node)
            elif node.op_type == ACTIVATION:
                nodes += self._activation(node, grids[_attribute(node, "index")])
            else:
                nodes.append(self._stored(node, layers[_attribute(node, "index")]))
        self.nodes = nodes
        self.prune()
        self._write()

    def _add(self, name: str, values: Any, dtype: Any) -> str:
        values = values.cpu().numpy() if isinstance(values, Tensor) else values
        self.constants[name] = numpy_helper.from_array(np.asarray(values, dtype), name)
        return name

    def _activation(self, mark: NodeProto, grid: Grid) -> list[NodeProto]:
        source, result, low, high = mark.input[0], mark.output[0], 0, grid.top
        # Clamping the codes gives the same as clamping the values, and leaves the quantizer next to the layer.
        clamp = self.makers.get(source)
        if clamp is not None and clamp.op_type in ("Relu", "Clip"):
            ends = (
                [0, np.inf]
                if clamp.op_type == "Relu"
                else [self._constant(clamp, 1, -np.inf), self._constant(clamp, 2, np.inf)]
            )
            if all(end is not None for end in ends):
                codes = np.rint(np.array(ends, np.float32) * (1 / np.float32(grid.scale))) + grid.zero_point
                source, (low, high) = clamp.input[0], codes.clip(0, grid.top).astype(int).tolist()
        numbers = [
            self._add(f"{grid.name}/scale", grid.scale, np.float32),
            self._add(f"{grid.name}/zero_point", grid.zero_point, np.uint8),
        ]
        nodes = [_node("QuantizeLinear", [source, *numbers], f"{result}/codes")]
        if (low, high) != (0, 255):
            limits = [self._add(f"code{each}", each, np.uint8) for each in (low, high)]
            nodes.append(_node("Clip", [nodes[0].output[0], *limits], f"{result}/clipped"))
        return [*nodes, _node("DequantizeLinear", [nodes[-1].output[0], *numbers], result)]

    def _stored(self, mark: NodeProto, layer: Integers) -> NodeProto:
        is_weight = mark.op_type == WEIGHT
        codes, scale = (layer.weight, layer.weight_scale) if is_weight else (layer.bias, layer.bias_scale)
        assert scale is not None
        name, dtype = f"{layer.site.name}:{mark.op_type.lower()}", np.int8 if is_weight else np.int32
        inputs = [self._add(name, codes, dtype), self._add(f"{name}/scale", scale, np.float32)]
        if is_weight:
            inputs.append(self._add(f"{name}/zero_point", np.zeros(scale.shape), dtype))
        return _node("DequantizeLinear", inputs, mark.output[0], **({"axis": 0} if scale.dim() else {}))

    def _write(self) -> None:
        """Without the exporter's notes, which hold stack traces and so the paths of this machine."""
        graph = self.graph
        for each in (*self.nodes, *self.constants.values(), *graph.input, *graph.output, graph):
            each.ClearField("metadata_props")
            each.ClearField("doc_string")
        for field in ("node", "initializer", "value_info"):
            graph.ClearField(field)
        graph.node.extend(self.nodes)
        graph.initializer.extend(each for name, each in self.constants.items() if name in self.needed)


def _node(op: str, inputs: list[str], output: str, **attributes: Any) -> NodeProto:
    return helper.make_node(op, inputs, [output], f"{output}/{op}", **attributes)
