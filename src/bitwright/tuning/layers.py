"""A layer's numbers as the chip gets them, and the way back from those to the model's parameters."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..qat.fold import effective_weights
from ..qat.plan import Plan, Site, Weights
from ..torch_internals import own_tensor


@dataclass(frozen=True, eq=False)
class Layer:
    site: Site
    spec: Weights
    weight: Tensor
    offset: Tensor | None  # the parameter through which the folded bias can be changed

    def folded(self) -> Tensor:
        return effective_weights(self.weight.detach(), None, self.spec.channels, self.spec.norm, self._gain())[
            0
        ].detach()

    @torch.no_grad()
    def set_folded(self, folded: Tensor) -> None:
        """A channel whose BatchNorm factor is zero keeps its weights."""
        ones = torch.ones_like(self.weight)
        factors = effective_weights(ones, None, self.spec.channels, self.spec.norm, self._gain())[0]
        unfolded = folded / factors
        self.weight.copy_(unfolded.where(unfolded.to(self.weight.dtype).isfinite(), self.weight))

    def anchors(self) -> Tensor:
        """The weights that would move the others' levels if they changed."""
        fmt, folded = self.spec.format, self.folded().float()
        return fmt.anchored(folded, fmt.weight_window(folded, self.spec.channels.groups, None))[1]

    def _gain(self) -> Tensor | None:
        return None if self.spec.gain is None else torch.tensor(self.spec.gain)


def editable_layers(model: nn.Module, plan: Plan) -> dict[Site, Layer]:
    """Those whose trainable parameters serve one call alone. The rest, and deconvolutions, are left to gradients."""
    names = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    specs = {site: site.weights for site in plan.sites if site.weights is not None}
    calls = Counter(module for spec in specs.values() for module in (spec.module, spec.norm))

    def own(module: nn.Module | None, name: str) -> Tensor | None:
        found = None if module is None or calls[module] > 1 else own_tensor(module, name)
        return found if found is not None and found.requires_grad and names[id(found)] == 1 else None

    layers = {}
    for site, spec in specs.items():
        if (weight := own(spec.module, "weight")) is not None and not spec.channels.transposed:
            beta = own(spec.norm, "bias")
            offset = own(spec.module, "bias") if beta is None else beta
            layers[site] = Layer(site, spec, weight, offset)
    return layers
