"""A part of an ONNX file inside a torch model. onnxruntime runs it, and an ONNX export gets its nodes back."""

import base64
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..graph.nodes import Node

_DOMAIN, _MARK = "bitwright.embedded", "Part"


def session_of(model: bytes, optimizes: bool = True) -> Any:
    """Return a quiet onnxruntime session on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


_kept_session = lru_cache(4)(session_of)


def run_in_onnxruntime(part: bytes, types: tuple[torch.dtype, ...], *inputs: Tensor) -> list[Tensor]:
    """Run a serialized model, whose outputs have these types. To a trace this is one call, and it has no gradient."""
    if torch.compiler.is_exporting():
        mark: dict[str, Any] = {"part": base64.b64encode(part).decode()}
        name, shapes = f"{_DOMAIN}::{_MARK}", [[1]] * len(types)
        return list(torch.onnx.ops.symbolic_multi_out(name, inputs, mark, dtypes=types, shapes=shapes, version=1))
    if has_torch_function(inputs):
        return handle_torch_function(run_in_onnxruntime, inputs, part, types, *inputs)
    session = _kept_session(part)
    feed = {port.name: x.detach().cpu().numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    try:
        return [torch.from_numpy(y).to(inputs[0].device) for y in session.run(None, feed)]
    except Exception as error:  # onnxruntime's errors have no common base
        raise RuntimeError(str(error)) from error


def is_embedded(node: Node | None) -> bool:
    return node is not None and node.name == run_in_onnxruntime.__name__


def restore_parts(model: Any) -> None:
    """Replace the marks that an export has left in a ModelProto with their parts' nodes."""
    import onnx

    graph, nodes = model.graph, []
    if not any(node.domain == _DOMAIN for node in graph.node):
        return
    version = next(each.version for each in model.opset_import if not each.domain)
    for node in graph.node:
        if node.domain != _DOMAIN:
            nodes.append(node)
            continue
        part = onnx.load_from_string(base64.b64decode(node.attribute[0].s))
        part = onnx.compose.add_prefix(onnx.version_converter.convert_version(part, version), f"{node.output[0]}/")
        before = zip(node.input, (each.name for each in part.graph.input), strict=True)
        after = zip((each.name for each in part.graph.output), node.output, strict=True)
        nodes += [onnx.helper.make_node("Identity", [a], [b]) for a, b in before] + list(part.graph.node)
        nodes += [onnx.helper.make_node("Identity", [a], [b]) for a, b in after]
        graph.initializer.extend(part.graph.initializer)
        model.opset_import.extend(each for each in part.opset_import if each.domain)
        made = dict(zip(node.output, part.graph.output, strict=True))
        for output in (each for each in graph.output if each.name in made):
            output.type.CopyFrom(made[output.name].type)
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    model.opset_import.remove(next(each for each in model.opset_import if each.domain == _DOMAIN))
