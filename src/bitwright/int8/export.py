"""Writes a model as standard ONNX with QuantizeLinear and DequantizeLinear."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.record import as_arguments, evaluating, tensors_in
from ..errors import ArgumentError, BitwrightWarning, ExportError
from ..extras import require
from ..files import PathLike, staged
from ..formats import Affine
from ..qat.calibration import explaining_bad_batches
from ..qat.plan import Plan
from ..qat.refusals import require_plain
from ..qat.simulation import Simulation, required_simulation, unwrapped
from ..qat.windows import Windows
from .marks import Collecting, Marking
from .target import Int8
from .tracing import traced, with_batch

# One code that rounds the other way changes later roundings, so a right file can differ by as much as rounding does.
_MOST_ERROR, _MOST_ERROR_RATIO = 0.02, 2.0
_TELLING_ERROR = 0.2  # past it, passing that check means little
_MOST_SATURATION = 1e-3


@dataclass(frozen=True)
class Export:
    """What `export_onnx` wrote, and how onnxruntime ran it on the example."""

    path: Path
    error: float | None  # against the prepared model, relative; None if no output could be compared
    integer_layers: int  # convolutions and Linear layers
    float_layers: int


@torch.no_grad()
def export_onnx(model: nn.Module, example_inputs: Any, path: PathLike, *, dynamic_batch: bool = True) -> Export:
    """Write a model that was prepared for `Int8`, with int8 weights and the very scales that it trained with.

    The file is first run in onnxruntime against the model. On any error, `path` stays as it was.

    Args:
        example_inputs: A tensor, or a tuple of arguments. The file's inputs are the tensors among them.
        dynamic_batch: False keeps the example's batch size, for a model that can take no other.
    """
    simulation, model, path = required_simulation(model), unwrapped(model), Path(path)
    if not tensors_in(example_inputs):
        raise ArgumentError("example_inputs must be a tensor, or a tuple of arguments that holds a tensor.")
    require_plain(model, "export_onnx")
    _check(simulation, model, example_inputs, path)
    import onnx

    from .qdq import Grid, marked_rows, write_qdq
    from .runtime import Runtime

    arguments, collector = as_arguments(example_inputs), Collecting(simulation.fixed_context())
    with evaluating(model), torch.autocast(simulation.ranges.bounds.device.type, enabled=False):
        with explaining_bad_batches():
            with simulation.probing(collector):
                expected = tensors_in(model(*arguments))
            with simulation.switched(False):
                exact = tensors_in(model(*arguments))
        _check_ranges(simulation, collector.windows)
        with simulation.probing(Marking(collector.layers)):
            proto = traced(model, arguments, len(expected), dynamic_batch)
    _check_marks(simulation.plan, marked_rows(proto))
    grids = []
    for quantizer in simulation.plan.quantizers:
        fmt, z = quantizer.format, collector.windows.of(quantizer)
        assert isinstance(fmt, Affine)
        grids.append(Grid(quantizer.name, float(fmt.unit(z)), int(fmt.zero_point(z)), 2**fmt.bits - 1))
    write_qdq(proto, grids, list(collector.layers.values()))
    with staged(path.parent) as stage:
        onnx.save(proto, stage / path.name, "protobuf")
        try:
            onnx.checker.check_model(proto)
            runtime = Runtime(stage / path.name)
            got = runtime(tensors_in(arguments))
            by_default = Runtime(stage / path.name, precise=False)(tensors_in(arguments))
            if dynamic_batch:
                runtime(with_batch(tensors_in(arguments), len(tensors_in(arguments)[0]) + 1))
        except Exception as error:  # onnxruntime's errors have no common base
            raise ExportError(f"onnxruntime cannot run the exported model, so nothing was written: {error}") from error
        error_found = _compared(got, expected, exact)
        _check_saturation(by_default, got)
        integers, floats = runtime.layer_counts()
        if integers < len(collector.layers):
            message = (
                f"onnxruntime runs {len(collector.layers) - integers} of the {len(collector.layers)} layers in "
                "float, on the rounded values. It has no integer kernel for some, such as transposed convolutions."
            )
            warnings.warn(message, BitwrightWarning, stacklevel=3)
    return Export(path, error_found, integers, floats)


def _check(simulation: Simulation, model: nn.Module, example_inputs: Any, path: Path) -> None:
    if not isinstance(simulation.plan.target, Int8):
        raise ArgumentError(
            f"The model was prepared for {simulation.plan.target!r}. Use export_nnie, or prepare it for Int8()."
        )
    if not simulation.ranges.known():
        raise ArgumentError("The model has no ranges to export. Call bitwright.calibrate(), or train, first.")
    if path.is_dir():
        raise ArgumentError(f"{path} is a folder. Give the name of a file, such as {path / 'model.onnx'}.")
    tensors = [*model.parameters(), *tensors_in(example_inputs)]
    if any(x.is_floating_point() and x.dtype != torch.float32 for x in tensors):
        raise ArgumentError(
            "Integer engines take float32 around their layers. Call .float() on the model and the inputs."
        )
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "int8")


def _check_ranges(simulation: Simulation, windows: Windows) -> None:
    """Without a range, the simulation takes the example's own. A tensor that is always zero needs none."""
    if windows.has_range is not None and windows.seen is not None:
        for row in (windows.seen.any(1) & ~windows.has_range).nonzero().flatten().tolist():
            raise ArgumentError(
                f"{simulation.ranges.names[row]} has no range: training skipped it, or it was always zero. Call "
                "bitwright.calibrate() on data that includes the example."
            )


