"""Run PyTorch's ONNX exporter on a prepared model, with a mark wherever a quantized tensor belongs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExportError
from ..formats import Affine
from ..graph.inputs import call_model, keywords_of, tensors_in
from ..graph.ops import Call
from ..io.onnx_export import cause_of, numbered, to_onnx
from ..plan.plan import Quantizer, Site
from ..runtime.executors import Executor, LayerWeights
from ..torch_internals import tree_map_only

DOMAIN = "bitwright"
ACTIVATION, WEIGHT, BIAS = "Activation", "Weight", "Bias"  # each has the attribute `index`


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
    marked = torch.onnx.ops.symbolic(f"{DOMAIN}::{kind}", [x], {"index": index}, dtype=x.dtype, shape=shape, version=1)
    return marked.to(x.device)  # it is always made on the CPU


class _Flat(nn.Module):
    """Takes and gives only tensors, whatever the model does."""

    def __init__(self, model: nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.fill = lambda tensors: tree_map_only(Tensor, lambda _: next(tensors), arguments)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors_in(call_model(self.model, self.fill(iter(tensors))))


def _is_batched(x: Tensor, tensors: list[Tensor]) -> bool:
    """Return whether x has the batch axis: the first input's first, and that of every other that is as long."""
    return x.dim() > 0 and x.shape[:1] == tensors[0].shape[:1]


def with_batch(tensors: list[Tensor], count: int) -> list[Tensor]:
    return [torch.cat([x[:1]] * count) if _is_batched(x, tensors) else x.clone() for x in tensors]


def traced(model: nn.Module, arguments: tuple[Any, ...], dynamic_batch: bool) -> Any:
    """Return the ONNX model, with its marks."""
    tensors = tensors_in(arguments)
    # The tracer takes a length of 1 for fixed.
    examples = with_batch(tensors, 2) if dynamic_batch else [x.clone() for x in tensors]
    axes = [{0: "batch"} if dynamic_batch and _is_batched(x, tensors) else None for x in tensors]
    try:
        proto = to_onnx(_Flat(model, arguments), examples, axes)
    except torch.onnx.OnnxExporterError as error:
        cure = "If the model takes only one batch size, pass dynamic_batch=False. " if dynamic_batch else ""
        raise BatchError(
            f"PyTorch cannot export this model to ONNX, so nothing was written: {cause_of(error)}\n"
            f"{cure}If it branches on its data, export the part before that."
        ) from error
    if dynamic_batch and not proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise BatchError("The model fixes its batch size, so nothing was written. Pass dynamic_batch=False.")
    return proto


def input_names(arguments: tuple[Any, ...]) -> list[str]:
    """Keyword arguments keep their names."""
    by_name = [
        each for name, given in keywords_of(arguments).items() for each in numbered(name, len(tensors_in(given)))
    ]
    return by_name or numbered("input", len(tensors_in(arguments)))
