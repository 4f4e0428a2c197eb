"""Where the ranges come from while a model is fine-tuned."""

from collections.abc import Callable

from torch import nn

from .. import ranks
from ..qat.batches import joined, moved
from ..qat.calibration import Method, Survey, calibrate
from ..qat.origin import restore, snapshot
from ..qat.representatives import COUNTS, representatives
from ..qat.simulation import required_simulation
from .examples import Examples

_METHODS: list[tuple[Method, float]] = [("minmax", 100), ("error", 100), ("percentile", 99.999), ("percentile", 99.99)]


class MeasuredRanges:
    """The chip's ranges will come from a few examples alone, so the model's do too."""

    def __init__(self, model: nn.Module, examples: Examples, count: int, batch: int) -> None:
        self.model, self.ranges = model, required_simulation(model).ranges
        pool = examples.pool if len(examples.pool) >= COUNTS[0] else examples.pool + examples.held_out
        if self.ranges.known():
            count *= 4  # the user's ranges may come from anywhere in the data
        else:
            calibrate(model, joined(pool[:count], batch))
        picked = joined(representatives(model, pool[:count], batch)[0], batch)
        self.batches = ranks.from_first([moved(each, "cpu") for each in picked])

    def start(self, judge: Callable[[], float]) -> float:
        """Set the ranges for the float weights, and return the error."""
        self.update()
        return judge()

    def update(self) -> None:
        """The weights have changed."""
        calibrate(self.model, self.batches)
        ranks.copy_from_first([self.ranges.bounds])


class ChosenRanges:
    """The ranges travel with the model, so the best of each method's, and of the user's own, are kept.

    Frozen ones stay.
    """

    def __init__(self, model: nn.Module, examples: Examples, count: int, batch: int) -> None:
        self.model, self.ranges = model, required_simulation(model).ranges
        self.batches = [moved(each, "cpu") for each in joined((examples.pool + examples.held_out)[:count], batch)]

    def start(self, judge: Callable[[], float]) -> float:
        if self.ranges.frozen:
            return judge()
        survey = Survey(self.model, self.batches, counts=True)
        least, best = (judge(), snapshot(self.model)) if self.ranges.known() else (None, {})
        for method in _METHODS:
            survey.apply(*method)
            ranks.copy_from_first([self.ranges.bounds])
            error = judge()
            if least is None or error < least:
                least, best = error, snapshot(self.model)
        restore(self.model, best)
        assert least is not None
        return least

    def update(self) -> None:
        """The weights move too little for the ranges to follow."""