def _check_marks(plan: Plan, marked: set[int]) -> None:
    """No comparison of outputs would show this: a file without rounding is as close to the model as a right one."""
    for site in plan.sites:
        for quantizer in filter(None, (*(each for _, each in site.inputs), site.result)):
            if quantizer.row not in marked:
                message = (
                    f"The file does not round at {quantizer.name}, as the model does. That is harmless if no output "
                    "depends on it; otherwise PyTorch's exporter has replaced that op, and the file runs it in float."
                )
                warnings.warn(message, BitwrightWarning, stacklevel=4)
                return


def _check_saturation(by_default: list[Tensor], precise: list[Tensor]) -> None:
    for a, b in zip(by_default, precise, strict=True):
        if a.shape != b.shape or (a.double() - b.double()).norm() > _MOST_SATURATION * b.double().norm():
            message = (
                "This CPU has no VNNI, so sums saturate in a default onnxruntime session, and its outputs are wrong. "
                'To run the file on such a CPU, set the session entry "session.x64quantprecision" to "1", or quantize '
                "with Int8(reduce_range=True), which is --reduce-range."
            )
            warnings.warn(message, BitwrightWarning, stacklevel=4)
            return


def _compared(got: list[Tensor], expected: list[Tensor], exact: list[Tensor]) -> float | None:
    """Outputs that are selected by score, such as indices and boxes after suppression, cannot be compared."""
    errors = []
    for index, (a, b, c) in enumerate(zip(got, expected, exact, strict=True)):
        if b.is_floating_point() and a.shape == b.shape == c.shape:
            b = b.cpu().double()
            error, rounding = (float((each.cpu() - b).norm() / b.norm().clamp(min=1e-20)) for each in (a, c))
            if not error <= max(_MOST_ERROR, _MOST_ERROR_RATIO * rounding):
                raise ExportError(
                    f"On the example, output {index} in onnxruntime differs from the model's by {error:.1%}, so "
                    "nothing was written. Check that the eval forward is finite and repeatable, and stays in torch."
                )
            errors.append(error)
    if len(errors) < len(got):
        message = f"{len(got) - len(errors)} of the outputs are integers or vary in shape, and were not verified."
        warnings.warn(message, BitwrightWarning, stacklevel=4)
    if errors and max(errors) > _TELLING_ERROR:
        message = (
            f"onnxruntime's outputs differ from the model's by {max(errors):.0%}. Rounding itself changes them about "
            "as much, so this cannot show that the file is right. Fine-tune the model, and check the file on your data."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=4)
    return max(errors, default=None)
