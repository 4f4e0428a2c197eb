"""What `convert` does to a prepared model: equalize it, put stand-ins in, widen layers, and fine-tune."""

import math
import warnings
from collections.abc import Callable, Iterable, Sized
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from . import distributed
from .console import remark
from .errors import ArgumentError, BitwrightWarning
from .graph.inputs import Inputs
from .graph.stand_in import StandInReLU
from .nnie.cost import Cost
from .runtime.batches import Batches, first_batches
from .runtime.calibration import calibrate
from .runtime.install import install, uninstall
from .runtime.migration import follow_checkpoint
from .runtime.observers import range_names
from .runtime.prepared import runtime_of
from .tasks.evaluator import Evaluator
from .tasks.verdict import cautious_loss
from .tuning.equalization import Estimate, choose_rescaling, has_constants, rescale, rescale_if_better, survey
from .tuning.finetune import Finetuning, run_stages
from .tuning.mixed_precision import benefits_of_widening, fewest_modules, most_sensitive_modules, overrides_for
from .tuning.resume import Recipe
from .tuning.stand_ins import UNCENTRED, added_loss, choose_stand_ins, put_stand_ins
from .tuning.teacher import kept_teacher, restore, snapshot, swapped_in

_SURVEYED = {"cpu": (16, 4), "cuda": (32, 8)}  # examples, and their batch size
_MAX_SEARCHES = 3
_MIN_SAVING = 0.05  # of the latency, for stand-ins to be offered


@dataclass(frozen=True)
class TuningOptions:
    """The keywords of `convert` that say how hard to work."""

    steps: int | None
    augment: bool
    equalize: bool
    stand_ins: bool
    high_precision: int
    max_loss: float | None

    def __post_init__(self) -> None:
        if self.max_loss is None:
            return
        if type(self.max_loss) not in (int, float) or not 0 < self.max_loss < math.inf:
            raise ArgumentError(f"--max-loss is {self.max_loss!r:.60}. Give a number above 0, such as 0.01.")
        if self.high_precision:
            raise ArgumentError("--max-loss chooses the wide layers itself. Leave out --high-precision.")

    def choices(self) -> dict[str, Any]:
        """Return those that a recipe depends on."""
        return {name: each for name, each in vars(self).items() if name not in ("steps", "augment")}


