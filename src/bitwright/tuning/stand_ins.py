"""Choose the activations that a ReLU can stand in for, which costs the chip nothing."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import nn

from ..errors import ArgumentError
from ..graph.activations import Activation, function_of
from ..graph.inputs import Inputs
from ..graph.rescaled import FUNCTIONS, Rescaled, rescaled
from ..graph.stand_in import StandInReLU
from ..graph.trace import evaluating
from ..runtime.calibration import calibrate
from ..runtime.install import uninstall
from ..runtime.prepared import runtime_of
from .equalization import Estimate
from .loss import ValidationLoss
from .teacher import Teacher, snapshot

UNCENTRED = ("relu6",)  # get no shift if stand-ins are asked for, since a plain ReLU has none
MAX_ADDED_LOSS = 1.0  # estimated, before training, as a multiple of what rounding loses


def choose_stand_ins(estimate: Estimate) -> list[Activation]:
    """Take the largest tensors for their estimated loss first."""
    losses = {}
    for output, each in estimate.activations.items():
        keeps_shift = output in estimate.shifts and each.function not in UNCENTRED
        if each.function != "relu" and output in estimate.statistics and not keeps_shift:
            x = estimate.statistics[each.input].samples
            losses[each] = float(estimate.statistics[output].loss(x.relu() - FUNCTIONS[each.function](x)).sum())
    chosen, added, total = [], 0.0, estimate.total() if losses else 0.0
    for each in sorted(losses, key=lambda each: losses[each] / math.prod(each.input.shape)):
        if added + losses[each] < MAX_ADDED_LOSS * total:
            chosen.append(each)
            added += losses[each]
    return chosen


@torch.no_grad()
def added_loss(model: nn.Module, paths: list[str], prepare: Callable[[], object], batches: Sequence[Inputs]) -> float:
    """Try the stand-ins, and return the share that they add to the calibrated loss. The estimate is often too low."""
    modules = {path: runtime_of(model).modules[path] for path in paths}
    with evaluating(model):
        loss = ValidationLoss(Teacher(model, snapshot(model)), batches)
        calibrate(model, batches)
        before = loss()
    put_stand_ins(model, modules, prepare)
    with evaluating(model):
        calibrate(model, batches)
        after = loss()
    uninstall(model)
    for path, module in modules.items():
        model.set_submodule(path, module)
    prepare()
    return max(after / before - 1, 0.0) if before else 0.0


def put_stand_ins(model: nn.Module, paths: Iterable[str], prepare: Callable[[], object]) -> None:
    """Replace these modules of a prepared model, and `prepare` it again."""
    runtime = runtime_of(model)
    uninstall(model)
    for path in paths:
        if isinstance(old := runtime.modules.get(path, model), Rescaled):
            new = StandInReLU(partial(rescaled, function=old.function, scale=old.equalized_scale, shift=None))
        elif function := function_of(old):
            new = StandInReLU(FUNCTIONS[function])
        else:
            raise ArgumentError(f"The resume file replaces {path!r}, which is no activation here. Delete the file.")
        model.set_submodule(path, new.to(runtime.device).eval())
    prepare()
