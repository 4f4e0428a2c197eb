"""Brings an ONNX file down to what onnx2torch reads. ONNX's own version converter has no such step for most ops."""

from typing import Any

NEWEST_READ = 17
_OWN_DOMAINS = ("", "ai.onnx")


def make_readable(onnx: Any, file: Any) -> None:
    """In place. Raises ValueError for what has no older form."""
    graph = file.graph
    _resolve_aliases(graph)
    for node in graph.node:
        if node.op_type == "Reshape":
            _drop(node, "allowzero")  # which matters only for empty tensors
    for opset in file.opset_import:
        if opset.domain in _OWN_DOMAINS and opset.version > NEWEST_READ:
            constants = constants_of(graph)
            for node in graph.node:
                if node.domain in _OWN_DOMAINS:
                    _lower(onnx, node, opset.version, constants)
            opset.version = NEWEST_READ


def constants_of(graph: Any) -> dict[str, Any]:
    constants = {each.name: each for each in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
    return constants


def _resolve_aliases(graph: Any) -> None:
    """Exporters store equal weights once, and name the others through Identity. Each layer gets its own again."""
    stored = {each.name: each for each in graph.initializer}
    for node in list(graph.node):
        if node.op_type == "Identity" and node.input[0] in stored:
            twin = stored[node.output[0]] = graph.initializer.add()
            twin.CopyFrom(stored[node.input[0]])
            twin.name = node.output[0]
            graph.node.remove(node)


def _lower(onnx: Any, node: Any, version: int, constants: dict[str, Any]) -> None:
    """Later opsets mostly add types, and options whose defaults keep the old meaning."""
    try:
        new, old = (onnx.defs.get_schema(node.op_type, each) for each in (version, NEWEST_READ))
    except onnx.defs.SchemaError as error:
        raise ValueError(f"it uses {node.op_type}, which opset {NEWEST_READ} lacks") from error
    if node.op_type.startswith("Reduce") and "axes" in old.attributes and node.input[1:] and node.input[1] in constants:
        axes = onnx.numpy_helper.to_array(constants[node.input.pop()]).tolist()
        if axes:
            node.attribute.append(onnx.helper.make_attribute("axes", axes))
            _drop(node, "noop_with_empty_axes")
    if node.op_type == "Split":
        _drop(node, "num_outputs")  # it has as many
    for attribute in [each for each in node.attribute if each.name not in old.attributes]:
        value, default = onnx.helper.get_attribute_value(attribute), new.attributes[attribute.name].default_value
        is_default = default.name and value == onnx.helper.get_attribute_value(default)
        if not (is_default or (attribute.name == "dilations" and set(value) == {1})):
            raise ValueError(f"its {node.op_type} sets {attribute.name}, which opset {NEWEST_READ} lacks")
        node.attribute.remove(attribute)
    if any(node.input[old.max_input :]):
        raise ValueError(f"its {node.op_type} has an input that opset {NEWEST_READ} lacks")


def _drop(node: Any, name: str) -> None:
    for attribute in [each for each in node.attribute if each.name == name]:
        node.attribute.remove(attribute)
