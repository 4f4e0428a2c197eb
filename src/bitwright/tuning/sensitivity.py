"""How much of a model's error each op's rounding causes, from a few passes and not one for each op.

Each rounding error is added once more, times a factor that is zero. The gradient of a random projection of the outputs
by that factor is the error's own effect on the projection, to first order, and its square estimates the squared effect.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.ops import Call
from ..qat.batches import Inputs, owned
from ..qat.executors import Context, Forms, Reference
from ..qat.plan import Quantizer, Site
from ..qat.simulation import required_simulation
from ..store import Coded
from .judge import error_weights, gradients, power_sums
from .teacher import ends_of

_PROJECTIONS = 3
_ACTIVATIONS, _WEIGHTS = range(2)


def blame(model: nn.Module, batches: Sequence[Inputs]) -> dict[Site, tuple[float, float]]:
    """For each site, the relative squared error from its activations and from its weights. Call it in eval mode."""
    simulation = required_simulation(model)
    totals: dict[Site, list[float]] = defaultdict(lambda: [0.0, 0.0])
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        scales = (
            error_weights(torch.stack([power_sums(ends_of(model, each)) for each in batches]).sum(0)).sqrt().tolist()
        )
    for inputs in batches:
        with torch.inference_mode(False), torch.enable_grad():
            probe = _Marking(simulation.fixed_context())
            with simulation.probing(probe):
                ends = [y.float() for y in ends_of(model, owned(inputs))]
            for _ in range(_PROJECTIONS):
                signs = [
                    torch.randn(y.shape, generator=rng).sign().to(y) * scale
                    for y, scale in zip(ends, scales, strict=True)
                ]
                if (effects := gradients(ends, probe.factors, signs, keep=True)) is None:
                    return {}
                squares = torch.stack([each.float().square().sum() for each in effects]).nan_to_num(0.0, 0.0).tolist()
                for (site, part), square in zip(probe.causes, squares, strict=True):
                    totals[site][part] += square / _PROJECTIONS
    return {site: (parts[_ACTIVATIONS], parts[_WEIGHTS]) for site, parts in totals.items()}


class _Marking(Reference):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.factors: list[Tensor] = []
        self.causes: list[tuple[Site, int]] = []
        self.site: Site | None = None  # the one that is running
        self.weight_error: Tensor | None = None

    def _marked(self, y: Tensor, error: Tensor, part: int) -> Tensor:
        if self.site is None or not y.dim():
            return y
        factor = y.new_zeros(len(y), *[1] * (y.dim() - 1), requires_grad=True)  # examples count apart
        self.factors.append(factor)
        self.causes.append((self.site, part))
        return torch.addcmul(y, factor, error.detach())

    def run(self, site: Site, call: Call) -> Any:
        self.site = site
        return super().run(site, call)

    def take(self, x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Coded | None]:
        rounded = super().take(x, quantizer)[0]
        return self._marked(rounded, rounded.detach() - x.detach(), _ACTIVATIONS), None

    def rewritten(self, site: Site, call: Call, operands: list[Any], forms: Forms) -> Tensor:
        y = super().rewritten(site, call, operands, forms)
        with torch.no_grad():
            error = y - call.run_on(operands)
        return self._marked(y, error, _ACTIVATIONS)

    def run_weighted(self, site: Site, call: Call, x: Tensor, forms: Forms) -> Tensor:
        with torch.no_grad():
            levels = self.rounded_weights(site, call, x)[0]
            change = (levels - self.folded_weights(site, call, x)[0]).to(levels.dtype)
            self.weight_error = call.run_on([x, change, None])
        return super().run_weighted(site, call, x, forms)

    def until_normalized(self, site: Site, y: Tensor) -> Tensor:
        assert self.weight_error is not None
        return super().until_normalized(site, self._marked(y, self.weight_error, _WEIGHTS))
