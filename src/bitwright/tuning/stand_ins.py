"""Choose the activations that a ReLU can stand in for, which costs the chip nothing."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..graph.activations import Activation, function_of
from ..graph.inputs import Inputs
from ..graph.ops import Call
from ..graph.rescaled import FUNCTIONS, Rescaled, rescaled
from ..graph.stand_in import StandInReLU
from ..graph.trace import evaluating
from ..plan.plan import Site
from ..runtime.calibration import calibrate
from ..runtime.executors import Callbacks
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
def added_loss(model: nn.Module, paths: Collection[str], batches: Sequence[Inputs]) -> float:
    """Return the float model's loss with the stand-ins, as a share of the calibrated loss. It is left without ranges.

    The estimate is often too low.
    """
    runtime, results = runtime_of(model), dict[str, Tensor]()

    def before(site: Site, call: Call, operands: list[Any]) -> None:
        if site.module in paths and site.module not in results:  # the first of its calls, which may work in place
            own, x = runtime.modules[site.module], operands[0]
            is_rescaled = isinstance(own, Rescaled)
            results[site.module] = (
                rescaled(x, "relu", own.equalized_scale, own.equalized_shift) if is_rescaled else x.relu()
            )
        elif site.module not in paths:
            results.clear()

    with evaluating(model):
        loss = ValidationLoss(Teacher(model, snapshot(model)), batches)
        with runtime.measuring(Callbacks(before=before, after=lambda site, *_: results.get(site.module))):
            added = loss()
        calibrate(model, batches)
        rounding = loss()
    runtime.observers.clear()
    return added / rounding if rounding else 0.0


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
