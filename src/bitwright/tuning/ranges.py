"""Where the ranges come from while a model is fine-tuned. The target's `exports_ranges` picks one of two ways."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import distributed
from ..graph.rescaled import FLAT_BELOW
from ..runtime.batches import batched, moved
from ..runtime.calibration import Method, Statistics, calibrate, smoothed_for
from ..runtime.prepared import runtime_of
from .data import TuningData
from .teacher import restore, snapshot

MIN_CALIBRATION_EXAMPLES = 20
_METHODS: list[tuple[Method, float]] = [("minmax", 100), ("error", 100), ("percentile", 99.999), ("percentile", 99.99)]


class RemeasuredRanges:
    """The chip's tools will measure the ranges on a few examples, so the model's come from just those too."""

    def __init__(self, model: nn.Module, data: TuningData, count: int, batch_size: int) -> None:
        runtime = runtime_of(model)
        self.model, self.observers = model, runtime.observers
        pool = data.pool if len(data.pool) >= MIN_CALIBRATION_EXAMPLES else data.pool + data.held_out
        if self.observers.has_ranges():
            count *= 4  # the user's ranges may come from anywhere in the data
        else:
            calibrate(model, batched(pool[:count], batch_size))
        picked = batched(runtime.settings.target.pick_calibration(model, pool[:count], batch_size), batch_size)
        self.batches = distributed.broadcast_object([moved(each, "cpu") for each in picked])

    def calibrate(self, validation_loss: Callable[[], float]) -> float:
        """Set the ranges for the float weights, and return the loss."""
        self.follow_weights()
        return validation_loss()

    def follow_weights(self) -> None:
        calibrate(self.model, self.batches)
        distributed.broadcast([self.observers.min_max])


class SearchedRanges:
    """Ranges that are exported: the best of each calibration method's and the user's own. Frozen ones stay."""

    def __init__(self, model: nn.Module, data: TuningData, count: int, batch_size: int) -> None:
        self.model, self.observers = model, runtime_of(model).observers
        self.batches = [moved(each, "cpu") for each in batched((data.pool + data.held_out)[:count], batch_size)]

    def calibrate(self, validation_loss: Callable[[], float]) -> float:
        """Set the ranges for the float weights, and return the loss."""
        if self.observers.frozen:
            return validation_loss()
        best_loss, best = (validation_loss(), snapshot(self.model)) if self.observers.has_ranges() else (None, {})
        with smoothed_for(self.model, self.batches):
            statistics = Statistics(self.model, self.batches, with_histograms=True, floors=_floors(self.model))
        for method in _METHODS:
            statistics.set_ranges(*method)
            distributed.broadcast([x for x in (self.observers.min_max, self.observers.smoothing) if x is not None])
            loss = validation_loss()
            if best_loss is None or loss < best_loss:
                best_loss, best = loss, snapshot(self.model)
        restore(self.model, best)
        assert best_loss is not None
        return best_loss

    def follow_weights(self) -> None:
        """Do nothing: the weights move too little for the ranges to follow."""


def _floors(model: nn.Module) -> dict[int, Tensor]:
    """Return, by row, the value under which a tensor's only reader is flat. No levels need be spent there."""
    runtime, found = runtime_of(model), dict[int, Tensor]()
    plan = runtime.plan
    for node in plan.graph.nodes if plan.graph else ():
        if node.kind in FLAT_BELOW and node.inputs[0].sole_consumer and (site := plan.site_of(node.call)):
            found |= {each.row: torch.tensor(FLAT_BELOW[node.kind]) for _, each in site.inputs}
        elif node.kind == "rescaled" and (site := plan.site_of(node.producers[0].call)) and site.output:
            own = runtime.modules[node.module]
            floor = FLAT_BELOW.get(own.function, -math.inf) - (
                0 if own.equalized_shift is None else own.equalized_shift
            )
            found[site.output.row] = (own.equalized_scale * floor).reshape(-1, 1, 1)
    return found
