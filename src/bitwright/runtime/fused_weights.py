"""Fold and round the weights of all plain layers together, once a forward."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats.base import scale_count
from ..kernels import weights as kernel
from ..kernels.gfpq import MIN_CHANNEL_SHARE
from ..kernels.strides import has_dense_rows
from ..plan.plan import Site
from ..torch_internals import has_hooks, own_tensors, version

_ZERO, _ONE = 0, 1  # where the kernel puts them among the vectors
_NORM_VECTORS = (("weight", _ONE), ("bias", _ZERO), ("running_mean", _ZERO), ("running_var", _ONE))


class ChainWeights(NamedTuple):
    """A layer's rounded weight and bias, and the tensors that their gradients go to."""

    rounded: Any
    rounded_bias: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    folds: Tensor | None = None  # set if backward must undo a fold
    first_channel: int = 0
    qparams: Tensor | None = None  # for each channel, if backward is to keep `rounded` as codes


class WeightIndex:
    """Says where each layer's tensors are. It holds modules and not tensors, which loading or moving may replace."""

    def __init__(self, sites: Sequence[Site], modules: Mapping[str, Any]) -> None:
        self.shapes: list[tuple[int, ...]] = []
        self.weights: list[tuple[nn.Module, str, bool]] = []
        self.vectors: list[tuple[nn.Module, str, bool]] = []
        self.norms: list[tuple[Any, float]] = []  # each with the eps that it had
        self.own: list[list[int]] = []  # which vectors are each layer's gamma, beta, mean, variance and bias, or -1
        eps: list[float] = []
        picks, sharers, min_shares, bits, is_affine, position = [], [], [], [], False, 2
        for layer, site in enumerate(sites):
            spec = site.weights
            assert spec is not None
            owner, count = modules[site.module], spec.shape[0]
            norm = None if spec.fold.norm is None else modules[spec.fold.norm]
            self.shapes.append(spec.shape)
            self.weights.append((owner, "weight", _is_parameter(owner, "weight")))
            self.norms.append((norm, 0.0 if norm is None else norm.eps))
            self.own.append([])
            columns = []
            for module, name, filler in [*((norm, *each) for each in _NORM_VECTORS), (owner, "bias", _ZERO)]:
                present = getattr(module, name, None) is not None
                self.own[-1].append(len(self.vectors) if present else -1)
                columns.append(torch.arange(position, position + count) if present else torch.full((count,), filler))
                if module is not None and present:
                    self.vectors.append((module, name, _is_parameter(module, name)))
                    position += count
            picks.append(torch.stack([*columns, torch.full((count,), layer)]))
            is_affine, groups = spec.format.weight_kernel == "int8", spec.channels.groups
            has_floor = spec.format.per == "channel" and not is_affine
            sharing = count // (groups if has_floor else scale_count(spec.format, count, groups))
            min_shares += [MIN_CHANNEL_SHARE if has_floor else 1.0] * count
            bits += [spec.format.bits] * count
            sharers.append(len(eps) + torch.arange(count) // sharing * sharing)
            eps += [self.norms[-1][1]] * count
        self.affine_widths = sorted(set(bits)) if is_affine else []
        self.table, owners = kernel.layer_table(self.shapes)
        # Each layer's biases start on 16 bytes. Other addresses would take Triton's slow launch, and a slower kernel.
        self.bias_pieces: list[int] = []  # the lengths of the layers' biases, and of the gaps between them
        self.bias_numbers: list[int] = []  # each layer's piece
        places: list[int] = []
        for (count, *_), entry in zip(self.shapes, self.table, strict=True):
            first, gap = entry[kernel.FIRST_CHANNEL], -count % 4
            self.bias_numbers.append(len(self.bias_pieces))
            self.bias_pieces += [count, gap] if gap else [count]
            places += [*range(first, first + count), *[first] * gap]
        self.constants = {}
        if sites:
            self.constants = {
                "picks": torch.cat(picks, dim=1),
                "eps": torch.tensor(eps, dtype=torch.float32),
                "table": torch.tensor(self.table),
                "owners": torch.tensor(owners),
                "input_rows": torch.tensor([site.inputs[0][1].row for site in sites]),
                "bias_places": torch.tensor(places),
                "sharers": torch.cat(sharers),
                "min_shares": torch.tensor(min_shares, dtype=torch.float32),
                "bits": torch.tensor(bits),
            }


def _is_parameter(module: nn.Module, name: str) -> bool:
    return isinstance(getattr(module, name), nn.Parameter)


class WeightBatch:
    """One forward's rounded weights. If any tensor is not as it was planned, the batch stays empty."""

    def __init__(self, index: WeightIndex, constants: dict[str, Tensor], scales: Tensor, dtype: torch.dtype) -> None:
        """`scales` has an entry for each quantizer."""
        self.index = index
        self.dtype: torch.dtype | None = None
        self.weights: list[Any] = own_tensors(index.weights)
        self.vectors: list[Any] = own_tensors(index.vectors)
        if not set(map(type, self.weights + self.vectors)) <= {nn.Parameter, Tensor}:
            return
        for weight, shape in zip(self.weights, index.shapes, strict=True):
            if weight.shape != shape or weight.dtype == torch.float64 or not has_dense_rows(weight):
                return
        picks, eps, table, owners = [constants[name] for name in ("picks", "eps", "table", "owners")]
        formats = constants["sharers"], constants["min_shares"], constants["bits"], index.affine_widths
        with torch.no_grad():
            self.joined, self.folds, self.qparams = kernel.fold_and_round(
                self.weights, self.vectors, picks, eps, table, owners, *formats, scales[constants["input_rows"]], dtype
            )
        # On a GPU, two more launches for each layer would cost more than the bytes are worth.
        self.keeps_codes = self.joined.is_cpu and not torch.compiler.is_compiling()
        self.versions = [version(weight) for weight in self.weights]
        biases = self.folds[kernel.BIAS]
        if len(index.bias_pieces) > len(index.shapes):  # there are gaps
            biases = biases.index_select(0, constants["bias_places"])
        self.biases = biases.split(index.bias_pieces)
        self.dtype, self.vectors = dtype, [*self.vectors, None]

    def get(self, layer: int, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> ChainWeights | None:
        """Return None unless the call uses the module's own tensors, and they cannot have changed since."""
        gamma, beta, mean, _, own_bias = self.index.own[layer]
        if dtype != self.dtype or weight is not self.weights[layer] or bias is not self.vectors[own_bias]:
            return None
        norm, eps = self.index.norms[layer]
        if norm is not None and norm.eps != eps:
            return None
        if has_hooks(self.index.weights[layer][0]) or version(weight) != self.versions[layer]:
            return None
        place = self.index.table[layer]
        start = place[kernel.FIRST_BLOCK] * kernel.BLOCK
        shape, first = self.index.shapes[layer], place[kernel.FIRST_CHANNEL]
        rounded = self.joined.as_strided(shape, weight.stride(), start)
        qparams = self.qparams[first : first + shape[0]] if self.keeps_codes else None
        biases = self.biases[self.index.bias_numbers[layer]]
        if mean < 0:
            return ChainWeights(rounded, None if bias is None else biases, weight, bias, qparams=qparams)
        folding = (self.vectors[gamma], self.vectors[beta], self.folds, first)
        return ChainWeights(rounded, biases, weight, bias, *folding, qparams)
