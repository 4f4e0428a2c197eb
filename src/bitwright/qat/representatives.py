"""Picks a few examples on which a model reaches the ranges that it has, for a converter that measures its own."""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn

from ..capture.record import evaluating
from ..formats import GFPQ
from .batches import Inputs, byte_count, example_count, joined, moved
from .calibration import explaining_bad_batches
from .executors import Observer
from .plan import Quantizer
from .simulation import required_simulation, unwrapped

COUNTS = range(20, 51)  # what HiSilicon advises for its mapper
MOST_CANDIDATES = 2048
_MOST_BYTES = 256 << 20  # of candidates held at once
_STEPS = GFPQ(8)  # ranges are compared in sixteenths of an octave


def representatives(
    model: nn.Module, examples: Iterable[Inputs], batch: int = 1
) -> tuple[list[Inputs], dict[str, int]]:
    """20 to 50 of the examples, or all if there are no more; and by how many steps each range still differs."""
    simulation = required_simulation(model)
    reach = simulation.ranges.reach()
    wanted, has_range = _STEPS.window(*reach.unbind(1)).cpu(), reach.any(1).cpu()
    kept: list[Inputs] = []
    gaps = torch.zeros(0, len(wanted), dtype=torch.int32)
    for chunk in _chunks(islice(examples, MOST_CANDIDATES)):
        found = torch.cat([_windows(model, each) for each in joined(chunk, batch)])
        kept, gaps = kept + chunk, torch.cat([gaps, (found - wanted) * has_range])
        if len(kept) > COUNTS[-1]:
            chosen = cover(gaps)
            kept, gaps = [kept[index] for index in chosen], gaps[chosen]
    left = gaps.amax(0).tolist() if kept else []
    return kept, {name: gap for name, gap in zip(simulation.ranges.names, left, strict=False) if gap}


def cover(gaps: Tensor) -> list[int]:
    """Rows whose maximum is near zero in each column. A row above zero does lasting harm, so those come last."""
    chosen: list[int] = []
    free, reached = torch.ones(len(gaps), dtype=torch.bool), gaps.amin(0).clamp(max=0) - 1
    for allowed in (gaps.amax(1) <= 0, free):
        while len(chosen) < COUNTS[-1] and (allowed & free).any():
            costs = gaps.maximum(reached).abs().sum(1).double().masked_fill(~(allowed & free), torch.inf)
            best = int(costs.argmin())
            if len(chosen) >= COUNTS[0] and costs[best] >= reached.abs().sum():
                break
            chosen.append(best)
            free[best], reached = False, reached.maximum(gaps[best])
    return sorted(chosen)


def _chunks(examples: Iterable[Inputs]) -> Iterator[list[Inputs]]:
    chunk, size = [], 0
    for example in examples:
        chunk.append(example)
        size += byte_count(example)
        if size > _MOST_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


@torch.no_grad()
def _windows(model: nn.Module, inputs: Inputs) -> Tensor:
    """A row for each example, and a column for each quantizer."""
    simulation, model = required_simulation(model), unwrapped(model)
    count = example_count(inputs)
    peaks = torch.zeros(len(simulation.plan.quantizers), count, device=simulation.ranges.bounds.device)

    def see(x: Tensor, quantizer: Quantizer) -> None:
        if x.numel():
            rows = x.abs().nan_to_num_(0.0, 0.0, 0.0)
            found = rows.amax(list(range(1, x.dim()))) if x.dim() > 1 and len(x) == count else rows.amax()
            peaks[quantizer.row].clamp_(min=found.float())

    with explaining_bad_batches(), evaluating(model), simulation.probing(Observer(see)):
        model(*moved(inputs, peaks.device))
    return _STEPS.window(peaks, peaks).T.cpu()
