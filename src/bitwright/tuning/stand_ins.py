"""Choose the activations that a ReLU can stand in for, which costs the chip nothing."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from torch import nn

from ..errors import ArgumentError
from ..graph.activations import Activation, function_of
from ..graph.rescaled import FUNCTIONS, Rescaled, rescaled
from ..graph.stand_in import StandInReLU
from ..runtime.install import uninstall
from ..runtime.prepared import runtime_of
from .equalization import Estimate

UNCENTRED = ("relu6",)  # get no shift if stand-ins are asked for, since a plain ReLU has none
MAX_ADDED_LOSS = 1.0  # before training, as a multiple of what rounding loses


class Offer(NamedTuple):
    activations: list[Activation]
    added_loss: float  # as that multiple


def choose_stand_ins(estimate: Estimate) -> Offer:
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
    return Offer(chosen, added / total if chosen else 0.0)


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
