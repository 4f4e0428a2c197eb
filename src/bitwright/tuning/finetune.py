"""`finetune`: its arguments, its result, and what becomes of the model when it is cut short."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from .. import ranks
from ..capture.record import evaluating
from ..errors import ArgumentError
from ..files import PathLike, check_writable
from ..qat.batches import Batches, Inputs
from ..qat.origin import restore, snapshot
from ..qat.refusals import require_plain
from ..qat.simulation import required_simulation, unwrapped
from .run import Run


@dataclass(frozen=True)
class Finetuning:
    """What `finetune` did. An error is the held-out squared error of the last layers, relative to their variance."""

    calibrated_error: float
    error: float
    steps: int
    calibration: list[Inputs] = field(repr=False)  # batches that give the model's ranges, for `export_nnie`
    held_out: list[Inputs] = field(repr=False)  # batches that it never trained on, for `report`


def finetune(
    model: nn.Module,
    batches: Batches,
    *,
    steps: int | None = None,
    augment: bool = True,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Finetuning:
    """Change a prepared model's weights so that, rounded, it gives its old float outputs. No labels are used.

    It never leaves the model worse than the calibrated one on the examples that it holds out. After Ctrl-C the model
    has the best state so far, and after an error its old one. Under `torchrun`, every rank calls it with its own share.

    Args:
        batches: As for `calibrate`. Up to 1 GiB is kept in memory, and more is streamed.
        steps: Of gradient descent. The default is 400, or on a CPU as many of those as fit in under six minutes.
            0 only calibrates.
        augment: Whether to mirror and shift each input that has four axes.
        checkpoint: A file to save progress in, and to go on from if it exists. It stays when the run is over.
        progress: Whether to show bars and remarks.
    """
    simulation, model = required_simulation(model), unwrapped(model)
    require_plain(model, "finetune")
    if steps is not None and (type(steps) is not int or steps < 0):
        raise ArgumentError(f"steps must be None, or a whole number from 0 up. Got {steps!r}.")
    if steps != 0 and not any(each.requires_grad for each in model.parameters()):
        raise ArgumentError("Every parameter is frozen, so nothing can learn. Call model.requires_grad_() first.")
    path = None if checkpoint is None or steps == 0 else Path(checkpoint)
    if path is not None and ranks.rank() == 0:
        check_writable(path.parent)
    with torch.inference_mode(False), torch.no_grad(), evaluating(model), simulation.switched(True):
        before, origin, run = snapshot(model), simulation.origin, None
        try:
            run = Run(model, batches, steps, path, progress)
            if steps != 0:
                run.improve(augment)
            run.stop()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and run is not None:
                run.stop(anew=True)
            else:
                restore(model, before, anew=True)
                simulation.origin = origin
                simulation.ranges.start(simulation.ranges.bounds.abs())
            raise
    return Finetuning(run.calibrated_error, run.best_error, run.progress.steps, run.ranging.batches, run.held_out)
