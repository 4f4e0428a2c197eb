"""Write a model as standard ONNX with QuantizeLinear and DequantizeLinear."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import ArgumentError, BitwrightWarning, ExportError, require
from ..formats import Affine
from ..graph.inputs import Inputs, tensors_in
from ..graph.signature import signature_of
from ..graph.trace import as_arguments, evaluating, trace
from ..io.embedded import is_embedded
from ..io.onnx_export import OPSET, rename_ports, unname_free_axes
from ..io.staging import staged
from ..plan.annotation import annotate, modules_by_path
from ..plan.export_warnings import hidden_outputs, unlike_ranges
from ..plan.plan import Plan
from ..plan.transformers import embeds_patches
from ..runtime.executors import Callbacks
from ..runtime.observers import StepQParams
from ..runtime.prepared import Runtime, require_plain, runtime_of
from .engines import ONNXRUNTIME, Engine
from .marks import IntegerLayers, Marking, traced
from .ports import FreeAxes, Ports, ShapeError
from .verification import Verifier

_NEWER_OPSET = 21  # it has 4-bit and 16-bit codes, and GELU as one op, which is faster


@dataclass(frozen=True)
class Export:
    """What `export_onnx` wrote, and how onnxruntime ran it on the example."""

    path: Path
    error: float | None  # against the prepared model, relative; None if no output could be compared
    integer_layers: int  # convolutions and Linear layers. For another engine, those that have integers in the file
    float_layers: int
    dynamic_batch: bool = True
    dynamic_axes: dict[str, dict[int, str]] = field(default_factory=dict, hash=False)  # by input, the batch's too
    engine: str = ONNXRUNTIME.name


@torch.no_grad()
def write_onnx(model: nn.Module, example_inputs: Any, path: Path, engine: Engine, ports: Ports) -> Export:
    """Do the work of `export_onnx`. PyTorch's exporter runs the model under its plan, so another path raises."""
    runtime = runtime_of(model)
    arguments = as_arguments(model, example_inputs)
    _check(runtime, model, arguments, path)
    import onnx

    graph = trace(model, arguments, keep_values=True, spells_out=bool(runtime.plan.spelled_out))
    settings = replace(runtime.settings, preprocess=None)  # which is no part of the file
    annotation = annotate(graph, modules_by_path(model), settings)
    notices = hidden_outputs(graph) + unlike_ranges(annotation)
    # onnxruntime has no integer convolution with a float result.
    unrounded = [node for node, spec in annotation.specs.items() if spec.output == "open" and engine is ONNXRUNTIME]
    layers = IntegerLayers(
        {node.call for node in unrounded if embeds_patches(node.kind, node.arguments)}, engine.flattens_linear
    )
    qparams = runtime.eval_qparams()
    # Post-processing such as a decoder's loop can turn one code's difference into another result.
    chaotic = {n for n, (value, _) in enumerate(graph.returned) if value and is_embedded(value.producer)}
    del graph, annotation, unrounded
    with evaluating(model), torch.autocast(runtime.device.type, enabled=False):
        verifier = Verifier(model, arguments, chaotic, qparams, Callbacks(after=layers.collect))
        _check_ranges(runtime.plan, qparams)
        names = ports.names(model, arguments, len(verifier.expected))
        choices = ports.choices(tensors_in(arguments), names, bool(runtime.plan.embeddings))
        with staged(path.parent) as scratch:
            for axes in choices:
                try:
                    proto, bounds, lost = _built(model, arguments, engine, axes, names, layers)
                    onnx.save(proto, scratch / path.name, "protobuf")
                    found = verifier.check(scratch / path.name, proto, engine, axes, bounds)
                    break
                except ShapeError:
                    if axes is choices[-1]:
                        raise
            for notice in notices + lost + found.notices:
                warnings.warn(notice, BitwrightWarning, stacklevel=4)
    free = {
        port.name: {axis: port.type.tensor_type.shape.dim[axis].dim_param or name for axis, name in own.items()}
        for port, own in zip(proto.graph.input, axes, strict=True)
        if own
    }
    return Export(path, found.error, *found.layer_counts, 0 in axes[0], free, engine.name)


