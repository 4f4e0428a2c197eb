"""Smooth the inputs of a transformer's layers: move their outlier channels into the weights (Xiao et al., 2023).

A layer computes linear(x / s, weight * s), with a power of two for each channel, so its float result is the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import distributed
from ..formats import Format
from ..graph.ops import Call
from ..plan.plan import Plan, Quantizer, Site
from .executors import Callbacks

_MAX_OCTAVES = 8  # which half precision has room for
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)  # the share of a channel's excess that is moved
_MIN_GAIN = 2.0  # of a layer's squared error. Less is not worth an engine's extra pass
_QUIET = 0.5  # of the median peak. A quieter channel counts as that, since other data may wake it


class _Channels:
    """The statistics of one smoothed tensor, and of the weights that read it."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.amax = torch.zeros(2, width, device=device)  # -min and max
        self.sums = torch.zeros(2, width, device=device)  # of 1 and x²
        self.weight_squares = torch.zeros(width, device=device)

    def add(self, x: Tensor) -> None:
        if x.numel():
            rows = x.float().nan_to_num(0.0, 0.0, 0.0).reshape(-1, x.shape[-1])
            self.amax.clamp_(min=torch.stack([-rows.amin(0), rows.amax(0)]))
            self.sums[0] += len(rows)
            self.sums[1] += rows.square().sum(0)

    def candidates(self) -> Tensor:
        """Return rows of octaves. The first is zero; the others even out the peaks, alone or against the weights."""
        peaks, sizes = (_relative(each) for each in (self.amax.amax(0), self.weight_squares.sqrt()))
        found = [share * each for each in (peaks.clamp(min=0), peaks - sizes) for share in _STRENGTHS]
        return torch.stack([0 * peaks, *found]).round().clamp(-_MAX_OCTAVES, _MAX_OCTAVES)

    def error(self, octaves: Tensor, weight: Tensor, inputs: Format, weights: Format) -> Tensor:
        """Estimate a layer's squared error, up to a constant, from the steps of its input and its weights."""
        factors = octaves.exp2()
        below, above = (self.amax / factors).amax(1)
        scaled, powers = weight * factors, self.sums[1] / self.sums[0].clamp(min=1) / factors.square()
        input_step, weight_steps = (
            inputs.scale(inputs.qparams(-below, above)),
            weights.scale(weights.weight_qparams(scaled, 1)),
        )
        return input_step.square() * scaled.square().sum() + weight_steps.square().mean() * len(scaled) * powers.sum()


def _relative(sizes: Tensor) -> Tensor:
    """Return octaves above the median of those that are not zero."""
    median = sizes.where(sizes > 0, torch.nan).nanmedian().nan_to_num(1.0)
    return (sizes / median).clamp(min=_QUIET).log2()


def choose_smoothing(
    plan: Plan, run: Callable[[Callbacks, bool], None], device: torch.device, groups: Sequence[Any]
) -> dict[Quantizer, Tensor]:
    """Return the octaves for each tensor. `run` shows the unsmoothed float model all batches, or only the first."""
    channels = {each: _Channels(each.smoothed_width, device) for each in plan.quantizers if each.smoothed_width}
    seen, errors = set[Site](), dict[Quantizer, Tensor]()

    def observe(site: Site, call: Call, operands: list[Any]) -> None:
        if site.smoothed is not None:
            channels[site.smoothed].add(operands[0])
            if site not in seen:
                channels[site.smoothed].weight_squares += call.arguments()["weight"].float().square().sum(0)
            seen.add(site)

    def try_candidates(site: Site, call: Call, operands: list[Any]) -> None:
        # In a forward, since a weight may be computed or sharded.
        if (quantizer := site.smoothed) is not None and site.weights is not None:
            own, weight = channels[quantizer], call.arguments()["weight"].float()
            found = [own.error(each, weight, quantizer.format, site.weights.format) for each in own.candidates()]
            errors[quantizer] = errors.get(quantizer, 0) + torch.stack(found)

    run(Callbacks(before=observe), False)
    for own in channels.values():
        distributed.all_reduce(own.amax, "MAX", groups)
        distributed.all_reduce(own.sums, "SUM", groups)
    run(Callbacks(before=try_candidates), True)
    chosen = {}
    for quantizer, found in errors.items():
        found[0] /= _MIN_GAIN
        chosen[quantizer] = channels[quantizer].candidates()[found.nan_to_num(torch.inf).argmin()]
    return chosen
