"""Run PyTorch's ONNX exporter on a prepared model, with a mark wherever a quantized tensor belongs."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import ExportError
from ..formats import Affine
from ..graph.inputs import call_model, keywords_of, tensors_in
from ..graph.ops import OPS_BY_FUNCTION, Call
from ..plan.plan import Quantizer, Site
from ..runtime.executors import Executor, LayerWeights
from ..torch_internals import is_jit_tracing, tree_map_only

DOMAIN = "bitwright"
ACTIVATION, WEIGHT, BIAS = "Activation", "Weight", "Bias"  # each has the attribute `index`

OPSET = 18
# onnx2torch writes some ops back whole, which keeps shapes dynamic but drops the marks inside. These need their marks.
_ROUNDING = {"GlobalAveragePool", "Max", "Mean", "Min", "PRelu", "ReduceSum", "Sum"}


class BatchError(ExportError):
    """A failure that a fixed batch size may cure. Wrong outputs are not one."""


@dataclass(frozen=True)
class Integers:
    """One layer's numbers. The weight has its output channels first, and a scale is one value or one for each."""

    site: Site
    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    bias_scale: Tensor | None


class IntegerLayers(dict[Site, Integers]):
    """Filled by a callback in a real forward, since a weight may be computed."""

    def collect(self, site: Site, call: Call, operands: list[Any], weights: LayerWeights | None, y: Any) -> None:
        if site.weights is None or weights is None:
            return
        fmt, rows = site.weights.format, site.weights.channels.outputs_first(weights.folded)
        assert isinstance(fmt, Affine)

        def spread(scales: Tensor) -> Tensor:
            return scales.reshape(()) if len(scales) == 1 else scales.repeat_interleave(len(rows) // len(scales))

        bias = bias_scale = None
        if weights.folded_bias is not None and weights.bias_scale is not None:
            bias_scale = spread(weights.bias_scale)
            bias = (weights.folded_bias / bias_scale).round().int()
        codes, scale = fmt.encode(rows, weights.qparams), spread(fmt.scale(weights.qparams))
        self[site] = Integers(site, codes, scale, bias, bias_scale)


class Marking(Executor):
    """Runs each site as the ONNX file will, with marks in place of quantizers and weights."""

    def __init__(self, layers: IntegerLayers) -> None:
        super().__init__()
        self.layers = {site.index: (index, each.bias is not None) for index, (site, each) in enumerate(layers.items())}
        steps = [step for site in layers if site.weights is not None for step in site.weights.fold.steps]
        self.positions = {step.call: step.position for step in steps}

    def quantize(self, x: Tensor, quantizer: Quantizer, site: Site | None = None) -> Tensor:
        return _mark(ACTIVATION, quantizer.row, x, x.shape)

    def run(self, site: Site, call: Call) -> Any:
        operands = call.operands()
        if site.folded_into is not None:
            result = operands[self.positions[site.call]]
        elif site.weights is not None:
            result = self._weighted(site, call, operands[0])
        elif site.inputs or call.in_place:
            for position, quantizer in site.inputs:
                operands[position] = self.quantize(operands[position], quantizer)
            result = call.run_on(operands)
        else:
            result = call.run()
        if site.output is not None:
            result = self.quantize(result, site.output)
        return call.operands()[0].copy_(result) if call.in_place else result

    def _weighted(self, site: Site, call: Call, x: Tensor) -> Tensor:
        spec, (index, has_bias) = site.weights, self.layers[site.index]
        assert spec is not None
        # Engines run a Linear in integers only as a product of two matrices.
        flattens = site.op.name == "linear" and x.dim() != 2
        source = self.quantize(x.reshape(-1, spec.shape[1]) if flattens else x, site.inputs[0][1])
        groups, (first, second, *kernel) = spec.channels.groups, spec.shape
        shape = (second * groups, first // groups, *kernel) if spec.channels.transposed else spec.shape
        weight = spec.channels.outputs_first(_mark(WEIGHT, index, source, shape))
        y = call.run_on([source, weight, _mark(BIAS, index, source, shape[:1]) if has_bias else None])
        return y.reshape(*x.shape[:-1], shape[0]) if flattens else y


def _mark(kind: str, index: int, x: Tensor, shape: Any) -> Tensor:
    """Return a placeholder op. A weight's reads x too, so that the exporter does not fold it as a constant."""
    if is_jit_tracing():
        return _TracedMark.apply(x, kind, index, None if kind == ACTIVATION else tuple(shape))
    marked = torch.onnx.ops.symbolic(f"{DOMAIN}::{kind}", [x], {"index": index}, dtype=x.dtype, shape=shape, version=1)
    return marked.to(x.device)  # it is always made on the CPU


class _TracedMark(torch.autograd.Function):
    """The same for the older exporter, which runs the model on real tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, index: int, shape: tuple[int, ...] | None) -> Tensor:
        return x.clone() if shape is None else x.new_zeros(shape)

    @staticmethod
    def symbolic(graph: Any, x: Any, kind: str, index: int, shape: tuple[int, ...] | None) -> Any:
        described = x.type() if shape is None else x.type().with_sizes(list(shape))
        return graph.op(f"{DOMAIN}::{kind}", x, index_i=index).setType(described)


class _Respelling(TorchFunctionMode):
    """Replaces the calls that the exporter refuses or gets wrong."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = OPS_BY_FUNCTION.get(func)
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


class _Flat(nn.Module):
    """Takes and gives only tensors, whatever the model does."""

    def __init__(self, model: nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.fill = lambda tensors: tree_map_only(Tensor, lambda _: next(tensors), arguments)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        with _Respelling():
            return tensors_in(call_model(self.model, self.fill(iter(tensors))))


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
    names = {"input_names": _input_names(arguments), "output_names": _names("output", outputs)}
    # A model that was converted from ONNX keeps its shapes in tensors, which only the older exporter can read.
    export = _by_torchscript if _is_from_onnx2torch(model) else _by_export
    try:
        with _quiet():
            proto = export(_Flat(model, arguments), examples, axes, names)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        cure = "If the model takes only one batch size, pass dynamic_batch=False. " if dynamic_batch else ""
        raise BatchError(
            f"PyTorch cannot export this model to ONNX, so nothing was written: {cause}\n"
            f"{cure}If it branches on its data, export the part before that."
        ) from error
    if dynamic_batch and not proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise BatchError("The model fixes its batch size, so nothing was written. Pass dynamic_batch=False.")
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


def _input_names(arguments: tuple[Any, ...]) -> list[str]:
    """Keyword arguments keep their names."""
    by_name = [each for name, given in keywords_of(arguments).items() for each in _names(name, len(tensors_in(given)))]
    return by_name or _names("input", len(tensors_in(arguments)))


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
