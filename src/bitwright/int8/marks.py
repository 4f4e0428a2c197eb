"""Run PyTorch's ONNX exporter on a prepared model, with a mark wherever a quantized tensor belongs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats import Affine
from ..graph.inputs import call_model, tensors_in
from ..graph.nodes import CallKey
from ..graph.ops import Call
from ..io.onnx_export import cause_of, to_onnx_with_bounds
from ..plan.plan import Quantizer, Site, Weights
from ..runtime.executors import Executor, LayerWeights
from ..runtime.observers import Observers
from ..runtime.prepared import Runtime
from ..torch_internals import tree_map_only
from .ports import FreeAxes, ShapeError, with_batch

DOMAIN = "bitwright"
ACTIVATION, WEIGHT, BIAS, EMBEDDING = "Activation", "Weight", "Bias", "Embedding"  # each has the attribute `index`
FIX_SHAPES = "pass dynamic_batch=False, or fewer dynamic_axes."


@dataclass(frozen=True)
class Integers:
    """One layer's numbers. A scale is one value, or one for each output channel, which the weight has on `axis`."""

    site: Site
    weight: Tensor
    axis: int
    weight_scale: Tensor
    bias: Tensor | None
    bias_scale: Tensor | None


class IntegerLayers(dict[Site, Integers]):
    """Filled by a callback in a real forward, since a weight may be computed."""

    def __init__(self, as_products: Collection[CallKey], flattens: bool) -> None:
        """The convolutions `as_products` embed patches, and are written as a Linear. `flattens` is the engine's."""
        super().__init__()
        self.as_products, self.flattens = as_products, flattens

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
        axis = int(site.weights.channels.transposed and not _needs_reshape(site.weights))
        codes = site.weights.channels.outputs_first(codes) if axis else codes
        codes = codes.flatten(1) if site.call in self.as_products else codes
        if site.op.name == "linear" and operands[0].dim() > 2 and not self.flattens:
            codes, axis = codes.T, 1
        self[site] = Integers(site, codes, axis, scale, bias, bias_scale)


def _needs_reshape(spec: Weights) -> bool:
    """Return whether the weight has several scales, and no axis for them."""
    return spec.channels.transposed and spec.channels.groups > 1 and spec.format.per != "tensor"


class Marking(Executor):
    """Runs each site as the ONNX file will, with marks in place of quantizers and weights."""

    def __init__(self, layers: IntegerLayers, runtime: Runtime) -> None:
        super().__init__()
        self.embeddings, self.as_products, self.flattens = (
            list(runtime.plan.embeddings),
            layers.as_products,
            layers.flattens,
        )
        factors = {each: runtime.observers.smoothing_factors(each) for each in runtime.plan.smoothed.values()}
        self.factors = {each: x for each, x in factors.items() if (x != 1).any()}
        self.layers = {site.index: (index, each.bias is not None) for index, (site, each) in enumerate(layers.items())}
        steps = [step for site in layers if site.weights is not None for step in site.weights.fold.steps]
        self.positions = {step.call: step.position for step in steps}

    def quantize(self, x: Tensor, quantizer: Quantizer, site: Site | None = None) -> Tensor:
        return _mark(ACTIVATION, quantizer.row, x, x.shape)

    def smoothing(self, quantizer: Quantizer, observers: Observers) -> Tensor | None:
        return self.factors.get(quantizer)

    def embedded(self, path: str, rows: Tensor, args: Sequence[Any]) -> Tensor:
        return _mark(EMBEDDING, self.embeddings.index(path), args[0], rows.shape)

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
        if site.call in self.as_products:
            (outputs, channels, tall, wide), (height, width) = spec.shape, x.shape[-2:]
            rows, columns = height // tall, width // wide
            tiles = x[..., : rows * tall, : columns * wide].reshape(-1, channels, rows, tall, columns, wide)
            source = self.quantize(
                tiles.permute(0, 2, 4, 1, 3, 5).reshape(-1, channels * tall * wide), site.inputs[0][1]
            )
            bias = _mark(BIAS, index, source, (outputs,)) if has_bias else None
            y = F.linear(source, _mark(WEIGHT, index, source, (outputs, source.shape[1])), bias)
            return y.reshape(*x.shape[:-3], rows, columns, outputs).movedim(-1, -3).contiguous()
        if site.op.name == "linear" and x.dim() > 2 and not self.flattens:
            source = self.quantize(x, site.inputs[0][1])
            y = source @ _mark(WEIGHT, index, source, spec.shape[::-1])
            return y + _mark(BIAS, index, source, spec.shape[:1]) if has_bias else y
        flattens = site.op.name == "linear" and x.dim() != 2
        source = self.quantize(x.reshape(-1, spec.shape[1]) if flattens else x, site.inputs[0][1])
        groups, (first, second, *kernel) = spec.channels.groups, spec.shape
        shape = (second * groups, first // groups, *kernel) if spec.channels.transposed else spec.shape
        if _needs_reshape(spec):
            weight = spec.channels.outputs_first(_mark(WEIGHT, index, source, shape))
        else:
            weight = _mark(WEIGHT, index, source, spec.shape)
        y = call.run_on([source, weight, _mark(BIAS, index, source, shape[:1]) if has_bias else None])
        return y.reshape(*x.shape[:-1], shape[0]) if flattens else y


def _mark(kind: str, index: int, x: Tensor, shape: Any) -> Tensor:
    """Return a placeholder op. A weight's reads x too, so that the exporter does not fold it as a constant."""
    dtype = torch.float32 if kind == EMBEDDING else x.dtype
    marked = torch.onnx.ops.symbolic(f"{DOMAIN}::{kind}", [x], {"index": index}, dtype=dtype, shape=shape, version=1)
    return marked.to(x.device)  # it is always made on the CPU


class _Flat(nn.Module):
    """Takes and gives only tensors, whatever the model does."""

    def __init__(self, model: nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.fill = lambda tensors: tree_map_only(Tensor, lambda _: next(tensors), arguments)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors_in(call_model(self.model, self.fill(iter(tensors))))


def traced(model: nn.Module, arguments: tuple[Any, ...], axes: FreeAxes, opset: int) -> tuple[Any, list[int]]:
    """Return the ONNX model, with its marks, and the sizes just past those for which it holds."""
    examples = with_batch(tensors_in(arguments), axes, 2)
    try:
        proto, bounds = to_onnx_with_bounds(_Flat(model, arguments), examples, [own or None for own in axes], opset)
    except torch.onnx.OnnxExporterError as error:
        cure = f"If the model takes only one size, {FIX_SHAPES} " if any(axes) else ""
        raise ShapeError(
            f"PyTorch cannot export this model to ONNX, so nothing was written: {cause_of(error)}\n"
            f"{cure}If it branches on its data, export the part before that."
        ) from error
    for port, own in zip(proto.graph.input, axes, strict=True):
        for axis, name in own.items():
            # A batch axis was only guessed for the other inputs.
            if not port.type.tensor_type.shape.dim[axis].dim_param and (axis or own is axes[0]):
                raise ShapeError(
                    f"The model fixes the size of {name!r}, so nothing was written. To keep it, {FIX_SHAPES}"
                )
    return proto, bounds
