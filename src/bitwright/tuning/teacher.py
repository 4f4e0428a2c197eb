"""The float model that fine-tuning learns from, and the error against it.

The error is taken at the network's last layers, before any decoding. So it does not depend on how the model packs its
outputs, and box coordinates cannot drown class scores.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..qat.batches import Inputs, moved
from ..qat.calibration import explaining_bad_batches
from ..qat.executors import Executor
from ..qat.origin import State, restored
from ..qat.simulation import required_simulation
from . import ranks


def ends_of(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """The results of the last layers in one forward."""
    simulation = required_simulation(model)
    with explaining_bad_batches(), simulation.collecting_ends() as ends:
        model(*moved(inputs, simulation.ranges.bounds.device))
    return ends


def error_terms(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
    """For each end, the squared error and the squared deviation that it is measured against."""
    if not wanted or [y.shape for y in got] != [y.shape for y in wanted]:
        raise ArgumentError(
            "The model runs other layers with rounding than without, so the two cannot be compared. "
            "Pass the part of the model that comes before any selection by score."
        )
    pairs = zip(got, wanted, strict=True)
    return torch.stack([torch.stack([(a.float() - b).square().sum(), spread(b.float())]) for a, b in pairs])


def spread(y: Tensor) -> Tensor:
    return (y - y.mean() * (y.numel() > 1)).square().sum()


def relative(terms: Tensor) -> Tensor:
    return (terms[:, 0] / terms[:, 1].where(terms[:, 1] > 0, torch.inf)).mean()


class Teacher:
    def __init__(self, model: nn.Module, state: State) -> None:
        self.model, self.state, self.simulation = model, state, required_simulation(model)

    @contextmanager
    def in_charge(self, executor: Executor | None = None) -> Iterator[None]:
        """Inside, the model is the float one."""
        with restored(self.model, self.state), self.simulation.probing(executor or Executor(live=False)):
            yield

    @torch.no_grad()
    def __call__(self, inputs: Inputs, executor: Executor | None = None) -> list[Tensor]:
        with self.in_charge(executor):
            return ends_of(self.model, inputs)


class Judge:
    """Measures the model, as it is now, on the held-out examples."""

    def __init__(self, teacher: Teacher, batches: Iterable[Inputs]) -> None:
        self.model = teacher.model
        self.cases = [(batch, [y.cpu() for y in teacher(batch)]) for batch in batches]
        if not all(y.isfinite().all() for _, wanted in self.cases for y in wanted):
            raise ArgumentError("The float model gives NaN or infinity on these batches. Check them, and its weights.")

    @torch.no_grad()
    def __call__(self) -> float:
        terms = []
        for batch, wanted in self.cases:
            got = ends_of(self.model, batch)
            terms.append(error_terms(got, [y.to(got[0].device) for y in wanted]))
        return float(relative(ranks.summed(torch.stack(terms).sum(0))).nan_to_num(torch.inf, torch.inf))
