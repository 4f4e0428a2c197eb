"""Normalize an ONNX file with ONNX's own tools, and list its nodes as a program.

From opset 7 on, the table takes each op's older forms as they are. The version converter would add nodes that the
user's file does not have, and errors could not name those.
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes import common as passes

from ...errors import ArgumentError, BitwrightWarning
from ...graph.signature import Port
from ...io.files import MIB, read_bytes
from ..operators import OPERATORS
from ..operators.pointwise import DTYPES
from ..program import CHOOSE, EMBEDDED, HIDDEN, Operation, Program
from ..sizes import SOURCES

MAX_BYTES = 2048 * MIB  # protobuf's own limit
MIN_OPSET = 7
_MAX_FOLDED = 1 << 28  # values in a constant that is made from sizes
_QUANTIZED = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
# What ONNX's tools raise on a damaged file.
_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError, LookupError)
_ERRORS += (TypeError, OSError)  # type: ignore[assignment]


def read_file(path: Path) -> onnx.ModelProto:
    try:
        file = onnx.load_model_from_string(read_bytes(path, MAX_BYTES))
        onnx.load_external_data_for_model(file, str(path.parent))
    except ArgumentError:
        raise
    except DecodeError as error:
        raise ArgumentError(f"{path} is not an ONNX file, or is cut short. Copy it again.") from error
    except _ERRORS as error:
        raise ArgumentError(
            f"Cannot read the weights of {path}: {error}. Put its whole data file beside it."
        ) from error
    if not file.graph.node or not file.graph.output:
        raise ArgumentError(f"{path} has no nodes or no outputs. Export the model again.")
    if file.ByteSize() >= MAX_BYTES:
        raise ArgumentError(f"{path} has over {MAX_BYTES // MIB} MiB of weights. Give the model as module:factory.")
    return file


def _is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def _is_known(node: onnx.NodeProto) -> bool:
    return _is_standard(node) and (node.op_type in OPERATORS or node.op_type in (*SOURCES, "Constant", "If"))


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and the names that its subgraphs use."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        own = _given(graph) | {name for each in graph.node for name in each.output}
        inner = [*(name for each in graph.node for name in _reads(each)), *(each.name for each in graph.output)]
        yield from (name for name in inner if name not in own)


def _given(graph: onnx.GraphProto) -> set[str]:
    return {each.name for each in graph.input} | {each.name for each in graph.initializer}


def _is_sorted(graph: onnx.GraphProto) -> bool:
    made = _given(graph)
    for node in graph.node:
        if not made.issuperset(_reads(node)):
            return False
        made.update(node.output)
    return True


def _version(file: onnx.ModelProto) -> int:
    return max((each.version for each in file.opset_import if each.domain in ("", "ai.onnx")), default=MIN_OPSET)


def _normalized(file: onnx.ModelProto) -> onnx.ModelProto:
    """Return a sorted copy of opset 7 or later with inferred shapes, in which no unknown op is left that has a body."""
    if _version(file) < MIN_OPSET:
        file = onnx.version_converter.convert_version(file, MIN_OPSET + 2)
    if file.functions:
        file = onnx.inliner.inline_local_functions(file)
    if not _is_sorted(file.graph):
        file = ir.to_proto(passes.TopologicalSortPass()(ir.from_proto(file)).model)
    file = _inferred(file)
    if unknown := {("", node.op_type) for node in file.graph.node if _is_standard(node) and not _is_known(node)}:
        with suppress(*_ERRORS):  # then they are refused by name
            bodies = onnx.inliner.inline_selected_functions(file, sorted(unknown), inline_schema_functions=True)
            file = _inferred(bodies)
    return file


def _inferred(file: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(file)
    for value in (*copy.graph.input, *copy.graph.output):
        for axis in (each for each in value.type.tensor_type.shape.dim if each.dim_value < 0):
            axis.Clear()
    with suppress(*_ERRORS):  # shapes only help to choose between forms
        return onnx.shape_inference.infer_shapes(copy)
    return copy


class Reader:
    """Makes the `program` of a file."""

    def __init__(self, file: onnx.ModelProto, path: Path) -> None:
        self.path, self.counts = path, Counter[str]()
        if any(node.op_type in _QUANTIZED for node in file.graph.node):
            raise ArgumentError(f"{path} is already quantized. Give the float model.")
        try:
            self._read(_normalized(file))
        except ArgumentError:
            raise
        except _ERRORS as error:
            raise ArgumentError(f"{path} is not a valid ONNX model: {str(error)[:300]}. Export it again.") from error

    def _read(self, file: onnx.ModelProto) -> None:
        self.file, self.version, graph = file, _version(file), file.graph
        stored = {each.name for each in graph.initializer}
        held = [*graph.initializer, *(each.t for node in graph.node for each in node.attribute)]
        self.is_half = any(each.data_type in _HALVES for each in held)  # then all of it is read as float32
        self.values = {each.name: each for each in (*graph.value_info, *graph.output, *graph.input)}
        inputs = [self._port(each) for each in graph.input if each.name not in stored]
        if not inputs:
            raise ArgumentError(f"{self.path} has no inputs. Export the model again.")
        self.program = program = Program(inputs, [each.name for each in graph.output])
        for name, value in self.values.items():
            kind = value.type.tensor_type
            program.ranks |= {name: len(kind.shape.dim)} if kind.HasField("shape") else {}
            program.shapes[name] = tuple(axis.dim_value for axis in kind.shape.dim)
            program.types |= {name: DTYPES[self._type(kind.elem_type)]} if kind.elem_type in DTYPES else {}
        self.nodes: dict[Operation, onnx.NodeProto] = {}
        self._add_graph(graph, {}, ())
        program.prune()
        known = {"", *program.constants, *(port.name for port in inputs)}
        for each in (*program.operations, Operation("", "", program.outputs, [], label="the outputs")):
            if missing := set(each.inputs) - known:
                raise ValueError(f"nothing makes {min(missing)!r}, which {each.label} reads")
            known.update(each.outputs)
        self._embed_unknown()

    def _type(self, number: int) -> int:
        return onnx.TensorProto.FLOAT if self.is_half and number in _HALVES else number

    def _port(self, value: onnx.ValueInfoProto) -> Port:
        kind = value.type.tensor_type
        if kind.elem_type not in DTYPES:
            raise ArgumentError(
                f"The input {value.name!r} of {self.path} is no tensor of a type that torch computes in."
            )
        shape = tuple(axis.dim_value if axis.HasField("dim_value") else None for axis in kind.shape.dim)
        shape = shape if shape[1:].count(0) != 2 else tuple(n or None for n in shape)  # some write 0 for a free side
        return Port(value.name, shape if kind.HasField("shape") else None, DTYPES[self._type(kind.elem_type)])

    def _keep(self, name: str, value: np.ndarray) -> None:
        is_half = self.is_half and value.dtype.name in ("float16", "bfloat16")
        self.program.constants[name] = value.astype(np.float32) if is_half else value

    def _add_graph(self, graph: onnx.GraphProto, names: dict[str, str], when: tuple[tuple[str, bool], ...]) -> None:
        """`names` maps the file's names to the program's, which differ inside an If."""
        for tensor in graph.initializer:
            self._keep(names.get(tensor.name, tensor.name), onnx.numpy_helper.to_array(tensor))
        for node in graph.node:
            inputs, outputs = ([names.get(name, name) for name in each] for each in (node.input, node.output))
            label = f"{node.name or max(node.output, key=bool)!r} ({node.op_type})"
            each = Operation(node.op_type, self._module_name(node), inputs, outputs, {}, label, when)
            if node.op_type == "If" and _is_standard(node):
                self._add_branches(node, each, names)
            elif not self._fold(node, each):
                if _is_known(node):
                    self._translate(node, each)
                else:
                    each.op, each.inputs = EMBEDDED, [names.get(name, name) for name in _reads(node)]
                self.nodes[each] = node
                self.program.operations.append(each)

    def _module_name(self, node: onnx.NodeProto) -> str:
        """Name a module as version 0.1 did. `--output` takes these names, and an export's derive from them."""
        name = f"{node.domain}/{node.name.replace('.', '/') or node.op_type}".lstrip("/")
        self.counts[name] += 1
        return name if self.counts[name] == 1 else f"{name}_{self.counts[name] - 1}"

    def _fold(self, node: onnx.NodeProto, each: Operation) -> bool:
        """Compute a node whose inputs are all constants, with ONNX's reference runtime."""
        constants = self.program.constants
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            self._keep(each.outputs[0], onnx.numpy_helper.to_array(node.attribute[0].t))
            return True
        is_fixed = _is_standard(node) and not _subgraphs(node) and not node.op_type.startswith(_RANDOM)
        if not is_fixed or not all(name in constants for name in each.inputs if name):
            return False
        sizes = constants[each.inputs[-1]] if node.op_type in ("ConstantOfShape", "Expand", "Tile") else np.ones(1)
        if np.prod(sizes, dtype=float) > _MAX_FOLDED:
            raise ArgumentError(f"The node {each.label} makes over {_MAX_FOLDED:,} values. Export a smaller model.")
        feed = {own: constants[name] for own, name in zip(node.input, each.inputs, strict=True) if name}
        given, made = [[onnx.ValueInfoProto(name=name) for name in names] for names in (feed, node.output)]
        try:
            runtime = ReferenceEvaluator(
                onnx.helper.make_graph([node], "folded", given, made), opsets={"": self.version}
            )
            with np.errstate(all="ignore"):
                results = runtime.run(None, feed)
        except (*_ERRORS, AssertionError, AttributeError):  # then the table runs it
            return False
        for name, value in zip(each.outputs, results, strict=True):
            self._keep(name, np.asarray(value))
        return True

    def _add_branches(self, node: onnx.NodeProto, each: Operation, names: dict[str, str]) -> None:
        (condition,), operations = each.inputs, self.program.operations
        fixed, results = self.program.constants.get(condition), {name: list[str]() for name in each.outputs}
        for attribute in node.attribute:
            graph, holds = attribute.g, attribute.name == "then_branch"
            if fixed is not None and bool(fixed) != holds:
                continue
            own = [*(tensor.name for tensor in graph.initializer), *(name for n in graph.node for name in n.output)]
            inner = names | {name: f"{name}{HIDDEN}{each.module}{holds}" for name in own if name}
            when = (*each.when, *[(condition, holds)] * (fixed is None))
            self._add_graph(graph, inner, when)
            for name, value in zip(each.outputs, graph.output, strict=True):
                results[name].append(name if fixed is not None else f"{name}{HIDDEN}{holds}")
                source = [inner.get(value.name, value.name)]
                operations.append(Operation("Identity", each.module, source, results[name][-1:], {}, each.label, when))
                self.nodes[operations[-1]] = node
        for name, both in results.items() if fixed is None else ():
            operations.append(Operation(CHOOSE, each.module, both, [name], {}, each.label, each.when))
            self.nodes[operations[-1]] = node

    def _translate(self, node: onnx.NodeProto, each: Operation) -> None:
        """Take the attributes, and spell out the meaning that an op had in an older opset."""
        each.attributes = attributes = {a.name: _plain(onnx.helper.get_attribute_value(a)) for a in node.attribute}
        if each.op in ("Softmax", "LogSoftmax", "Hardmax") and self.version < 13:
            each.attributes = {"axis": 1, "flattens": True} | attributes
        elif each.op == "Resize" and self.version < 11:
            each.op = "Upsample"
        elif each.op == "Resize" and self.file.producer_name == "pytorch":
            attributes["aligns_last_pixel"] = True
        elif each.op == "Cast":
            attributes["to"] = self._type(attributes["to"])
        elif each.op == "ConstantOfShape" and "value" in attributes and self.is_half:
            value = attributes["value"]
            attributes["value"] = value.astype(np.float32) if value.dtype.name.endswith("float16") else value

    def _embed_unknown(self) -> None:
        """Leave post-processing that the table lacks to onnxruntime, with all that follows it. Refuse other ops."""
        program = self.program
        if not (unknown := [each for each in program.operations if each.op == EMBEDDED]):
            return
        inner, after_layers, part = program.before_layers(), program.after_layers(), set[str]()
        for each in program.operations:
            if each.op == EMBEDDED or not part.isdisjoint(each.reads):
                part.update(filter(None, each.outputs))
        tail = [each for each in program.operations if not part.isdisjoint(each.outputs)]
        nodes = [node for node in self.file.graph.node if not part.isdisjoint(node.output)]
        read = dict.fromkeys(name for node in nodes for name in _reads(node) if name not in part)
        inputs = [name for name in read if name not in program.constants]
        outputs = [name for name in program.outputs if name in part]
        refused = [each for each in unknown if not _is_standard(self.nodes[each]) or inner.intersection(each.outputs)]
        if (
            refused
            or self.is_half
            or after_layers.isdisjoint(inputs)
            or not program.types.keys() >= {*inputs, *outputs}
        ):
            kinds = {self.nodes[each].op_type: each.label for each in reversed(refused or unknown)}
            raise ArgumentError(
                f"{self.path} has operators that cannot be read: {', '.join(reversed(kinds.values()))}. Export the "
                "model without them, cut it with onnx.utils.extract_model, or give it as module:factory."
            )
        weights = [onnx.numpy_helper.from_array(program.constants[name], name) for name in read if name not in inputs]
        given, made = [[self.values[name] for name in names] for names in (inputs, outputs)]
        model = onnx.helper.make_model(
            onnx.helper.make_graph(nodes, "post-processing", given, made, weights),
            opset_imports=[onnx.helper.make_opsetid("", self.version)],
            ir_version=max(self.file.ir_version, 4),
        )
        types = {
            f"{kind}_types": [program.types[name] for name in names]
            for kind, names in (("input", inputs), ("output", outputs))
        }
        arguments = {"part": model.SerializeToString(), **types}
        program.operations = [each for each in program.operations if each not in tail]
        program.operations.append(Operation(EMBEDDED, unknown[0].module, inputs, outputs, arguments, unknown[0].label))
        program.prune()
        if any(node.op_type in ("MatMul", "Gemm", "Conv") for n in nodes for g in _subgraphs(n) for node in g.node):
            message = f"The layers inside {unknown[0].label} stay float, and fine-tuning does not reach them."
            warnings.warn(message, BitwrightWarning, stacklevel=1)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value
