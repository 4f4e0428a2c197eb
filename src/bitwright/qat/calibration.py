"""Measures a prepared model's ranges on data."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..capture.record import evaluating
from ..errors import ArgumentError, BitwrightError
from ..kernels.rounding import observe
from .batches import Batches, model_inputs, moved
from .executors import Observer
from .ranges import has_data
from .simulation import required_simulation, unwrapped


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


def calibrate(model: nn.Module, batches: Batches) -> None:
    """Set each range to the extremes that the float model reaches on `batches`, as the mapper does.

    A batch is a tensor, an `(input, label)` pair, or a tuple of the model's arguments. Earlier ranges are replaced,
    and nothing else changes. If a batch fails, the ranges stay as they were.
    """
    simulation, model = required_simulation(model), unwrapped(model)
    seen, real = torch.zeros_like(simulation.ranges.bounds), False
    observer = Observer(lambda x, quantizer: observe(seen, quantizer.row, x))
    with explaining_bad_batches(), torch.no_grad(), evaluating(model), simulation.probing(observer):
        for inputs in model_inputs(batches, simulation.plan.arity):
            real = real or bool(has_data(inputs, seen.device))
            model(*moved(inputs, seen.device))
    if not (seen if real else seen[0]).any():
        raise ArgumentError("The calibration batches are empty or all zero. Pass real inputs, preprocessed as in use.")
    simulation.ranges.start(seen)
