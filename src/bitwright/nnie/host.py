"""What follows the chip's part of a model, as an ONNX file from the chip's outputs to the model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError, require
from ..graph.inputs import Inputs, tensors_in
from ..graph.nodes import Graph, Value
from ..graph.replay import LoggedCall, calls_for, on_cpu, replay
from ..graph.signature import signature_of
from ..graph.trace import MODEL_ERRORS, trace
from ..io.embedded import session_of
from ..io.onnx_export import cause_of, numbered, rename_ports, to_onnx
from ..runtime.batches import split_batch, varied
from ..torch_internals import tree_map_only

MARK = "bitwright host part, format 1"  # the file's doc_string
_MAX_ERROR = {torch.float16: 0.05, torch.bfloat16: 0.1}
_MAX_FLOAT_ERROR = 0.01  # room for TF32 in the model
# After these, the calls that the model makes depend on the data.
_BRANCHING = {"item", "bool", "int", "float", "index", "tolist", "numpy", "array", "equal", "allclose", "nonzero"}
_BRANCHING |= {"argwhere", "masked_select", "unique", "unique_consecutive", "nms"}


class NoHostFile(Exception):
    """The host's part cannot be written. The text gives the cause."""


@dataclass(frozen=True)
class HostPart:
    file: bytes
    inputs: list[str]
    outputs: list[str]
    error: float  # of the file against the model, relative


class _Replaying(nn.Module):
    def __init__(self, calls: list[LoggedCall], inputs: list[Value], returned: Sequence[Any]) -> None:
        super().__init__()
        self.run = lambda tensors: replay(calls, dict(zip(inputs, tensors, strict=True)))
        self.pick = lambda made: [on_cpu(x).clone() if value is None else made[value] for value, x in returned]

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.pick(self.run(tensors))


def host_part(model: nn.Module, example: Inputs, graph: Graph, made: Mapping[str, Value]) -> HostPart | None:
    """Return the verified file, or None if the chip's outputs `made` are all that the model computes."""
    if all(value is None or value.producer is None or value in made.values() for value, _ in graph.returned):
        return None
    try:
        for module in ("onnx", "onnx_ir", "onnxscript", "onnxruntime"):
            require(module, "onnx")
        places = {name: _made(graph).index(value) for name, value in made.items()}
        _check_calls(graph, list(made.values()))
        first = split_batch(example, 1)[0]
        graph = graph if tensors_in(first)[0].shape == tensors_in(example)[0].shape else _like(graph, model, first)
        return _written(model, first, graph, places)
    except ArgumentError as error:
        raise NoHostFile(str(error).splitlines()[0].rstrip(".")) from error


def _made(graph: Graph) -> list[Value]:
    return [value for call in graph.log for value in call.outputs]


def _like(graph: Graph, model: nn.Module, inputs: Inputs) -> Graph:
    """Trace other inputs, on which the model must make the same calls."""
    other = trace(model, inputs, keep_values=True)
    if [call.function for call in other.log] != [call.function for call in graph.log]:
        raise NoHostFile("the calls that the model makes depend on its inputs")
    return other


def _check_calls(graph: Graph, chip: list[Value]) -> None:
    on_chip = set(calls_for(graph.log, chip, ()))
    calls = calls_for(graph.log, filter(None, (value for value, _ in graph.returned)), chip)
    if again := [call.node for call in calls if call in on_chip and call.node.op.weighted]:
        raise NoHostFile(f"it also needs the result of {again[-1]}, which the chip keeps to itself")
    for call in (each for each in graph.log if each not in on_chip):
        by_mask = call.node.name == "getitem" and any(each.dtype == torch.bool for each in call.inputs)
        if by_mask or (call.node.kind == "other" and call.node.name in _BRANCHING):
            raise NoHostFile(f"from {call.node} on, the calls depend on the data")


def _written(model: nn.Module, example: Inputs, graph: Graph, places: dict[str, int]) -> HostPart:
    chip = [_made(graph)[place] for place in places.values()]
    calls = calls_for(graph.log, filter(None, (value for value, _ in graph.returned)), chip)
    read = {value for call in calls for value in call.inputs} | {value for value, _ in graph.returned}
    own = [index for index, value in enumerate(graph.inputs) if value in read]

    def feed(each: Graph, inputs: Inputs) -> list[Tensor]:
        samples = [_made(each)[place].sample for place in places.values()]
        return [on_cpu(x).contiguous() for x in (*samples, *(tensors_in(inputs)[index] for index in own))]

    try:
        module = _Replaying(calls, chip + [graph.inputs[index] for index in own], graph.returned)
        proto = to_onnx(module, feed(graph, example))
    except (torch.onnx.OnnxExporterError, *MODEL_ERRORS) as error:
        raise NoHostFile(f"PyTorch cannot export it: {cause_of(error)[:200].rstrip('.')}") from error
    inputs, outputs = _names(model, graph, places, own)
    rename_ports(proto, inputs, outputs)
    proto.doc_string, other = MARK, tree_map_only(Tensor, varied, example)
    file, cases = proto.SerializeToString(), [(graph, example), (_like(graph, model, other), other)]
    errors = [_error(file, dict(zip(inputs, feed(each, given), strict=True)), each) for each, given in cases]
    return HostPart(file, inputs, outputs, max(errors))


def _names(model: nn.Module, graph: Graph, places: dict[str, int], own: list[int]) -> tuple[list[str], list[str]]:
    """Return the names of the file's inputs and outputs. An input and an output share one only if they are one."""
    signature, values = signature_of(model), _made(graph)
    given = [port.name for port in signature.inputs] if signature else numbered("input", len(graph.inputs))
    taken = {name: values[place] for name, place in places.items()}
    for index in own:
        taken[_unused(given[index], taken, graph.inputs[index])] = graph.inputs[index]
    inputs, outputs = list(taken), []
    names = signature.outputs if signature else numbered("output", len(graph.returned))
    for name, (value, _) in zip(names, graph.returned, strict=True):
        outputs.append(_unused(name, taken, value))
    return inputs, outputs


def _unused(name: str, taken: Mapping[str, Value], value: Value | None) -> str:
    return name if name not in taken or taken[name] is value else _unused(f"{name}_host", taken, value)


def _error(file: bytes, feed: dict[str, Tensor], graph: Graph) -> float:
    try:
        results = session_of(file).run(None, {name: x.numpy() for name, x in feed.items()})
    except Exception as cause:  # onnxruntime's errors have no common base
        raise NoHostFile(f"onnxruntime cannot run it: {str(cause)[:200].rstrip('.')}") from cause
    worst = 0.0
    for index, (result, (_, expected)) in enumerate(zip(results, graph.returned, strict=True)):
        a, b = torch.as_tensor(result).double(), expected.double()
        if a.shape != b.shape:
            error = float("inf")
        elif expected.is_floating_point():
            error = float((a - b).where(b.isfinite(), 0).norm() / b.nan_to_num(0, 0, 0).norm().clamp(min=1e-4))
        else:  # classes may differ where two scores tie
            error = float((a != b).sum() / max(b.numel(), 1))
        if not error <= _MAX_ERROR.get(expected.dtype, _MAX_FLOAT_ERROR):
            raise NoHostFile(f"in onnxruntime, its output {index} differs from the model's")
        worst = max(worst, error)
    return worst