class Tuner:
    """Changes the network in place, and notes what each change costs on the chip."""

    def __init__(
        self,
        network: nn.Module,
        example: Any,
        batches: Batches,
        options: TuningOptions,
        price: Callable[[], Cost | None],
        has_saved_settings: bool,
    ) -> None:
        """`price` makes a dry run of the export, so whatever would stop that does so here."""
        self.network, self.example, self.batches, self.options, self.price = network, example, batches, options, price
        self.settings = runtime_of(network).settings  # without the wide layers
        self.recipe = Recipe(options.choices())
        self.changes: dict[str, tuple[str, Cost | None]] = {}  # in order, each one's text and the cost before it
        if not has_saved_settings:
            self._spare_layers()
        self.plain_cost = price()
        self.offer, self.is_exhausted = "", False  # whether a search has left nothing to widen

    def run(
        self,
        earlier: Recipe | None,
        ranges: dict[str, Tensor],
        resume: Path,
        evaluator_on: Callable[[Iterable[Inputs]], Evaluator],
    ) -> tuple[Finetuning, Evaluator | None]:
        """`earlier` is the resume file's recipe, and `ranges` are a checkpoint's. Only a search makes an evaluator."""
        options = self.options
        if earlier is not None and earlier.options == self.recipe.options:
            self._follow(earlier)
        else:
            self._choose()
        if ranges.keys() - {"settings"} and self.settings.target.exports_ranges:
            _keep_ranges(self.network, ranges)
        searches = options.max_loss is not None and self.can_widen
        start = [(x, x.detach().clone()) for x in self.network.parameters() if searches]
        # An older version's file stays without a recipe, so that the next run again takes it for one.
        stored = None if earlier is None and resume.is_file() and resume.stat().st_size else self.recipe
        tune = partial(run_stages, self.network, self.batches, options.steps, options.augment, resume, stored)
        tuned = tune()
        evaluator = evaluator_on(tuned.held_out) if searches else None
        for _ in range(_MAX_SEARCHES):
            if evaluator is None or not (wide := self._more_wide(evaluator, tuned)):
                break
            for x, values in start:
                x.detach().copy_(values)
            self._widen(wide)
            if options.steps != 0 and distributed.rank() == 0:
                resume.unlink(missing_ok=True)
            tuned = tune()
        return tuned, evaluator

    @property
    def can_widen(self) -> bool:
        target = self.settings.target
        return target.widens_to_float or target.high_precision() not in (None, target)

    @property
    def precision(self) -> str:
        """What a wide layer has."""
        return "float precision" if self.settings.target.widens_to_float else "16 bits"

    @property
    def is_all_wide(self) -> bool:
        wide, plan = self.settings.target.high_precision(), runtime_of(self.network).plan
        if wide is None:
            return self.is_exhausted
        return all(each.format == wide.activation_format for each in plan.quantizers)

    def _spare_layers(self) -> None:
        graph = runtime_of(self.network).plan.graph
        if graph is not None and (spared := self.settings.target.spared_layers(graph)):
            self.settings = replace(self.settings, overrides=overrides_for(self.network, self.settings, *spared))
            self._plan_wide([])
            text = f"Weights keep {spared[1].weight_format.bits} bits in {_counted(spared[0], 'layer')}"
            self.changes["spare"] = f"{text}: the first, the last, and any that are depthwise.", None

    def _choose(self) -> None:
        options, runtime = self.options, runtime_of(self.network)
        if options.equalize or options.stand_ins:
            remark("Measuring each channel.")
            few = first_batches(self.batches, runtime.form, *_SURVEYED.get(runtime.device.type, _SURVEYED["cpu"]))
            estimate = survey(self.network, few)
            few = distributed.broadcast_object(few)
            if options.equalize:
                self._equalize(estimate, few)
            self._weigh_stand_ins(estimate, few)
        if options.high_precision:
            benefits = benefits_of_widening(self.network, self.batches, self._has_coarse_weights)
            self._widen(distributed.broadcast_object(most_sensitive_modules(benefits, options.high_precision)))

    def _equalize(self, estimate: Estimate, batches: list[Inputs], constants: bool = True) -> None:
        """Leave in the estimate only what the network has taken."""
        uncentred = UNCENTRED if self.options.stand_ins else ()
        found = distributed.broadcast_object(choose_rescaling(estimate, uncentred, constants))
        if found and (losses := rescale_if_better(self.network, found, self._prepare, batches)):
            self._note_rescaling(found, ", which took the calibrated error from {:.3g} to {:.3g}".format(*losses))
            return
        estimate.reset()
        if has_constants(found):
            self._equalize(estimate, batches, constants=False)
        else:
            self.changes["equalize"] = "Equalization changed nothing.", self.plain_cost

    def _weigh_stand_ins(self, estimate: Estimate, batches: list[Inputs]) -> None:
        """Put them in if they are asked for, or else note an offer if they would save enough."""
        found, cost = choose_stand_ins(estimate), self.plain_cost
        labels = {str(node) for each in found for node in each.nodes}
        saved = sum(each.latency_ms for each in cost.layers if each.op in labels) if cost else 0.0
        is_wanted = self.options.stand_ins or (cost is not None and saved >= _MIN_SAVING * cost.latency_ms)
        paths = distributed.broadcast_object([each.path for each in found if is_wanted])
        added = added_loss(self.network, paths, batches) if paths else 0.0
        if self.options.stand_ins:
            self._put_stand_ins(paths, f", and before training added {added:.0%} to the error")
        elif paths and cost is not None:
            self.offer = (
                f"--stand-ins would train a ReLU in for {_counted(paths, 'activation')}. That saves about "
                f"{saved:.2f} of {_in_ms(cost)}, and before training adds {added:.0%} to the error."
            )

    def _follow(self, recipe: Recipe) -> None:
        if recipe.rescaling:
            rescale(self.network, recipe.rescaling, self._prepare)
            self._note_rescaling(recipe.rescaling, "")
        if self.options.stand_ins:
            self._put_stand_ins(recipe.stand_ins, "")
        if recipe.wide or self.options.high_precision:
            self._widen(recipe.wide)

    @property
    def _has_coarse_weights(self) -> bool:
        """Whether fine-tuning leaves much of the weights' error."""
        return self.settings.target.weight_format.bits < 7

    def _prepare(self) -> None:
        install(self.network, self.example, self.settings)

    def _cost_now(self) -> Cost | None:
        return self.price() if (self.recipe.rescaling or self.recipe.stand_ins) and self.plain_cost else self.plain_cost

    def _note_rescaling(self, rescaling: dict[str, Tensor], effect: str) -> None:
        self.recipe.rescaling = rescaling
        made = {key.rpartition("/")[0] for key in rescaling if "/output_" in key}
        self.changes["equalize"] = f"Equalized the channels of {_counted(made, 'layer')}{effect}.", self.plain_cost

    def _put_stand_ins(self, paths: list[str], effect: str) -> None:
        self.recipe.stand_ins = paths
        text = f"A ReLU stands in for {_counted(paths, 'activation')}{effect}." if paths else _NO_STAND_INS
        self.changes["stand-ins"] = text, self._cost_now()
        if paths:
            put_stand_ins(self.network, paths, self._prepare)

    def _widen(self, paths: list[str]) -> None:
        if "widen" in self.changes:
            before = self.changes["widen"][1]
        else:
            self._plan_wide([])  # a search has left others
            before = self._cost_now()
        self.changes["widen"] = (
            f"{self.precision.capitalize()} for: {', '.join(path or '(model)' for path in paths) or 'nothing'}",
            before,
        )
        self.recipe.wide = paths
        self._plan_wide(paths)

    def _plan_wide(self, paths: list[str]) -> None:
        """Plan the network's graph again, with wide inputs and weights for these modules."""
        wide, runtime = self.settings.target.high_precision(), runtime_of(self.network)
        overrides = overrides_for(self.network, self.settings, paths, wide)
        uninstall(self.network)
        install(self.network, self.example, replace(self.settings, overrides=overrides), runtime.plan.graph)

    def _more_wide(self, evaluator: Evaluator, tuned: Finetuning) -> list[str]:
        """Return the fewest wide modules with which the model meets `max_loss`; none if it does, or all are wide."""

        def excess() -> float:
            """Return the loss as a multiple of the limit."""
            assert self.options.max_loss is not None
            return distributed.broadcast_object(cautious_loss(evaluator(self.network)) / self.options.max_loss)

        def is_enough(paths: list[str]) -> bool:
            if tuned.steps:
                # Tuned weights suit their 8 bits, and do worse with more. So take the loss to fall with the error.
                remaining = sum(each for group, each in left.items() if not group <= set(paths))
                return remaining * over <= sum(left.values())
            self._plan_wide([*self.recipe.wide, *paths])
            calibrate(self.network, tuned.calibration)
            return excess() <= 1

        if (over := excess()) <= 1:
            return []
        remark("The loss is over --max-loss. Searching for the fewest wide layers that meet it.")
        before = snapshot(self.network)  # the search calibrates, which sets ranges and smoothing anew
        untuned = kept_teacher(self.network) if self._has_coarse_weights else None  # tuned weights show no error
        with swapped_in(self.network, untuned) if untuned else nullcontext():
            found = benefits_of_widening(self.network, self.batches, with_weights=not tuned.steps or bool(untuned))
        restore(self.network, before)
        left = {group - set(self.recipe.wide): 0.0 for group in found}
        for group, benefit in found.items():
            left[group - set(self.recipe.wide)] += benefit
        left = distributed.broadcast_object({group: each for group, each in left.items() if group})
        self.is_exhausted = not left
        return [*self.recipe.wide, *fewest_modules(left, is_enough)] if left else []

    def forget_replaced(self) -> None:
        """Drop the activations that the teacher ran in place of the stand-ins."""
        for module in self.network.modules():
            if isinstance(module, StandInReLU):
                module.original = None

    def summary(self, cost: Cost | None) -> list[str]:
        """Return a line for each change, given the export's cost."""
        lines, costs = [], [*(before for _, before in self.changes.values()), cost]
        for (text, before), after in zip(self.changes.values(), costs[1:], strict=True):
            lines.append(text)
            if before and after and not math.isclose(before.latency_ms, after.latency_ms, rel_tol=1e-3):
                lines.append(f"  That takes the estimated latency from {_in_ms(before)} to {_in_ms(after)}.")
        return [*lines, self.offer] if self.offer else lines


_NO_STAND_INS = "No activation is both dearer than a ReLU on this target and near enough to one, so none is replaced."


def _counted(items: Sized, noun: str) -> str:
    return f"{len(items)} {noun}{'s' * (len(items) != 1)}"


def _in_ms(cost: Cost) -> str:
    return f"{cost.latency_ms:.2f} ms"


def _keep_ranges(network: nn.Module, stored: dict[str, Tensor]) -> None:
    """Freeze the ranges of a checkpoint, which its weights have learned to suit."""
    stored = follow_checkpoint(runtime_of(network), stored)
    observers = runtime_of(network).observers
    if set(observers.names) == range_names(stored):
        observers.load_state_dict({key: x for key, x in stored.items() if key != "settings"}, strict=False)
        if observers.has_ranges():
            observers.freeze()
            remark("Keeping the ranges that the model was trained with.")
    else:
        message = (
            "The ranges in --weights are for another target or other overrides, so new ones are measured. "
            "To keep them, prepare the model as in training, load it, and export it from Python."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=4)
