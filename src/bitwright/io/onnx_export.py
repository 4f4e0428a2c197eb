"""Run PyTorch's ONNX exporter, and name what it writes."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..graph.ops import OPS_BY_FUNCTION, Call
from .embedded import restore_parts

OPSET = 18
_MAX_BOUND = 4097  # a larger size would take too long to try


def to_onnx(model: nn.Module, examples: list[Tensor], axes: Sequence[Any] = ()) -> Any:
    """Return the ModelProto of a module that takes a list of tensors and gives one. `axes` has each one's free axes."""
    return to_onnx_with_bounds(model, examples, axes, OPSET)[0]


def to_onnx_with_bounds(
    model: nn.Module, examples: list[Tensor], axes: Sequence[Any], opset: int
) -> tuple[Any, list[int]]:
    """Also return the sizes just past the ranges for which the trace holds. There the model fails, or branches."""
    with _quiet():
        shapes = (list(axes),) if any(axes) else None
        program = torch.onnx.export(
            _Respelled(model), (examples,), verbose=False, opset_version=opset, dynamic_shapes=shapes
        )
        assert program is not None
        restore_parts(proto := program.model_proto)
    ranges = program.exported_program.range_constraints.values() if program.exported_program else ()
    past = [size for each in ranges for size in (each.lower - 1, each.upper + 1) if 1 < size <= _MAX_BOUND]
    return proto, sorted({int(size) for size in past if size == int(size)})


def cause_of(error: Exception) -> str:
    return str(error.__cause__ or error).strip().splitlines()[0]


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{index}" for index in range(count)]


def rename_ports(proto: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Name a model's inputs and outputs. An output with the name of an input, or of an earlier output, is that one."""
    import onnx_ir as ir
    from onnx_ir.passes import common as passes

    model = passes.OutputFixPass()(ir.from_proto(proto)).model
    graph, ports = model.graph, dict(zip(inputs, model.graph.inputs, strict=True))
    for index, name in enumerate(outputs):
        graph.outputs[index] = ports.setdefault(name, graph.outputs[index])
    inner = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    for value in (each for each in inner if each.name in ports):
        value.name = f"{value.name}/inner"
    for name, value in ports.items():
        value.name = name
        value.metadata_props.clear()
    passes.RemoveUnusedNodesPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)  # the exporter's stack traces hold this machine's paths
    proto.CopyFrom(ir.to_proto(model))


class _Respelled(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        with _Respelling():
            return self.model(tensors)


class _Respelling(TorchFunctionMode):
    """Replaces the calls that the exporter refuses or gets wrong."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = OPS_BY_FUNCTION.get(func)
        if func is F.adaptive_avg_pool2d and args[1:] in ((1,), ((1, 1),)) and not args[0].is_contiguous():
            return args[0].mean((-2, -1), keepdim=True)  # and no Gather that restores its strides, which QNN dies of
        if op is not None and op.name in ("dropout", "adaptive_max_pool"):
            given = Call(func, op, args, kwargs or {}).arguments()
            x, size = given["input"], given.get("output_size")
            if op.name == "dropout" and not given.get("train", given["training"]):
                return x  # and not a copy, which a later write would miss
            if func is F.adaptive_max_pool2d and len(args) < 3 and not given.get("return_indices"):
                sides = zip(x.shape[-2:], size if isinstance(size, tuple | list) else (size, size), strict=True)
                windows = [divmod(int(side), int(count or side)) for side, count in sides]
                if not any(rest for _, rest in windows):
                    return F.max_pool2d(x, [kernel for kernel, _ in windows])
        return func(*args, **(kwargs or {}))


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's remarks on its own workings, and on the marks, which it does not know."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def unname_free_axes(proto: Any) -> None:
    for value in (*proto.graph.input, *proto.graph.value_info, *proto.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            axis.ClearField("dim_param")
