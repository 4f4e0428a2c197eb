"""The weights of all plain layers, folded and rounded together once a forward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels import weights as kernel
from ...kernels.layout import has_dense_rows
from ...torch_internals import has_hooks, own_tensors, version
from ..plan import Plan

_ZERO, _ONE = 0, 1  # where the kernel puts them among the vectors
_VECTORS = (("weight", _ONE), ("bias", _ZERO), ("running_mean", _ZERO), ("running_var", _ONE))


class Rounded(NamedTuple):
    """A layer's numbers for the forward, and the tensors that their gradients go to."""

    levels: Any
    rounded_bias: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    folds: Tensor | None = None  # set if backward must undo a fold
    first_channel: int = 0


class WeightLayout:
    """The part that never changes. It holds modules and not their tensors, which loading or moving may replace."""

    def __init__(self, plan: Plan) -> None:
        self.shapes: list[tuple[int, ...]] = []
        self.weights: list[tuple[nn.Module, str, bool]] = []
        self.vectors: list[tuple[nn.Module, str, bool]] = []
        self.norms: list[tuple[Any, float]] = []  # each with the eps that it had
        self.own: list[list[int]] = []  # which vectors are each layer's gamma, beta, mean, variance and bias, or -1
        eps: list[float] = []
        picks, sharers, position = [], [], 2
        for layer, site in enumerate(plan.batched):
            spec = site.weights
            assert spec is not None
            assert spec.module is not None
            count = spec.shape[0]
            self.shapes.append(spec.shape)
            self.weights.append((spec.module, "weight", _is_learned(spec.module, "weight")))
            self.norms.append((spec.norm, spec.norm.eps if spec.norm else 0.0))
            self.own.append([])
            columns = []
            for module, name, filler in [*((spec.norm, *each) for each in _VECTORS), (spec.module, "bias", _ZERO)]:
                present = module is not None and getattr(module, name, None) is not None
                self.own[-1].append(len(self.vectors) if present else -1)
                columns.append(torch.arange(position, position + count) if present else torch.full((count,), filler))
                if module is not None and present:
                    self.vectors.append((module, name, _is_learned(module, name)))
                    position += count
            picks.append(torch.stack([*columns, torch.full((count,), layer)]))
            sharing = count // spec.format.row_count(count, spec.channels.groups)
            sharers.append(len(eps) + torch.arange(count) // sharing * sharing)
            eps += [self.norms[-1][1]] * count
        self.table, owners = kernel.layer_table(self.shapes)
        self.constants = {}
        if self.shapes:
            self.constants = {
                "picks": torch.cat(picks, dim=1),
                "eps": torch.tensor(eps, dtype=torch.float32),
                "table": torch.tensor(self.table),
                "owners": torch.tensor(owners),
                "input_rows": torch.tensor([site.inputs[0][1].row for site in plan.batched]),
            }
            if plan.target.weight_format.clips:
                self.constants["sharers"] = torch.cat(sharers)


def _is_learned(module: nn.Module, name: str) -> bool:
    return isinstance(getattr(module, name), nn.Parameter)


class WeightBatch:
    def __init__(self, layout: WeightLayout, constants: dict[str, Tensor], units: Tensor, dtype: torch.dtype) -> None:
        """`units` has an entry for each quantizer. If any tensor is not as it was planned, the batch stays empty."""
        self.layout = layout
        self.dtype: torch.dtype | None = None
        self.weights: list[Any] = own_tensors(layout.weights)
        self.vectors: list[Any] = own_tensors(layout.vectors)
        if not set(map(type, self.weights + self.vectors)) <= {nn.Parameter, Tensor}:
            return
        for weight, shape in zip(self.weights, layout.shapes, strict=True):
            if weight.shape != shape or weight.dtype == torch.float64 or not has_dense_rows(weight):
                return
        picks, eps, table, owners = [constants[name] for name in ("picks", "eps", "table", "owners")]
        sharers, units = constants.get("sharers"), units[constants["input_rows"]]
        with torch.no_grad():
            self.joined, self.folds = kernel.fold_and_round(
                self.weights, self.vectors, picks, eps, table, owners, sharers, units, dtype
            )
        self.versions = [version(weight) for weight in self.weights]
        self.biases = self.folds[kernel.BIAS].split([shape[0] for shape in layout.shapes])
        self.dtype, self.vectors = dtype, [*self.vectors, None]

    def get(self, slot: int, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Rounded | None:
        """None unless the call uses the module's own tensors, and they cannot have changed since."""
        gamma, beta, mean, _, own_bias = self.layout.own[slot]
        if dtype != self.dtype or weight is not self.weights[slot] or bias is not self.vectors[own_bias]:
            return None
        folded, eps = self.layout.norms[slot]
        if folded is not None and folded.eps != eps:
            return None
        if has_hooks(self.layout.weights[slot][0]) or version(weight) != self.versions[slot]:
            return None
        place = self.layout.table[slot]
        levels = self.joined.as_strided(
            self.layout.shapes[slot], weight.stride(), place[kernel.FIRST_BLOCK] * kernel.BLOCK
        )
        if mean < 0:
            return Rounded(levels, None if bias is None else self.biases[slot], weight, bias)
        norm = (self.vectors[gamma], self.vectors[beta], self.folds, place[kernel.FIRST_CHANNEL])
        return Rounded(levels, self.biases[slot], weight, bias, *norm)
