"""Runs a prepared model for PyTorch's ONNX exporter, with a mark wherever a quantized tensor belongs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..capture.ops import Call
from ..formats import Affine
from ..qat.executors import Context, Executor, Reference
from ..qat.plan import Quantizer, Site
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


class Collecting(Reference):
    """A real forward, since a weight may be computed."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.layers: dict[Site, Integers] = {}

    def rounded_weights(self, site: Site, call: Call, x: Tensor) -> tuple[Tensor, Tensor | None]:
        spec, (folded, folded_bias) = site.weights, self.folded_weights(site, call, x)
        assert spec is not None
        fmt = spec.format
        assert isinstance(fmt, Affine)
        levels, rows = self.levels_for(site, folded, folded_bias), spec.channels.outputs_first(folded)

        def spread(scales: Tensor) -> Tensor:
            return scales.reshape(()) if len(scales) == 1 else scales.repeat_interleave(len(rows) // len(scales))

        bias = bias_scale = None
        if folded_bias is not None and levels.bias_steps is not None:
            bias_scale = spread(levels.bias_steps)
            bias = (folded_bias / bias_scale).round().int()
        self.layers[site] = Integers(site, fmt.encode(rows, levels.z), spread(fmt.unit(levels.z)), bias, bias_scale)
        return super().rounded_weights(site, call, x)


class Marking(Executor):
    def __init__(self, layers: dict[Site, Integers]) -> None:
        super().__init__(live=False)
        self.layers = {site: (index, each.bias is not None) for index, (site, each) in enumerate(layers.items())}

    def rounded(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        return _mark(ACTIVATION, quantizer.row, x, x.shape)

    def run(self, site: Site, call: Call) -> Any:
        operands = call.operands()
        if site.folded_into is not None:
            result = operands[0]
        elif site.weights is not None:
            result = self._weighted(site, call, operands[0])
        elif site.inputs or call.in_place:
            for position, quantizer in site.inputs:
                operands[position] = self.rounded(operands[position], quantizer)
            result = call.run_on(operands)
        else:
            result = call.run()
        if site.result is not None:
            result = self.rounded(result, site.result)
        return call.operands()[0].copy_(result) if call.in_place else result

    def _weighted(self, site: Site, call: Call, x: Tensor) -> Tensor:
        spec, (index, has_bias) = site.weights, self.layers[site]
        assert spec is not None
        # Engines run a Linear in integers only as a product of two matrices.
        flattens = site.kind == "linear" and x.dim() != 2
        source = self.rounded(x.reshape(-1, spec.shape[1]) if flattens else x, site.inputs[0][1])
        groups, (first, second, *kernel) = spec.channels.groups, spec.shape
        shape = (second * groups, first // groups, *kernel) if spec.channels.transposed else spec.shape
        weight = spec.channels.outputs_first(_mark(WEIGHT, index, source, shape))
        y = call.run_on([source, weight, _mark(BIAS, index, source, shape[:1]) if has_bias else None])
        return y.reshape(*x.shape[:-1], shape[0]) if flattens else y


def _mark(kind: str, index: int, x: Tensor, shape: Any) -> Tensor:
    """A weight's mark reads x too, so that it is taken for no constant."""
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
