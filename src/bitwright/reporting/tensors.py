"""Look at each tensor that the chip rounds: how far it is from the float model's, and how it fills its range."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..formats import Format
from ..graph.ops import Call
from ..graph.trace import Inputs
from ..plan.plan import Site
from ..runtime.executors import Callbacks, LayerWeights
from ..runtime.observers import StepQParams
from ..tuning.teacher import State, Teacher, ends_of, swapped_in
from .figures import BINS, OCTAVES_ABOVE, OCTAVES_BELOW, Histogram, Similarity
from .outputs import cosine, decibels, products


class TensorTally:
    def __init__(self, teacher: Teacher, versions: dict[str, State]) -> None:
        self.teacher, self.versions, self.last = teacher, versions, list(versions)[-1]
        self.sums: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(int))  # by site and version
        self.counts: dict[tuple[str, str, Format], Any] = defaultdict(int)  # by site and kind, of the last version
        self.exact: dict[str, Tensor] = {}  # the float tensors of the batch that is being added

    @torch.no_grad()
    def add(self, inputs: Inputs) -> None:
        model, runtime = self.teacher.model, self.teacher.runtime
        wanted = self.teacher(inputs, Callbacks(before=self._keep))
        for name, state in self.versions.items():
            with swapped_in(model, state):
                qparams = runtime.eval_qparams()
                after = self._count_weights if name == self.last else None
                with runtime.measuring(Callbacks(partial(self._compare, name, qparams), after=after), qparams):
                    ends = ends_of(model, inputs)
            for index, (a, b) in enumerate(zip(wanted, ends, strict=True)):
                self.sums["Output" + (f" {index}" if len(ends) > 1 else "")][name] += products(a, b)
        self.exact.clear()

    def similarities(self) -> list[Similarity]:
        return [
            Similarity(
                label,
                [cosine(sums) for sums in by_version.values()],
                [decibels(float(sums[2] / sums[0].clamp(min=1e-300))) for sums in by_version.values()],
            )
            for label, by_version in self.sums.items()
        ]

    def histograms(self) -> list[Histogram]:
        found = []
        for (label, kind, fmt), counts in self.counts.items():
            *shares, zero, flushed, clipped = (counts / counts[: BINS + 1].sum().clamp(min=1)).tolist()
            found.append(
                Histogram(label, kind, fmt.octaves, [round(each, 6) for each in shares], zero, flushed, clipped)
            )
        return found

    def _keep(self, site: Site, call: Call, operands: list[Any]) -> None:
        self.exact.update({site.input_label(position): operands[position].clone() for position, _ in site.inputs})

    def _compare(self, version: str, qparams: StepQParams, site: Site, call: Call, operands: list[Any]) -> None:
        for position, quantizer in site.inputs:
            label, x, fmt = site.input_label(position), operands[position], quantizer.format
            rounded = qparams.round(x, quantizer)
            if label in self.exact and self.exact[label].shape == x.shape:
                self.sums[label][version] += products(self.exact[label], rounded)
            if version == self.last:
                self.counts[label, "activation", fmt] += _counts(x, rounded, fmt, qparams.of(quantizer))

    def _count_weights(self, site: Site, call: Call, operands: list[Any], weights: LayerWeights | None, y: Any) -> None:
        spec = site.weights
        if spec is not None and weights is not None and (key := (site.label, "weight", spec.format)) not in self.counts:
            folded, rounded = map(spec.channels.outputs_first, (weights.folded, weights.rounded))
            self.counts[key] = _counts(folded, rounded, spec.format, weights.qparams)


def _counts(x: Tensor, rounded: Tensor, fmt: Format, qparams: Tensor) -> Tensor:
    """Return the bins, and then how many values are zero, flushed and clipped."""
    sizes, tops = x.float().abs().nan_to_num_(0.0, 0.0, 0.0), fmt.max_level(qparams).reshape(-1, 1)
    shares = sizes.reshape(len(tops), -1) / tops
    below_top = shares[shares > 0].log2_()
    bins = below_top.clamp(-OCTAVES_BELOW, OCTAVES_ABOVE).cpu().histc(BINS, -OCTAVES_BELOW, OCTAVES_ABOVE)
    flushed, clipped = int(((rounded == 0) & (sizes > 0)).sum()), int(fmt.clipped(x, qparams).sum())
    return torch.cat([bins.double(), torch.tensor([x.numel() - len(below_top), flushed, clipped]).double()])
