"""What the stages of one `finetune` share: data, teacher, budget, and the best state so far."""

import hashlib
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from .. import distributed
from ..console import remark
from ..errors import ArgumentError
from ..graph.inputs import Inputs
from ..io.signals import stops_held
from ..plan.earlier import carried_ranges
from ..plan.plan import Plan
from ..runtime.batches import Batches, batched, example_count, moved
from ..runtime.migration import follow_earlier_plan
from ..runtime.prepared import runtime_of
from .data import TuningData
from .loss import ValidationLoss
from .ranges import MIN_CALIBRATION_EXAMPLES, RemeasuredRanges, SearchedRanges
from .released import from_released_import
from .resume import RESCALING, Progress, Recipe, load_resume_file, resume_claim, save_resume_file
from .teacher import State, Teacher, digest, keep_teacher, kept_teacher, restore, snapshot, swapped_in

DEFAULT_STEPS = 400
CPU_SECONDS = 330.0  # leaves `convert` time to export and report within ten minutes


@dataclass(frozen=True)
class Budget:
    """How much work fine-tuning does."""

    steps: int
    batch_size: int
    validation_examples: int
    calibration_examples: int  # on which ranges and Hessians are measured
    deadline: float  # by `time.monotonic`; infinite unless it is the default on a CPU

    def is_timed(self) -> bool:
        return math.isfinite(self.deadline)

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()


def _budget(steps: int | None, device: torch.device, time_example: Callable[[], float], start: float) -> Budget:
    """Choose the steps, batch size and example counts. Only the default on a CPU depends on the clock."""
    batch_size = 8 if device.type == "cpu" else 32
    if steps is not None or device.type != "cpu":
        return Budget(DEFAULT_STEPS if steps is None else steps, batch_size, 128, 256, math.inf)
    seconds_an_example = time_example()

    def within(seconds: float, low: int, high: int) -> int:
        return int(min(max(seconds / seconds_an_example, low), high))

    counts = within(5, 4, 128), within(10, MIN_CALIBRATION_EXAMPLES, 256)
    return Budget(DEFAULT_STEPS, within(2, 1, batch_size), *counts, start + CPU_SECONDS)


