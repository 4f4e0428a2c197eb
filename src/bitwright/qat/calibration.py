"""Measures a prepared model's ranges on data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import ranks
from ..capture.record import evaluating
from ..errors import ArgumentError, BitwrightError
from ..kernels.rounding import observe
from .batches import Batches, model_inputs, moved
from .executors import Observer
from .histograms import Histograms
from .plan import Quantizer
from .ranges import has_data
from .sharding import adapt_to_sharding
from .simulation import required_simulation, unwrapped

Method = Literal["minmax", "percentile", "error"]


@contextmanager
def explaining_bad_batches() -> Iterator[None]:
    try:
        yield
    except (BitwrightError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(
            f"The model failed on a batch: {str(error).splitlines()[0].removesuffix(', but expected one of:')}\n"
            "Each batch must be like the example inputs, with a batch axis, or be a pair of that and its labels. "
            "Unpack other kinds, such as a dict with labels in it, in the DataLoader's collate_fn."
        ) from error


def calibrate(
    model: nn.Module, batches: Batches, *, method: Method = "minmax", percentile: float | None = None
) -> None:
    """Set each range from what the float model reaches on `batches`.

    A batch is a tensor, an `(input, label)` pair, or a tuple of the model's arguments. Earlier ranges are replaced,
    and nothing else changes. If a batch fails, the ranges stay as they were.

    Given a DDP wrapper or a sharded model, every rank must call it, and all get the ranges of all their batches.
    Under FSDP2 each must have as many batches.

    Args:
        method: "minmax" takes the extremes, as NNIE's mapper does. For int8, "percentile" and "error" leave rare large
            values out: a fixed share of them, or as many as gives the least squared error.
            What follows the last layers keeps its extremes.
        percentile: The share of the nonzero values that lie within each end of a range; by default 99.99.
    """
    plan = required_simulation(model).plan
    if percentile is not None and method != "percentile":
        raise ArgumentError(f'percentile= has no effect with method={method!r}. Pass method="percentile" too.')
    percentile = 99.99 if percentile is None else percentile
    if method not in get_args(Method) or not isinstance(percentile, int | float) or not 50 < percentile <= 100:
        raise ArgumentError(
            'method must be "minmax", "percentile" or "error", and percentile above 50 and at most 100. '
            f"Got {method!r} and {percentile!r}."
        )
    if method != "minmax" and not plan.target.keeps_ranges:
        raise ArgumentError(f'The tools for {plan.target!r} measure the extremes themselves. Use method="minmax".')
    Survey(model, batches, counts=method != "minmax").apply(method, percentile)


class Survey:
    """One pass of the float model over some batches. With `counts`, it serves every method."""

    def __init__(self, model: nn.Module, batches: Batches, counts: bool) -> None:
        groups = [each.process_group for each in model.modules() if isinstance(each, DistributedDataParallel)]
        self.simulation, model = required_simulation(model), unwrapped(model)
        if (peers := adapt_to_sharding(model)) is not None:
            groups = peers.groups
            self.simulation.ranges.gather_on_device()
        self.seen, real = torch.zeros_like(self.simulation.ranges.bounds), False
        self.histograms = Histograms(len(self.seen), self.seen.device) if counts else None
        with explaining_bad_batches(), torch.no_grad(), evaluating(model), self.simulation.probing(Observer(self._see)):
            for inputs in model_inputs(batches, self.simulation.plan.arity):
                real = real or bool(has_data(inputs, self.seen.device))
                model(*moved(inputs, self.seen.device))
        if not (real or self.seen[0].any()):  # biases give later tensors a range even then
            self.seen.zero_()
        ranks.reduced(self.seen, "MAX", groups)
        if self.histograms is not None:
            ranks.reduced(self.histograms.counts, "SUM", groups)
        if not self.seen.any():
            raise ArgumentError(
                "The calibration batches are empty or all zero. Pass real inputs, preprocessed as in use."
            )

    def _see(self, x: Tensor, quantizer: Quantizer) -> None:
        observe(self.seen, quantizer.row, x)
        if self.histograms is not None:
            self.histograms.add(quantizer.row, x)

    def apply(self, method: Method, percentile: float) -> None:
        plan, reach = self.simulation.plan, self.seen
        if method != "minmax" and self.histograms is not None:
            if method == "percentile":
                reach = self.histograms.percentile(self.seen, percentile)
            else:
                reach = self.histograms.least_error(self.seen, [each.format for each in plan.quantizers])
            # An output's rare large values are the ones that its user looks for.
            ends = [each.row for each in plan.quantizers if each.is_output]
            reach[ends] = self.seen[ends]
        self.simulation.ranges.start(reach)
        self.simulation.ranges.forget_stretch()