def _built(
    model: nn.Module,
    arguments: Inputs,
    engine: Engine,
    axes: FreeAxes,
    names: tuple[list[str], list[str]],
    layers: IntegerLayers,
) -> tuple[Any, list[int], list[str]]:
    """Return the ModelProto, the sizes just past those that the trace holds for, and what to warn of."""
    import onnx

    from .qdq import ActivationQParams, Table, marked_rows, write_qdq

    runtime = runtime_of(model)
    plan, qparams = runtime.plan, runtime.eval_qparams()
    widths = {fmt.bits for fmt in plan.formats} | {site.weights.format.bits for site in plan.sites if site.weights}
    has_gelu = engine is ONNXRUNTIME and plan.graph is not None and ("gelu" in {kind for _, kind in plan.graph.calls})
    with runtime.using(Marking(layers, runtime)):
        proto, bounds = traced(model, arguments, axes, _NEWER_OPSET if has_gelu or widths & {2, 3, 4, 16} else OPSET)
    rename_ports(proto, *names)
    lost = _lost_marks(plan, marked_rows(proto))
    activations = [ActivationQParams.of(each.name, each.format, qparams.of(each), engine) for each in plan.quantizers]
    tables = [Table.of(path, fmt, runtime.modules[path].weight) for path, fmt in plan.embeddings.items()]
    write_qdq(proto, engine, activations, list(layers.values()), tables)
    signature = signature_of(model)
    onnx.helper.set_model_props(proto, {} if signature is None else dict(signature.metadata))
    if signature is not None and "imgsz" in signature.metadata and all(len(own) < 2 for own in axes):
        unname_free_axes(proto)  # Ultralytics' predictor takes a named batch axis to mean that the sides are free too
    return proto, bounds, lost


def _check(runtime: Runtime, model: nn.Module, example_inputs: Any, path: Path) -> None:
    require_plain(model, "export_onnx")
    weight_formats = [site.weights.format for site in runtime.plan.sites if site.weights is not None]
    for fmt in (*runtime.plan.formats, *weight_formats):
        is_plain = type(fmt) is Affine or (isinstance(fmt, Affine) and fmt.kernel is not None)
        if not is_plain or (fmt in weight_formats and not (getattr(fmt, "symmetric", False) and fmt.bits <= 8)):
            raise ExportError(f"ONNX holds affine activations and symmetric weights, and not {fmt!r}. Use Affine.")
    if not runtime.observers.has_ranges():
        raise ArgumentError("The model has no ranges to export. Call bitwright.calibrate(), or train, first.")
    if path.is_dir():
        raise ArgumentError(f"{path} is a folder. Give the name of a file, such as {path / 'model.onnx'}.")
    tensors = [*model.parameters(), *tensors_in(example_inputs)]
    if any(x.is_floating_point() and x.dtype != torch.float32 for x in tensors):
        raise ArgumentError(
            "Integer engines take float32 around their layers. Call .float() on the model and the inputs."
        )
    for module in ("onnx", "onnx_ir", "onnxscript", "onnxruntime"):
        require(module, "int8")


def _check_ranges(plan: Plan, qparams: StepQParams) -> None:
    """Refuse a tensor that took its range from the example. One that is always zero needs none."""
    if qparams.has_range is not None and qparams.observed is not None:
        for row in (qparams.observed.any(1) & ~qparams.has_range).nonzero().flatten().tolist():
            raise ArgumentError(
                f"{plan.quantizers[row].name} has no range: training skipped it, or it was always zero. Call "
                "bitwright.calibrate() on data that includes the example."
            )


def _lost_marks(plan: Plan, marked: set[int]) -> list[str]:
    """Name a lost quantizer. No comparison would show it: a file without rounding is as close as a right one."""
    for site in plan.sites:
        for quantizer in filter(None, (*(each for _, each in site.inputs), site.output)):
            if quantizer.row not in marked:
                return [
                    f"The file does not round at {quantizer.name}, as the model does. That is harmless if no output "
                    "depends on it; otherwise PyTorch's exporter has replaced that op, and the file runs it in float."
                ]
    return []
