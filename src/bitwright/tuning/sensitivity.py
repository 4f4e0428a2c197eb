"""Estimate how much of a model's error each op's rounding causes, from a few passes and not one for each op.

Each rounding error is added once more, times a factor that is zero. The gradient of a random projection of the outputs
by that factor is the error's own effect on the projection, to first order, and its square estimates the squared effect.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.inputs import Inputs
from ..graph.ops import Call
from ..plan.plan import Quantizer, Site
from ..runtime.batches import owned
from ..runtime.executors import Callbacks, LayerWeights
from ..runtime.prepared import runtime_of
from .loss import gradients, loss_weights, power_sums
from .teacher import ends_of

_PROJECTIONS = 3
_ACTIVATIONS, _WEIGHTS = range(2)


def sensitivities(model: nn.Module, batches: Sequence[Inputs]) -> dict[Site, tuple[float, float]]:
    """Return each site's relative squared error from its activations and from its weights. Call it in eval mode."""
    runtime = runtime_of(model)
    totals: dict[Site, list[float]] = defaultdict(lambda: [0.0, 0.0])
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        sums = torch.stack([power_sums(ends_of(model, each)) for each in batches]).sum(0)
    scales = loss_weights(sums).sqrt().tolist()
    for inputs in batches:
        with torch.inference_mode(False), torch.enable_grad():
            probes = _Probes()
            with runtime.measuring(Callbacks(None, probes.activation, probes.after), runtime.eval_qparams()):
                ends = [y.float() for y in ends_of(model, owned(inputs))]
            for _ in range(_PROJECTIONS):
                signs = [
                    torch.randn(y.shape, generator=rng).sign().to(y) * scale
                    for y, scale in zip(ends, scales, strict=True)
                ]
                if (effects := gradients(ends, probes.factors, signs, retain_graph=True)) is None:
                    return {}
                squares = torch.stack([each.float().square().sum() for each in effects]).nan_to_num(0.0, 0.0).tolist()
                for (site, part), square in zip(probes.causes, squares, strict=True):
                    totals[site][part] += square / _PROJECTIONS
    return {site: (parts[_ACTIVATIONS], parts[_WEIGHTS]) for site, parts in totals.items()}


class _Probes:
    """Callbacks that add each rounding error again, times a factor of zero."""

    def __init__(self) -> None:
        self.factors: list[Tensor] = []
        self.causes: list[tuple[Site, int]] = []

    def activation(self, site: Site | None, quantizer: Quantizer, x: Tensor, rounded: Tensor) -> Tensor | None:
        if site is None or quantizer in site.inner:  # a rewrite's errors count together, in `after`
            return None
        return self._probed(rounded, rounded.detach() - x.detach(), site, _ACTIVATIONS)

    def after(self, site: Site, call: Call, operands: list[Any], weights: LayerWeights | None, y: Any) -> Tensor | None:
        if weights is None and site.rewrite is None:
            return None
        with torch.no_grad():
            if weights is None:
                error = y - call.run_on(operands)
            else:
                dtype = call.arguments()["weight"].dtype
                error = call.run_on([operands[0], (weights.rounded.to(dtype) - weights.folded).to(dtype), None])
        return self._probed(y, error, site, _ACTIVATIONS if weights is None else _WEIGHTS)

    def _probed(self, y: Tensor, error: Tensor, site: Site, part: int) -> Tensor:
        if not y.dim():
            return y
        factor = y.new_zeros(len(y), *[1] * (y.dim() - 1), requires_grad=True)  # examples count apart
        self.factors.append(factor)
        self.causes.append((site, part))
        return torch.addcmul(y, factor, error)
