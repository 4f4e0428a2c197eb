"""Lets a model that onnx2torch made from an ONNX file be exported again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch import nn

# onnx2torch writes some ops back whole, which keeps shapes dynamic but drops the marks inside. These need their marks.
_ROUNDING = {"GlobalAveragePool", "Max", "Mean", "Min", "PRelu", "ReduceSum", "Sum"}


def is_converted(model: nn.Module) -> bool:
    return any(type(each).__module__.startswith("onnx2torch") for each in model.modules())


@contextmanager
def exporting_converted(opset: int) -> Iterator[None]:
    from onnx2torch.utils import common
    from onnx2torch.utils.custom_export_to_onnx import DefaultExportToOnnx

    whole = DefaultExportToOnnx.export

    def export(forward: Callable[[], Any], op_type: str, *arguments: Any) -> Any:
        return forward() if op_type in _ROUNDING else whole(forward, op_type, *arguments)

    # It asks for the opset in a place where PyTorch no longer keeps it.
    settings = SimpleNamespace(GLOBALS=SimpleNamespace(export_onnx_opset_version=opset))
    with patch.object(common, "symbolic_helper", settings), patch.object(DefaultExportToOnnx, "export", export):
        yield
