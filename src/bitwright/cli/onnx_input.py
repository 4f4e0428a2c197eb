"""Turns an ONNX file into a torch model, through onnx2torch."""

from pathlib import Path
from typing import Any

import torch
from google.protobuf.message import DecodeError
from torch import nn

from ..capture.record import tensors_in
from ..errors import ArgumentError
from ..extras import require
from ..files import MIB, read_bytes
from .onnx_opsets import constants_of, make_readable
from .source import Source

MOST_BYTES = 2048 * MIB  # protobuf's own limit


def from_onnx(path: Path, size: tuple[int, int] | None) -> Source:
    """`size` serves where the file leaves its own open."""
    onnx = require("onnx", "onnx")
    try:
        file = onnx.load_model_from_string(read_bytes(path, MOST_BYTES))
        onnx.load_external_data_for_model(file, str(path.parent))
        stored = {each.name for each in file.graph.initializer}
        inputs = [each for each in file.graph.input if each.name not in stored]
        shapes = [[axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in inputs]
        if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][1] not in (1, 3):
            raise ValueError(f"its inputs are {shapes}, not one (N, 1 or 3, H, W) image")
        if any(node.op_type == "DequantizeLinear" for node in file.graph.node):
            raise ArgumentError(f"{path} is already quantized. Give the float model.")
        make_readable(onnx, file)
        model = _converted(file)
    except (
        DecodeError,
        onnx.checker.ValidationError,
        NotImplementedError,
        RuntimeError,
        ValueError,
        KeyError,
    ) as error:
        if isinstance(error, ArgumentError):
            raise
        raise ArgumentError(
            f"Cannot load {path}: {error}. Give the model as module:factory, or export it again at opset 17 "
            "(in PyTorch, with dynamo=False)."
        ) from error
    _, channels, height, width = shapes[0]
    source = Source(model, (height, width) if height and width else size, channels, batches=False)
    if source.size is not None:
        _free_batch(onnx, file)
        freed = _converted(file)
        if _batches_alike(model, freed, torch.rand(2, channels, *source.size)):
            source.model, source.batches = freed, True
    return source


def _converted(file: Any) -> nn.Module:
    onnx2torch = require("onnx2torch", "onnx")
    model, pools = onnx2torch.convert(file).eval(), onnx2torch.node_converters.global_average_pool
    # Where shape inference fails, it takes the input for a scalar, and would average over the batch and channels too.
    for name, module in list(model.named_children()):
        if isinstance(module, pools.OnnxGlobalAveragePoolWithKnownInputShape):
            setattr(model, name, pools.OnnxGlobalAveragePool().eval())
    return model


def _free_batch(onnx: Any, file: Any) -> None:
    """Exporters write the batch into each Reshape. Let its first axis follow the input instead."""
    constants = constants_of(file.graph)
    shapes = [constants.get(node.input[1]) for node in file.graph.node if node.op_type == "Reshape"]
    for tensor in filter(None, shapes):
        shape = onnx.numpy_helper.to_array(tensor).copy()
        if len(shape) and shape[0] > 0:
            shape[0] = -1 if (shape > 0).all() else 0  # only one length can be inferred; 0 copies the input's
            tensor.CopyFrom(onnx.numpy_helper.from_array(shape, tensor.name))


@torch.no_grad()
def _batches_alike(original: nn.Module, freed: nn.Module, x: torch.Tensor) -> bool:
    try:
        singly = [
            torch.cat(each) for each in zip(tensors_in(original(x[:1])), tensors_in(original(x[1:])), strict=True)
        ]
        pairs = list(zip(singly, tensors_in(freed(x)), strict=True))
    except (RuntimeError, ValueError, IndexError):
        return False
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-4) for a, b in pairs)
