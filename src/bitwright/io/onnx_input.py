"""Turn an ONNX file into a torch model, through onnx2torch."""

from pathlib import Path
from typing import Any

import torch
from google.protobuf.message import DecodeError
from torch import nn

from ..errors import ArgumentError, require
from ..graph.inputs import tensors_in
from .files import MIB, read_bytes

MAX_BYTES = 2048 * MIB  # protobuf's own limit
MAX_OPSET = 17  # the newest that onnx2torch reads
_PROBE_SIZE = (224, 224)  # to try a batch on, where no size is known yet


def from_onnx(path: Path, size: tuple[int, int] | None) -> tuple[nn.Module, tuple[int, int] | None, int, bool]:
    """Return a float model of one image, its height and width, its channels, and whether it takes any batch size.

    `size` applies where the file leaves the height and width open.
    """
    onnx, ir = require("onnx", "onnx"), require("onnx_ir", "onnx")
    try:
        proto = onnx.load_model_from_string(read_bytes(path, MAX_BYTES))
        onnx.load_external_data_for_model(proto, str(path.parent))
        file = ir.from_proto(proto)
        inputs = [each for each in file.graph.inputs if not each.is_initializer()]
        shapes = [[axis if isinstance(axis, int) else 0 for axis in each.shape or ()] for each in inputs]
        if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][1] not in (1, 3):
            raise ValueError(f"its inputs are {shapes}, not one (N, 1 or 3, H, W) image")
        if any(node.op_type == "DequantizeLinear" for node in file.graph):
            raise ArgumentError(f"{path} is already quantized. Give the float model.")
        _adapt_for_onnx2torch(onnx, ir, file.graph)
        model = _to_torch(ir.to_proto(file))
    except DecodeError as error:
        raise ArgumentError(f"{path} is not an ONNX file, or is cut short. Copy it again.") from error
    except (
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
    size = (height, width) if height and width else size
    _free_batch(ir, file.graph)
    freed = _to_torch(ir.to_proto(file))
    probe = torch.rand(2, channels, *(size or _PROBE_SIZE), generator=torch.Generator().manual_seed(0))
    any_batch = _batches_alike(model, freed, probe)
    return freed if any_batch else model, size, channels, any_batch


def _adapt_for_onnx2torch(onnx: Any, ir: Any, graph: Any) -> None:
    """Rewrite, in place, what onnx2torch cannot read. Raise ValueError for what has no form that it can."""
    version = graph.opset_imports.get("", 0)
    for node in graph:
        if node.op_type == "Reshape":
            node.attributes.pop("allowzero", None)  # it matters only for empty tensors
        if node.op_type == "Identity" and node.inputs[0].is_initializer():
            # A shared weight. Other Identity nodes stay: onnx2torch needs one to return a single output of a Split.
            node.outputs[0].replace_all_uses_with(node.inputs[0], replace_graph_outputs=True)
            graph.remove(node, safe=True)
        elif version > MAX_OPSET and not node.domain:
            _lower_opset(onnx, ir, node, version)
    if version > MAX_OPSET:
        graph.opset_imports[""] = MAX_OPSET


def _lower_opset(onnx: Any, ir: Any, node: Any, version: int) -> None:
    """Rewrite a node for MAX_OPSET, which ONNX's version converter cannot do for most ops.

    Later opsets mostly add types, and attributes whose defaults keep the old meaning.
    """
    try:
        new, old = (onnx.defs.get_schema(node.op_type, each) for each in (version, MAX_OPSET))
    except onnx.defs.SchemaError as error:
        raise ValueError(f"it uses {node.op_type}, which opset {MAX_OPSET} lacks") from error
    takes_axes = node.op_type.startswith("Reduce") and "axes" in old.attributes and any(node.inputs[1:])
    if takes_axes and (axes := ir.convenience.get_const_tensor(node.inputs[1])) is not None:
        node.resize_inputs(1)
        if axes.size:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes.numpy().tolist())
            node.attributes.pop("noop_with_empty_axes", None)
    if node.op_type == "Split":
        node.attributes.pop("num_outputs", None)  # the outputs themselves give their number
    for name in [name for name in node.attributes if name not in old.attributes]:
        value, default = node.attributes.pop(name).value, new.attributes[name].default_value
        is_default = default.name and value == ir.from_proto(default).value
        if not (is_default or (name == "dilations" and set(value) == {1})):
            raise ValueError(f"its {node.op_type} sets {name}, which opset {MAX_OPSET} lacks")
    if any(node.inputs[old.max_input :]):
        raise ValueError(f"its {node.op_type} has an input that opset {MAX_OPSET} lacks")


def _to_torch(proto: Any) -> nn.Module:
    onnx2torch = require("onnx2torch", "onnx")
    model, pools = onnx2torch.convert(proto).eval(), onnx2torch.node_converters.global_average_pool
    # Where shape inference fails, it takes the input for a scalar, and would average over the batch and channels too.
    for name, module in list(model.named_children()):
        if isinstance(module, pools.OnnxGlobalAveragePoolWithKnownInputShape):
            setattr(model, name, pools.OnnxGlobalAveragePool().eval())
    return model


def _free_batch(ir: Any, graph: Any) -> None:
    """Make each Reshape's first axis follow its input, where the exporter wrote a fixed batch size."""
    for value in {node.inputs[1] for node in graph if node.op_type == "Reshape"}:
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is not None and tensor.size and (shape := tensor.numpy().copy())[0] > 0:
            shape[0] = -1 if (shape > 0).all() else 0  # only one length can be inferred; 0 copies the input's
            if value.is_initializer():
                value.const_value = ir.tensor(shape)
            else:
                value.producer().attributes.clear()
                value.producer().attributes["value"] = ir.AttrTensor("value", ir.tensor(shape))


@torch.no_grad()
def _batches_alike(original: nn.Module, freed: nn.Module, x: torch.Tensor) -> bool:
    """Check that `freed` gives for a batch of two what `original` gives for each image."""
    try:
        singly = [
            torch.cat(each) for each in zip(tensors_in(original(x[:1])), tensors_in(original(x[1:])), strict=True)
        ]
        pairs = list(zip(singly, tensors_in(freed(x)), strict=True))
    except (RuntimeError, ValueError, IndexError):
        return False
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-4) for a, b in pairs)
