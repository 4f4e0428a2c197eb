"""Measure, for each channel of the float model, its values and how much an error in them matters."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...graph.inputs import Inputs
from ...graph.nodes import Value
from ...graph.ops import Call
from ...plan.plan import Site
from ...runtime.batches import example_count, moved
from ...runtime.executors import Callbacks
from ...runtime.prepared import runtime_of
from ..loss import gradients, loss_weights, power_sums
from ..teacher import ends_of

_SAMPLES = 512  # of each channel
_PROJECTIONS = 2


@dataclass(frozen=True)
class ChannelStatistics:
    """One tensor, with its channels first. The last two say what a unit error adds to the validation loss."""

    samples: Tensor  # (channels, 2 + samples), of which the first two are the min and the max
    noise: Tensor  # if it is drawn anew for each value
    offset: Tensor  # if it is the same all over the channel

    @cached_property
    def mean(self) -> Tensor:
        return self.samples[:, 2:].mean(1)

    @cached_property
    def variance(self) -> Tensor:
        return self.samples[:, 2:].var(1, correction=0)

    def loss(self, errors: Tensor) -> Tensor:
        """Return what these errors of the samples add, for each channel."""
        variance, mean = torch.var_mean(errors[:, 2:], 1, correction=0)
        return self.noise * variance + self.offset * mean.square()


def measure(model: nn.Module, batches: Sequence[Inputs], values: Collection[Value]) -> dict[Value, ChannelStatistics]:
    """Return the statistics of those of the values that a site reads or makes. Call it in eval mode."""
    runtime, count = runtime_of(model), sum(map(example_count, batches))
    recorder = _Recorder(model, values)
    with torch.no_grad(), runtime.measuring():
        scales = loss_weights(torch.stack([power_sums(ends_of(model, each)) for each in batches]).sum(0)).sqrt()
    for inputs in batches:
        recorder.begin(-(-_SAMPLES * example_count(inputs) // count))
        with torch.enable_grad(), runtime.measuring(Callbacks(before=recorder.before, after=recorder.after)):
            ends = [y.float() for y in ends_of(model, moved(inputs, runtime.device))]
        for number in range(1, _PROJECTIONS + 1):
            signs = [recorder.signs(y) * scale for y, scale in zip(ends, scales.tolist(), strict=True)]
            if gradients(ends, [recorder.probe], signs, retain_graph=number < _PROJECTIONS) is None:
                return {}
    return recorder.statistics()


class _Recorder:
    def __init__(self, model: nn.Module, values: Collection[Value]) -> None:
        runtime = runtime_of(model)
        assert runtime.plan.graph is not None
        self.nodes = {node.call: node for node in runtime.plan.graph.nodes if node.kind != "other"}
        self.wanted, self.random = values, torch.Generator(runtime.device).manual_seed(0)
        self.probe = torch.zeros((), device=runtime.device, requires_grad=True)  # a backward to it skips the weights
        self.samples: dict[Value, list[Tensor]] = {}
        self.sums: dict[Value, Tensor] = {}
        self.begin(0)

    def begin(self, count: int) -> None:
        self.count, self.seen = count, set[Value]()

    def signs(self, y: Tensor) -> Tensor:
        return torch.randn(y.shape, generator=self.random, device=self.probe.device).sign().to(y.device)

    def before(self, site: Site, call: Call, operands: list[Any]) -> None:
        node = self.nodes[site.call]
        for position, value in zip(node.positions, node.inputs, strict=False):
            self._note(value, call.operands()[position])

    def after(self, site: Site, call: Call, operands: list[Any], weights: Any, y: Any) -> Tensor | None:
        probed = y + self.probe.to(y.dtype) if site.weights is not None else None
        for value in self.nodes[site.call].outputs[:1]:
            self._note(value, y if probed is None else probed)
        return probed

    def _note(self, value: Value, x: Any) -> None:
        if value in self.seen or value not in self.wanted or not isinstance(x, Tensor):
            return
        if x.dim() != len(value.shape) or x.shape[1] != value.shape[1] or not x.numel():
            return
        self.seen.add(value)
        rows = x.detach().movedim(1, -1).reshape(-1, x.shape[1])
        picked = torch.randint(len(rows), (self.count,), generator=self.random, device=self.probe.device)
        found = torch.cat([rows.amin(0, True), rows.amax(0, True), rows[picked.to(x.device)]])
        self.samples.setdefault(value, []).append(found.float())
        sums = self.sums.setdefault(value, x.new_zeros(2, x.shape[1], dtype=torch.float32))

        def add(gradient: Tensor) -> None:
            maps = gradient.float().reshape(*gradient.shape[:2], -1)
            sums.add_(torch.stack([torch.linalg.vector_norm(maps, dim=2), maps.sum(2)]).square().sum(1))

        if x.requires_grad:
            x.register_hook(add)

    def statistics(self) -> dict[Value, ChannelStatistics]:
        found = {}
        for value, parts in self.samples.items():
            ends = torch.stack([each[:2] for each in parts])
            samples = torch.cat([ends[:, :1].amin(0), ends[:, 1:].amax(0), *(each[2:] for each in parts)])
            sums = (self.sums[value] / _PROJECTIONS).nan_to_num(0.0, 0.0).cpu()
            found[value] = ChannelStatistics(samples.T.nan_to_num(0.0, 0.0, 0.0).contiguous().cpu(), *sums)
        return found
