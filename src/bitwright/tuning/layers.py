"""A layer's folded weights, and the way back from those to the model's parameters."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..plan.folding import Vectors, fold_weights
from ..plan.plan import Site, Weights
from ..runtime.prepared import runtime_of
from ..torch_internals import own_tensor


@dataclass(frozen=True, eq=False)
class TunableLayer:
    """A layer whose folded weights a stage can read and set."""

    spec: Weights
    weight: Tensor
    vectors: Vectors | None
    norm: nn.Module | None  # the BatchNorm that is folded in
    offset: Tensor | None  # the parameter through which the folded bias can be changed
    smoothing: Tensor | None  # a factor on each input channel

    def folded(self) -> Tensor:
        return self._fold(self.weight.detach()).detach()

    @torch.no_grad()
    def set_folded(self, folded: Tensor) -> None:
        """Write the weight that folds to this. A channel whose BatchNorm factor is zero keeps its weights."""
        merged = self._fold(torch.zeros_like(self.weight))  # what other branches add
        unfolded = (folded - merged) / (self._fold(torch.ones_like(self.weight)) - merged)
        self.weight.copy_(unfolded.where(unfolded.to(self.weight.dtype).isfinite(), self.weight))

    def anchors(self) -> Tensor:
        """Return which weights would move the others' levels if they changed."""
        fmt, folded = self.spec.format, self.folded().float()
        return fmt.anchored(folded, fmt.weight_qparams(folded, self.spec.channels.groups))[1]

    def _fold(self, weight: Tensor) -> Tensor:
        scales = self.smoothing if self.spec.input_scales is None else torch.tensor(self.spec.input_scales)
        return fold_weights(weight, None, self.spec.channels, self.vectors, scales)[0]


def tunable_layers(model: nn.Module) -> dict[Site, TunableLayer]:
    """Return the layers whose trainable parameters serve one call alone. The rest, and deconvolutions, are left out."""
    runtime = runtime_of(model)
    holders = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    specs = {site: site.weights for site in runtime.plan.sites if site.weights is not None}
    paths = {site: (site.module if spec.are_own else None, spec.fold.norm) for site, spec in specs.items()}
    calls = Counter(path for pair in paths.values() for path in pair)

    def own(path: str | None, name: str) -> Tensor | None:
        found = None if path is None or calls[path] > 1 else own_tensor(runtime.modules[path], name)
        return found if found is not None and found.requires_grad and holders[id(found)] == 1 else None

    layers = {}
    for site, (layer, norm) in paths.items():
        if (weight := own(layer, "weight")) is not None and not specs[site].channels.transposed:
            spec, module = specs[site], None if norm is None else runtime.modules[norm]
            beta = own(norm, "bias")
            offset = own(layer, "bias") if beta is None else beta
            smoothing = None if site.smoothed is None else runtime.observers.smoothing_factors(site.smoothed)
            layers[site] = TunableLayer(
                spec, weight, spec.fold.bound(runtime.modules, weight.device), module, offset, smoothing
            )
    return layers
