"""Run a file in onnxruntime against the prepared model, before it is kept."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import ArgumentError, ExportError, PlanError
from ..graph.inputs import Inputs, call_on_copy, tensors_in
from ..runtime.batches import explaining_bad_batches
from ..runtime.executors import NO_CALLBACKS, Callbacks
from ..runtime.observers import StepQParams
from ..runtime.prepared import runtime_of
from ..torch_internals import tree_map_only
from .engines import ONNXRUNTIME, Engine
from .marks import FIX_SHAPES
from .ports import FreeAxes, ShapeError, other_sizes, with_batch

# One code that rounds the other way changes later roundings, so a right file can differ by as much as rounding does.
_MAX_ERROR, _MAX_ERROR_RATIO = 0.02, 2.0
_TELLING_ERROR = 0.2  # past it, passing that check means little
_MAX_SATURATION = 1e-3


class Findings(NamedTuple):
    error: float | None  # the largest relative one, if any output could be compared
    layer_counts: tuple[int, int]  # in integers, and in float
    notices: list[str]


class Verifier:
    """Holds the model's results on the example. Use it in eval mode."""

    def __init__(
        self, model: nn.Module, arguments: Inputs, chaotic: set[int], qparams: StepQParams, callbacks: Callbacks
    ) -> None:
        """The outputs that are `chaotic` may differ by any amount. The callbacks see the rounded forward."""
        self.model, self.arguments, self.chaotic = model, arguments, chaotic
        self.expected, self.exact = self._rounded_and_exact(arguments, qparams, callbacks)

    def check(self, path: Path, proto: Any, engine: Engine, axes: FreeAxes, bounds: list[int]) -> Findings:
        import onnx

        from .session import Session

        if engine.checker is not None and (broken := engine.checker(proto)):
            raise ExportError(f"{engine.title} would refuse the file, so nothing was written: {broken[0]}.")
        tensors, fuses = tensors_in(self.arguments), engine is ONNXRUNTIME
        try:
            onnx.checker.check_model(proto)
            session = Session(path, fuses=fuses)
            got = session(tensors)
            by_default = Session(path, precise=False)(tensors) if fuses and not session.is_signed else got
            if any(axes):
                session(with_batch(tensors, axes, len(tensors[0]) + 1))
        except Exception as error:  # onnxruntime's errors have no common base
            raise ShapeError(f"onnxruntime cannot run the exported model, so nothing was written: {error}") from error
        errors = _errors(got, self.expected, self.exact, self.chaotic)
        if 0 in axes[0]:
            count = 3 if len(tensors[0]) == 1 else 1
            self._check_size(session, with_batch(tensors, axes, count), f"batch size {count}", False)
        for resized in other_sizes(tensors, axes, bounds):
            self._check_size(session, resized, f"size {list(resized[0].shape)}", len(errors) == len(got))
        counts = session.layer_counts() if fuses else _layers_in_file(proto)
        notices = _doubts(errors, len(got)) + _saturation(by_default, got) + self._slow_layers(counts[0]) * fuses
        return Findings(max(errors, default=None), counts, notices)

    def _rounded_and_exact(
        self, arguments: Inputs, qparams: StepQParams, callbacks: Callbacks = NO_CALLBACKS
    ) -> tuple[list[Tensor], list[Tensor]]:
        runtime = runtime_of(self.model)
        with explaining_bad_batches():
            with runtime.measuring(callbacks, qparams):
                rounded = tensors_in(call_on_copy(self.model, arguments))
            with runtime.quantization(False):
                return rounded, tensors_in(call_on_copy(self.model, arguments))

    def _check_size(self, session: Any, tensors: list[Tensor], size: str, checks_shapes: bool) -> None:
        """Refuse a file that follows the model at only some sizes, since the tracer takes one branch."""
        remaining = iter(tensors)
        arguments = tree_map_only(Tensor, lambda _: next(remaining), self.arguments)
        try:
            expected = self._rounded_and_exact(arguments, runtime_of(self.model).eval_qparams())
        except ArgumentError:
            return  # the model itself does not take this size
        except PlanError:
            expected = [], []
        message = f"At {size} the file does not follow the model, so nothing was written. Instead, {FIX_SHAPES}"
        try:
            _errors(got := session(tensors), *expected, self.chaotic)
        except Exception as error:  # onnxruntime's errors have no common base
            raise ShapeError(message) from error
        for index, (a, b, c) in enumerate(zip(got, *expected, strict=True)):
            if checks_shapes and a.shape != b.shape == c.shape and index not in self.chaotic:
                raise ShapeError(message)

    def _slow_layers(self, in_integers: int) -> list[str]:
        """Layers with 16-bit inputs are known to run in float."""
        sites = runtime_of(self.model).plan.sites
        count = sum(site.weights is not None and site.inputs[0][1].format.bits <= 8 for site in sites)
        message = (
            f"onnxruntime runs {count - in_integers} of the {count} layers in float, on the rounded values. It has no "
            "integer kernel for some, such as transposed convolutions."
        )
        return [message] * (in_integers < count)


def _layers_in_file(proto: Any) -> tuple[int, int]:
    rounded = {node.output[0] for node in proto.graph.node if node.op_type == "DequantizeLinear"}
    stored = rounded | {each.name for each in proto.graph.initializer}
    layers = [
        node
        for node in proto.graph.node
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") or (node.op_type == "MatMul" and node.input[1] in stored)
    ]
    integers = sum(rounded.issuperset(node.input[:2]) for node in layers)
    return integers, len(layers) - integers


def _saturation(by_default: list[Tensor], precise: list[Tensor]) -> list[str]:
    for a, b in zip(by_default, precise, strict=True):
        if a.shape != b.shape or (a.double() - b.double()).norm() > _MAX_SATURATION * b.double().norm():
            return [
                "This CPU has no VNNI, so sums saturate in a default onnxruntime session, and its outputs are wrong. "
                'To run the file on such a CPU, set the session entry "session.x64quantprecision" to "1", or quantize '
                "with Int8(reduce_range=True), which is --reduce-range."
            ]
    return []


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


def _doubts(errors: list[float], outputs: int) -> list[str]:
    """Say why these errors tell little, if they do."""
    found = []
    if len(errors) < outputs:
        found.append(f"{outputs - len(errors)} of the outputs are integers or vary in shape, and were not verified.")
    if errors and max(errors) > _TELLING_ERROR:
        found.append(
            f"onnxruntime's outputs differ from the model's by {max(errors):.0%}. Rounding itself changes them about "
            "as much, so this cannot show that the file is right. Fine-tune the model, and check the file on your data."
        )
    return found
