"""The weights of all plain layers, folded and rounded together once a forward."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...kernels import weights as kernel
from ...torch_internals import own_tensor
from ..plan import Plan, Site

_ZERO, _ONE = 0, 1  # where the kernel puts them among the vectors
_VECTORS = (("weight", _ONE), ("bias", _ZERO), ("running_mean", _ZERO), ("running_var", _ONE))


class Rounded(NamedTuple):
    """A layer's numbers for the forward, and the tensors that their gradients go to."""

    levels: Tensor
    rounded_bias: Tensor | None
    weight: Tensor
    bias: Tensor | None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    folds: Tensor | None = None  # set if backward must undo a fold
    first_channel: int = 0


class WeightLayout:
    """The part that never changes. It holds modules and not their tensors, which loading or moving may replace."""

    def __init__(self, plan: Plan) -> None:
        self.layers: list[tuple[nn.Module, tuple[int, ...]]] = []
        self.vectors: list[tuple[nn.Module, str]] = []
        self.own: list[list[int | None]] = []  # for each layer, which vectors are its gamma, beta, mean, variance and bias
        picks, eps, position = [], [], 2
        for layer, site in enumerate(plan.batched):
            spec = site.weights
            assert spec is not None
            assert spec.module is not None
            count = spec.shape[0]
            self.layers.append((spec.module, spec.shape))
            self.own.append([])
            columns = []
            for module, name, filler in [*((spec.norm, *each) for each in _VECTORS), (spec.module, "bias", _ZERO)]:
                present = module is not None and getattr(module, name, None) is not None
                self.own[-1].append(len(self.vectors) if present else None)
                columns.append(torch.arange(position, position + count) if present else torch.full((count,), filler))
                if module is not None and present:
                    self.vectors.append((module, name))
                    position += count
            picks.append(torch.stack([*columns, torch.full((count,), layer)]))
            eps += [spec.norm.eps if spec.norm else 0.0] * count
        self.table, owners = kernel.layer_table([shape for _, shape in self.layers])
        self.constants = {}
        if self.layers:
            self.constants = {
                "picks": torch.cat(picks, dim=1),
                "eps": torch.tensor(eps, dtype=torch.float32),
                "table": torch.tensor(self.table),
                "owners": torch.tensor(owners),
                "input_rows": torch.tensor([site.inputs[0][1].row for site in plan.batched]),
            }


class WeightBatch:
    def __init__(self, layout: WeightLayout, constants: dict[str, Tensor], levels: Tensor, dtype: torch.dtype) -> None:
        """`levels` has a row for each quantizer. If any tensor is not as it was planned, the batch stays empty."""
        self.layout, self.dtype = layout, dtype
        weights = [own_tensor(module, "weight") for module, _ in layout.layers]
        vectors = [own_tensor(module, name) for module, name in layout.vectors]
        self.weights = [each for each in weights if each is not None and _is_plain(each, levels)]
        self.vectors = [each for each in vectors if each is not None and _is_plain(each, levels)]
        self.usable = (len(self.weights), len(self.vectors)) == (len(weights), len(vectors)) and all(
            weight.shape == shape and _has_dense_rows(weight)
            for weight, (_, shape) in zip(self.weights, layout.layers, strict=True)
        )
        if self.usable:
            tables = [constants[name] for name in ("picks", "eps", "table", "owners")]
            units = levels[:, 0][constants["input_rows"]]
            with torch.no_grad():
                self.joined, self.folds = kernel.fold_and_round(self.weights, self.vectors, *tables, units, dtype)
            self.biases = self.folds[kernel.BIAS].split([shape[0] for _, shape in layout.layers])

    def get(self, site: Site, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Rounded | None:
        """None if the call uses other tensors than the module's own, as after pruning or a parametrization."""
        assert site.weights is not None
        slot = site.weights.slot
        if not self.usable or dtype != self.dtype or weight is not self.weights[slot]:
            return None
        gamma, beta, _, _, own_bias = [None if at is None else self.vectors[at] for at in self.layout.own[slot]]
        if bias is not own_bias:
            return None
        place = self.layout.table[slot]
        levels = self.joined.as_strided(weight.shape, weight.stride(), place[kernel.FIRST_BLOCK] * kernel.BLOCK)
        if site.weights.norm is None:
            return Rounded(levels, None if bias is None else self.biases[slot], weight, bias)
        return Rounded(levels, self.biases[slot], weight, bias, gamma, beta, self.folds, place[kernel.FIRST_CHANNEL])


def _is_plain(x: Tensor, like: Tensor) -> bool:
    return type(x) in (nn.Parameter, Tensor) and x.dtype != torch.float64 and x.device == like.device


def _has_dense_rows(weight: Tensor) -> bool:
    if weight.is_contiguous():
        return True
    layout = torch.channels_last_3d if weight.dim() == 5 else torch.channels_last
    return weight.is_contiguous(memory_format=layout)
