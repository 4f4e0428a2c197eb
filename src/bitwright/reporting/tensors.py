"""Looks at each tensor that the chip rounds: how far it is from the float model's, and how it fills its window."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..capture.ops import Call
from ..formats import Format
from ..qat.batches import Inputs
from ..qat.executors import Context, Executor, Reference, inputs_of
from ..qat.origin import State, restored
from ..qat.plan import Site
from ..tuning.teacher import Teacher, ends_of
from .figures import BINS, OCTAVES_ABOVE, OCTAVES_BELOW, Histogram, Similarity
from .outputs import cosine, decibels, products


class TensorTally:
    def __init__(self, teacher: Teacher, versions: dict[str, State]) -> None:
        self.teacher, self.versions = teacher, versions
        self.sums: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(int))  # by site and version
        self.counts: dict[tuple[str, str, Format], Any] = defaultdict(int)  # by site and kind, of the last version

    @torch.no_grad()
    def add(self, inputs: Inputs) -> None:
        model, simulation, exact = self.teacher.model, self.teacher.simulation, _Keeping()
        wanted = self.teacher(inputs, exact)
        for name, state in self.versions.items():
            with restored(model, state):
                counts = self.counts if name == list(self.versions)[-1] else None
                probe = _Comparing(simulation.fixed_context(), exact.tensors, counts)
                with simulation.probing(probe):
                    ends = ends_of(model, inputs)
            for label, sums in probe.sums.items():
                self.sums[label][name] += sums
            for index, (a, b) in enumerate(zip(wanted, ends, strict=True)):
                self.sums["Output" + (f" {index}" if len(ends) > 1 else "")][name] += products(a, b)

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


class _Keeping(Executor):
    def __init__(self) -> None:
        super().__init__(live=False)
        self.tensors: dict[str, Tensor] = {}

    def run(self, site: Site, call: Call) -> Any:
        operands = inputs_of(site, call)
        self.tensors.update({site.input_label(position): operands[position].clone() for position, _ in site.inputs})
        return call.run()


class _Comparing(Reference):
    def __init__(self, context: Context, exact: dict[str, Tensor], counts: dict[Any, Any] | None) -> None:
        super().__init__(context)
        self.exact, self.counts = exact, counts
        self.sums: dict[str, Tensor] = {}

    def run(self, site: Site, call: Call) -> Any:
        operands = inputs_of(site, call)
        for position, quantizer in site.inputs:
            label, x, fmt = site.input_label(position), operands[position], quantizer.format
            rounded = self.windows.round(x, quantizer)
            if label in self.exact and self.exact[label].shape == x.shape:
                self.sums[label] = products(self.exact[label], rounded)
            if self.counts is not None:
                self.counts[label, "activation", fmt] += _counts(x, rounded, fmt, self.windows.of(quantizer))
        if site.weights is not None and self.counts is not None:
            key, fmt = (site.label, "weight", site.weights.format), site.weights.format
            if key not in self.counts:
                folded, bias = self.folded_weights(site, call, operands[0])
                levels, as_rows = self.levels_for(site, folded, bias), site.weights.channels.outputs_first
                self.counts[key] = _counts(as_rows(folded), as_rows(levels.weight), fmt, levels.z)
        return super().run(site, call)


def _counts(x: Tensor, rounded: Tensor, fmt: Format, z: Tensor) -> Tensor:
    """The bins; then how many values are zero, flushed and clipped."""
    sizes, tops = x.float().abs().nan_to_num_(0.0, 0.0, 0.0), fmt.top(z).reshape(-1, 1)
    shares = sizes.reshape(len(tops), -1) / tops
    below_top = shares[shares > 0].log2_()
    bins = below_top.clamp(-OCTAVES_BELOW, OCTAVES_ABOVE).cpu().histc(BINS, -OCTAVES_BELOW, OCTAVES_ABOVE)
    flushed, clipped = int(((rounded == 0) & (sizes > 0)).sum()), int(fmt.clipped(x, z).sum())
    return torch.cat([bins.double(), torch.tensor([x.numel() - len(below_top), flushed, clipped]).double()])
