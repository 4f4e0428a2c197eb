"""The float model that fine-tuning learns from."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..qat.batches import Inputs, moved
from ..qat.calibration import explaining_bad_batches
from ..qat.executors import Executor
from ..qat.origin import State, restored
from ..qat.simulation import required_simulation


def ends_of(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """The results of the last layers in one forward."""
    simulation = required_simulation(model)
    with explaining_bad_batches(), simulation.collecting_ends() as ends:
        model(*moved(inputs, simulation.ranges.bounds.device))
    return ends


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
