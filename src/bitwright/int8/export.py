"""Write a model as standard ONNX with QuantizeLinear and DequantizeLinear, and verify it in onnxruntime."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError, BitwrightWarning, ExportError, PlanError, require
from ..formats import Affine
from ..graph.inputs import Inputs, call_on_copy, keywords_of, tensors_in
from ..graph.signature import keeps_names, signature_of
from ..graph.trace import as_arguments, evaluating, trace
from ..io.embedded import is_embedded
from ..io.onnx_export import numbered, rename_ports, unname_free_axes
from ..io.staging import staged
from ..plan.annotation import annotate, modules_by_path
from ..plan.export_warnings import hidden_outputs, unlike_ranges
from ..plan.plan import Plan
from ..runtime.batches import explaining_bad_batches
from ..runtime.executors import NO_CALLBACKS, Callbacks
from ..runtime.observers import StepQParams
from ..runtime.prepared import Runtime, require_plain, runtime_of
from ..torch_internals import tree_map_only
from .marks import BatchError, IntegerLayers, Marking, input_names, traced, with_batch

# One code that rounds the other way changes later roundings, so a right file can differ by as much as rounding does.
_MAX_ERROR, _MAX_ERROR_RATIO = 0.02, 2.0
_TELLING_ERROR = 0.2  # past it, passing that check means little
_MAX_SATURATION = 1e-3


@dataclass(frozen=True)
class Export:
    """What `export_onnx` wrote, and how onnxruntime ran it on the example."""

    path: Path
    error: float | None  # against the prepared model, relative; None if no output could be compared
    integer_layers: int  # convolutions and Linear layers
    float_layers: int
    dynamic_batch: bool = True


@torch.no_grad()
def write_onnx(model: nn.Module, example_inputs: Any, path: Path, dynamic_batch: bool, keep_names: bool) -> Export:
    """Do the work of `export_onnx`. PyTorch's exporter runs the model under its plan, so another path raises."""
    runtime = runtime_of(model)
    arguments = as_arguments(model, example_inputs)
    _check(runtime, model, arguments, path)
    keep_names = keeps_names(model, keep_names)
    import onnx

    from .qdq import ActivationQParams, marked_rows, write_qdq
    from .session import Session

    qparams, layers = runtime.eval_qparams(), IntegerLayers()
    graph = trace(model, arguments, keep_values=True)
    settings = replace(runtime.settings, preprocess=None)  # which is no part of the file
    notices = hidden_outputs(graph) + unlike_ranges(annotate(graph, modules_by_path(model), settings))
    # Post-processing such as a decoder's loop can turn one code's difference into another result.
    chaotic = {n for n, (value, _) in enumerate(graph.returned) if value and is_embedded(value.producer)}
    del graph
    with evaluating(model), torch.autocast(runtime.device.type, enabled=False):
        expected, exact = _rounded_and_exact(model, arguments, qparams, Callbacks(after=layers.collect))
        _check_ranges(runtime.plan, qparams)
        with runtime.using(Marking(layers)):
            proto = traced(model, arguments, dynamic_batch)
    names = input_names(arguments), numbered("output", len(expected))
    if (signature := signature_of(model)) is not None and keep_names:
        names = list(keywords_of(arguments)) or [port.name for port in signature.inputs], list(signature.outputs)
    rename_ports(proto, *names)
    _check_marks(runtime.plan, marked_rows(proto))
    activations = []
    for quantizer in runtime.plan.quantizers:
        fmt, own = quantizer.format, qparams.of(quantizer)
        assert isinstance(fmt, Affine)
        # Symmetric codes are written as uint8 too, around 128.
        scale, zero = float(fmt.scale(own)), 128 if fmt.symmetric else int(fmt.zero_point(own))
        qmin, qmax = (zero + round(float(level) / scale) for level in fmt.limits(own))
        activations.append(ActivationQParams(quantizer.name, scale, zero, qmin, qmax))
    write_qdq(proto, activations, list(layers.values()))
    onnx.helper.set_model_props(proto, {} if signature is None else dict(signature.metadata))
    if signature is not None and "imgsz" in signature.metadata:
        unname_free_axes(proto)  # Ultralytics' predictor takes a named batch axis to mean that the sides are free too
    with staged(path.parent) as scratch:
        onnx.save(proto, scratch / path.name, "protobuf")
        try:
            onnx.checker.check_model(proto)
            session = Session(scratch / path.name)
            got = session(tensors_in(arguments))
            by_default = Session(scratch / path.name, precise=False)(tensors_in(arguments))
            if dynamic_batch:
                session(with_batch(tensors_in(arguments), len(tensors_in(arguments)[0]) + 1))
        except Exception as error:  # onnxruntime's errors have no common base
            raise BatchError(f"onnxruntime cannot run the exported model, so nothing was written: {error}") from error
        error_found = _compared(got, expected, exact, chaotic)
        if dynamic_batch:
            _check_batch_size(model, arguments, session, 3 if len(tensors_in(arguments)[0]) == 1 else 1, chaotic)
        _check_saturation(by_default, got)
        integers, floats = session.layer_counts()
        if integers < len(layers):
            message = (
                f"onnxruntime runs {len(layers) - integers} of the {len(layers)} layers in "
                "float, on the rounded values. It has no integer kernel for some, such as transposed convolutions."
            )
            notices.append(message)
        for notice in notices:
            warnings.warn(notice, BitwrightWarning, stacklevel=4)
    return Export(path, error_found, integers, floats, dynamic_batch)


