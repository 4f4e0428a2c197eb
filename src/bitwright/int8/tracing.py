"""Call PyTorch's ONNX exporter."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ..errors import ExportError
from ..graph.trace import tensors_in
from ..torch_internals import tree_map_only

OPSET = 18
# onnx2torch writes some ops back whole, which keeps shapes dynamic but drops the marks inside. These need their marks.
_ROUNDING = {"GlobalAveragePool", "Max", "Mean", "Min", "PRelu", "ReduceSum", "Sum"}


class _Flat(nn.Module):
    """Takes and gives only tensors, whatever the model does."""

    def __init__(self, model: nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.fill = lambda tensors: tree_map_only(Tensor, lambda _: next(tensors), arguments)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors_in(self.model(*self.fill(iter(tensors))))


def _is_batched(x: Tensor, tensors: list[Tensor]) -> bool:
    """Return whether x has the batch axis: the first input's first, and that of every other that is as long."""
    return x.dim() > 0 and x.shape[:1] == tensors[0].shape[:1]


def with_batch(tensors: list[Tensor], count: int) -> list[Tensor]:
    return [torch.cat([x[:1]] * count) if _is_batched(x, tensors) else x.clone() for x in tensors]


def traced(model: nn.Module, arguments: tuple[Any, ...], outputs: int, dynamic_batch: bool) -> Any:
    """Return the ONNX model, with its marks."""
    tensors = tensors_in(arguments)
    # The tracer takes a length of 1 for fixed.
    examples = with_batch(tensors, 2) if dynamic_batch else [x.clone() for x in tensors]
    axes = [{0: "batch"} if dynamic_batch and _is_batched(x, tensors) else None for x in tensors]
    names = {"input_names": _names("input", len(tensors)), "output_names": _names("output", outputs)}
    # A model that was converted from ONNX keeps its shapes in tensors, which only the older exporter can read.
    export = _by_torchscript if _is_from_onnx2torch(model) else _by_export
    try:
        with _quiet():
            proto = export(_Flat(model, arguments), examples, axes, names)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        cure = "If the model takes only one batch size, pass dynamic_batch=False. " if dynamic_batch else ""
        raise ExportError(
            f"PyTorch cannot export this model to ONNX, so nothing was written: {cause}\n"
            f"{cure}If it branches on its data, export the part before that."
        ) from error
    if dynamic_batch and not proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise ExportError("The model fixes its batch size, so nothing was written. Pass dynamic_batch=False.")
    return proto


def _by_export(model: nn.Module, examples: list[Tensor], axes: list[Any], names: dict[str, Any]) -> Any:
    shapes = (axes,) if any(axes) else None
    program = torch.onnx.export(model, (examples,), verbose=False, opset_version=OPSET, dynamic_shapes=shapes, **names)
    assert program is not None
    return program.model_proto


def _by_torchscript(model: nn.Module, examples: list[Tensor], axes: list[Any], names: dict[str, Any]) -> Any:
    import onnx

    file: Any = io.BytesIO()
    dynamic = {name: own for name, own in zip(names["input_names"], axes, strict=True) if own}
    with _exporting_onnx2torch():
        torch.onnx.export(model, (examples,), file, dynamo=False, opset_version=OPSET, dynamic_axes=dynamic, **names)
    return onnx.load_from_string(file.getvalue())


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{index}" for index in range(count)]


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


def _is_from_onnx2torch(model: nn.Module) -> bool:
    return any(type(each).__module__.startswith("onnx2torch") for each in model.modules())


@contextmanager
def _exporting_onnx2torch() -> Iterator[None]:
    """Let a model that onnx2torch made from an ONNX file be exported again."""
    from onnx2torch.utils import common
    from onnx2torch.utils.custom_export_to_onnx import DefaultExportToOnnx

    whole = DefaultExportToOnnx.export

    def export(forward: Callable[[], Any], op_type: str, *arguments: Any) -> Any:
        return forward() if op_type in _ROUNDING else whole(forward, op_type, *arguments)

    # It asks for the opset in a place where PyTorch no longer keeps it.
    settings = SimpleNamespace(GLOBALS=SimpleNamespace(export_onnx_opset_version=OPSET))
    with patch.object(common, "symbolic_helper", settings), patch.object(DefaultExportToOnnx, "export", export):
        yield