class TuningRun:
    """One fine-tuning, as a stage gets it. Making it holds examples out and calibrates the model.

    A stage changes the parameters of `model` in place, and no buffers. It runs in eval mode with gradients off.
    `calibration_batches()` gives it data, `teacher(batch)` the float results of the last layers, and `validate()` keeps
    the present weights if they are the best so far.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        steps: int | None,
        augment: bool,
        path: Path | None,
        recipe: Recipe | None = None,
    ) -> None:
        start, self.runtime = time.monotonic(), runtime_of(model)
        self.model, self.augment, self.path, self.recipe = model, augment, path, recipe
        distributed.broadcast([*model.parameters(), *model.buffers()])
        original = kept_teacher(model)
        self._is_unproven = False  # whether a resume file was taken without its identity
        self.progress, self.saved = self._resumed(original)
        self.teacher = Teacher(model, original or snapshot(model))
        self.data = TuningData(batches, self.runtime.form, distributed.rank(), self.progress.boundary)
        if steps != 0 and not self.data.pool:
            raise ArgumentError("Fine-tuning holds examples out, so it needs at least 2 different ones. Give hundreds.")
        self.progress.boundary = self.data.boundary
        self.budget = _budget(steps, self.runtime.device, self._time_example, start)
        self.batch_size = min(self.budget.batch_size, self.data.largest_batch)
        if self.budget.is_timed():
            remark(f"On a CPU, fine-tuning stops after {CPU_SECONDS / 60:.1f} minutes. Set steps for more.")
        self.held_out = list(batched(self.data.held_out[: self.budget.validation_examples], self.batch_size))
        self.validation_loss = ValidationLoss(self.teacher, self.held_out)
        self.ranges = (SearchedRanges if self.runtime.settings.target.exports_ranges else RemeasuredRanges)(
            model, self.data, self.budget.calibration_examples, self.batch_size
        )
        earlier = [snapshot(model) if original else None, self.saved.get("best")]
        with swapped_in(model, self.teacher.state):  # calibration writes the ranges into that state
            self.calibrated_loss = self.ranges.calibrate(self.validation_loss)
        self.best, self.best_loss, self.validations = self.teacher.state, self.calibrated_loss, 0
        for state in filter(None, earlier):
            restore(model, self.teacher.state | state)
            self.validate()
        if self._is_unproven and self.best is self.teacher.state:
            remark(f"The weights in {path} do no better than the model's own, so fine-tuning starts anew.")
            self.progress = Progress(self.progress.identity, boundary=self.progress.boundary)
        # Unless it resumes, it starts from the float weights, even if an earlier call has tuned them.
        restore(model, self.best if self.progress.rounded else self.teacher.state)

    def calibration_batches(self) -> list[Inputs]:
        """Return up to 256 examples that are not held out, as tuples of arguments on the model's device."""
        examples = self.data.pool[: self.budget.calibration_examples]
        return [moved(each, self.runtime.device) for each in batched(examples, self.batch_size)]

    def validate(self) -> None:
        """Measure the model on the held-out examples, and keep its state if that is the best so far."""
        self.ranges.follow_weights()
        self.validations += 1
        if (loss := self.validation_loss()) < self.best_loss:
            self.best, self.best_loss = snapshot(self.model), loss

    def is_out_of_time(self) -> bool:
        return self.budget.is_timed() and distributed.broadcast_object(self.budget.seconds_left() <= 0)

    def save(self) -> None:
        """Write the resume file, once there is work to go on from."""
        if self.path is not None and (self.progress.rounded or self.progress.steps) and distributed.rank() == 0:
            if self.recipe is not None:
                self.progress.recipe, self.saved[RESCALING] = self.recipe.notes(), self.recipe.rescaling
            save_resume_file(self.path, self.progress, {**self.saved, "best": self.best})

    @stops_held()  # a scheduler and a shell may each send a signal
    def stop(self, new_memory: bool = False) -> None:
        """Leave the model in the best state, and save."""
        restore(self.model, self.best, new_memory)
        keep_teacher(self.model, None if self.best is self.teacher.state else self.teacher.state)
        self.save()

    def _resumed(self, original: State | None) -> tuple[Progress, dict[str, State]]:
        with swapped_in(self.model, original) if original else nullcontext():
            identity = partial(self._identity, digest(self.model))
        if self.path is None or not distributed.broadcast_object(bool(resume_claim(self.path).find_ours())):
            return Progress(identity(self.runtime.plan)), {}
        progress, saved = load_resume_file(self.path)
        if progress.identity != identity(plan := self.runtime.plan):
            old = follow_earlier_plan(self.runtime, lambda plan: progress.identity == identity(plan))
            if old is not None:
                progress.identity = identity(self.runtime.plan)
                for name in saved["best"].keys() - dict(self.model.named_parameters()).keys():
                    saved["best"][name] = carried_ranges(old, self.runtime.plan, saved["best"][name])
        is_unknown = progress.identity != identity(self.runtime.plan)
        if is_unknown and progress.version == 1 and (carried := from_released_import(self.model, saved)):
            progress.identity, saved, self._is_unproven = identity(self.runtime.plan), carried, True
        # A teacher that is kept from an earlier call has the ranges of one plan.
        if progress.identity != identity(self.runtime.plan) or (original and self.runtime.plan is not plan):
            raise ArgumentError(
                f"{self.path} is the resume file of other weights or settings. Delete it to start anew."
            )
        remark(f"Going on from {self.path}, after {progress.steps} steps.")
        return progress, saved

    def _identity(self, weights: str, plan: Plan) -> str:
        """Hash the float weights' digest and the plan. Resume files hold the result, so this must not change."""
        settings, formats = self.runtime.settings, [site.weights.format for site in plan.sites if site.weights]
        described: tuple[object, ...] = (
            [(each.name, each.format.bits) for each in plan.quantizers],
            [site.index in plan.ends for site in plan.sites],
            *(each for each in formats if settings.target.exports_ranges or each.per == "channel"),
        )
        preprocess = settings.preprocess if settings.target.preprocesses else None
        trained = [each.requires_grad for each in self.model.parameters()]
        return hashlib.sha256(repr((weights, trained, described, preprocess)).encode()).hexdigest()

    def _time_example(self) -> float:
        """Return the seconds of a float forward for each example."""
        inputs = next(batched(self.data.held_out, min(self.data.largest_batch, 2)))
        self.teacher(inputs)
        start = time.monotonic()
        self.teacher(inputs)
        return max(time.monotonic() - start, 1e-6) / example_count(inputs)