def _check(runtime: Runtime, model: nn.Module, example_inputs: Any, path: Path) -> None:
    require_plain(model, "export_onnx")
    weight_formats = [site.weights.format for site in runtime.plan.sites if site.weights is not None]
    for fmt in (*runtime.plan.formats, *weight_formats):
        if not isinstance(fmt, Affine) or fmt.kernel is None or (fmt in weight_formats and not fmt.symmetric):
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


def _rounded_and_exact(
    model: nn.Module, arguments: Inputs, qparams: StepQParams, callbacks: Callbacks = NO_CALLBACKS
) -> tuple[list[Tensor], list[Tensor]]:
    runtime = runtime_of(model)
    with explaining_bad_batches():
        with runtime.measuring(callbacks, qparams):
            rounded = tensors_in(call_on_copy(model, arguments))
        with runtime.quantization(False):
            return rounded, tensors_in(call_on_copy(model, arguments))


def _check_batch_size(model: nn.Module, arguments: Inputs, session: Any, count: int, chaotic: set[int]) -> None:
    """Refuse a file that follows the model at only some batch sizes, since the tracer takes one branch."""
    runtime, tensors = runtime_of(model), with_batch(tensors_in(arguments), count)
    remaining = iter(tensors)
    arguments = tree_map_only(Tensor, lambda _: next(remaining), arguments)
    try:
        with evaluating(model), torch.autocast(runtime.device.type, enabled=False):
            expected = _rounded_and_exact(model, arguments, runtime.eval_qparams())
    except ArgumentError:
        return  # the model itself does not take this size
    except PlanError:
        expected = [], []
    try:
        _errors(session(tensors), *expected, chaotic)
    except Exception as error:  # onnxruntime's errors have no common base
        raise BatchError(
            f"At batch size {count} the file does not follow the model, so nothing was written. "
            "Pass dynamic_batch=False."
        ) from error


def _check_ranges(plan: Plan, qparams: StepQParams) -> None:
    """Refuse a tensor that took its range from the example. One that is always zero needs none."""
    if qparams.has_range is not None and qparams.observed is not None:
        for row in (qparams.observed.any(1) & ~qparams.has_range).nonzero().flatten().tolist():
            raise ArgumentError(
                f"{plan.quantizers[row].name} has no range: training skipped it, or it was always zero. Call "
                "bitwright.calibrate() on data that includes the example."
            )


def _check_marks(plan: Plan, marked: set[int]) -> None:
    """Warn of lost quantizers. No comparison would show them: a file without rounding is as close as a right one."""
    for site in plan.sites:
        for quantizer in filter(None, (*(each for _, each in site.inputs), site.output)):
            if quantizer.row not in marked:
                message = (
                    f"The file does not round at {quantizer.name}, as the model does. That is harmless if no output "
                    "depends on it; otherwise PyTorch's exporter has replaced that op, and the file runs it in float."
                )
                warnings.warn(message, BitwrightWarning, stacklevel=5)
                return


def _check_saturation(by_default: list[Tensor], precise: list[Tensor]) -> None:
    for a, b in zip(by_default, precise, strict=True):
        if a.shape != b.shape or (a.double() - b.double()).norm() > _MAX_SATURATION * b.double().norm():
            message = (
                "This CPU has no VNNI, so sums saturate in a default onnxruntime session, and its outputs are wrong. "
                'To run the file on such a CPU, set the session entry "session.x64quantprecision" to "1", or quantize '
                "with Int8(reduce_range=True), which is --reduce-range."
            )
            warnings.warn(message, BitwrightWarning, stacklevel=5)
            return


def _errors(got: list[Tensor], expected: list[Tensor], exact: list[Tensor], chaotic: set[int]) -> list[float]:
    """Return each output's relative error. Outputs that are selected by score, such as boxes, cannot be compared."""
    errors = []
    for index, (a, b, c) in enumerate(zip(got, expected, exact, strict=True)):
        if b.is_floating_point() and a.shape == b.shape == c.shape:
            b = b.cpu().double()
            error, rounding = (float((each.cpu() - b).norm() / b.norm().clamp(min=1e-20)) for each in (a, c))
            if not error <= max(_MAX_ERROR, _MAX_ERROR_RATIO * rounding) and index not in chaotic:
                raise ExportError(
                    f"On the example, output {index} in onnxruntime differs from the model's by {error:.1%}, so "
                    "nothing was written. Check that the eval forward is finite and repeatable, stays in torch, and "
                    "does not depend on the memory layout, as a write into the result of contiguous() does."
                )
            errors.append(error)
    return errors


def _compared(got: list[Tensor], expected: list[Tensor], exact: list[Tensor], chaotic: set[int]) -> float | None:
    """Return the largest relative error, and warn if it tells little."""
    errors = _errors(got, expected, exact, chaotic)
    if len(errors) < len(got):
        message = f"{len(got) - len(errors)} of the outputs are integers or vary in shape, and were not verified."
        warnings.warn(message, BitwrightWarning, stacklevel=5)
    if errors and max(errors) > _TELLING_ERROR:
        message = (
            f"onnxruntime's outputs differ from the model's by {max(errors):.0%}. Rounding itself changes them about "
            "as much, so this cannot show that the file is right. Fine-tune the model, and check the file on your data."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=5)
    return max(errors, default=None)
