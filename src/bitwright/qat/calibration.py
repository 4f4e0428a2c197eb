"""Measures a prepared model's ranges on data."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.record import evaluating
from ..errors import ArgumentError, BitwrightError
from ..torch_internals import tree_map_only
from .ranges import has_data
from .simulation import required_simulation, unwrapped


def model_inputs(batches: Iterable[Any] | Tensor, arity: int, device: torch.device) -> Iterator[tuple[Any, ...]]:
    """Each batch as the model's arguments, on its device. Whatever follows the first `arity` items is a label."""
    listed = batches if isinstance(batches, tuple | list) else ()
    if len({batch.dim() for batch in listed if isinstance(batch, Tensor)}) > 1:
        raise ArgumentError("The batches differ in rank. If they are one input and its labels, pass [(input, labels)].")
    for batch in [batches] if isinstance(batches, Tensor) else batches:
        if not isinstance(batch, tuple | list):
            arguments = (batch,)
        elif arity > 1 and isinstance(batch[0], tuple | list) and len(batch[0]) == arity:
            arguments = tuple(batch[0])
        else:
            arguments = tuple(batch[:arity])
        yield tree_map_only(Tensor, lambda x: x.to(device), arguments)


def calibrate(model: nn.Module, batches: Iterable[Any] | Tensor) -> None:
    """Set each range to the extremes that the float model reaches on `batches`, as the mapper does.

    A batch is a tensor, an `(input, label)` pair, or a tuple of the model's arguments. Earlier ranges are replaced,
    and nothing else changes. If a batch fails, the ranges stay as they were.
    """
    simulation, model = required_simulation(model), unwrapped(model)
    bounds = simulation.ranges.bounds
    seen = simulation.calibration = torch.zeros_like(bounds)
    real = False
    try:
        with torch.no_grad(), evaluating(model):
            for arguments in model_inputs(batches, simulation.plan.arity, bounds.device):
                real = real or bool(has_data(arguments, bounds.device))
                model(*arguments)
    except (BitwrightError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(
            f"Calibration failed: {str(error).splitlines()[0]}\n"
            "Each batch must be like the example inputs, with a batch axis, or be a pair of that and its labels."
        ) from error
    finally:
        simulation.calibration = None
    if not (seen if real else seen[0]).any():
        raise ArgumentError("The calibration batches are empty or all zero. Pass real inputs, preprocessed as in use.")
    simulation.ranges.start(seen)
