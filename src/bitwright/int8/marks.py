"""Run a prepared model for PyTorch's ONNX exporter, with a mark wherever a quantized tensor belongs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..formats import Affine
from ..graph.ops import Call
from ..plan.plan import Quantizer, Site
from ..runtime.executors import Executor, LayerWeights
from ..torch_internals import is_jit_tracing

DOMAIN = "bitwright"
ACTIVATION, WEIGHT, BIAS = "Activation", "Weight", "Bias"  # each has the attribute `index`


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

    def quantize(self, x: Tensor, quantizer: Quantizer, site: Site | None = None) -> Tensor:
        return _mark(ACTIVATION, quantizer.row, x, x.shape)

    def run(self, site: Site, call: Call) -> Any:
        operands = call.operands()
        if site.folded_into is not None:
            result = operands[0]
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
