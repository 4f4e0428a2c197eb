"""One fine-tuning: runs the stages in turn, and keeps whichever state does best on held-out examples."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path

from torch import nn

from .. import ranks
from ..errors import ArgumentError
from ..progress import bar, remark
from ..qat.batches import Batches, example_count, joined
from ..qat.origin import Origin, State, digest, original_state, restore, restored, snapshot
from ..qat.plan import Site
from ..qat.simulation import required_simulation
from .budget import choose_budget
from .checkpoint import Progress, load_checkpoint, save_checkpoint
from .distillation import Distillation
from .examples import Examples
from .judge import Judge
from .layers import Layer, editable_layers
from .moments import measured_layers
from .ranging import ChosenRanges, MeasuredRanges
from .rounding import round_layer
from .teacher import Teacher

_JUDGEMENTS = 4  # during distillation
_CHECKPOINT_SECONDS = 30.0


class Run:
    def __init__(self, model: nn.Module, batches: Batches, steps: int | None, path: Path | None, shown: bool) -> None:
        start, self.simulation = time.monotonic(), required_simulation(model)
        self.model, self.path, self.shown = model, path, shown and ranks.rank() == 0
        ranks.copy_from_first([*model.parameters(), *model.buffers()])
        original = original_state(model, self.simulation.origin)
        self.teacher = Teacher(model, original or snapshot(model))
        self.progress, self.saved = self._resumed()
        self.examples = Examples(batches, self.simulation.plan.arity, ranks.rank(), self.progress.boundary)
        if steps != 0 and not self.examples.pool:
            raise ArgumentError("Fine-tuning holds examples out, so it needs at least 2 different ones. Give hundreds.")
        self.progress.boundary = self.examples.boundary
        self.budget = choose_budget(steps, self.simulation.ranges.bounds.device, self._pace, start)
        self.batch = min(self.budget.batch, self.examples.largest_batch)
        if self.budget.is_timed():
            self._say(f"On a CPU, fine-tuning stops after {self.budget.seconds / 60:.1f} minutes. Set steps for more.")
        self.held_out = list(joined(self.examples.held_out[: self.budget.held_out], self.batch))
        self.judge = Judge(self.teacher, self.held_out)
        self.ranging = (ChosenRanges if self.simulation.plan.target.keeps_ranges else MeasuredRanges)(
            model, self.examples, self.budget.survey, self.batch
        )
        self._start_from([snapshot(model) if original else None, self.saved.get("best")])

    def improve(self, augment: bool) -> None:
        layers = editable_layers(self.model, self.simulation.plan)
        if not self.progress.rounded:
            restore(self.model, self.teacher.state)
            with bar("Rounding", self.shown) as show:
                self._round(layers, show)
            self._consider()
            restore(self.model, self.best)
            self.progress.rounded = True
            self._save()
        distillation = Distillation(self.teacher, self.judge, layers)
        if earlier := self.saved.get("distillation"):
            distillation.load(earlier)
            self._consider()
        self.saved["distillation"] = distillation.tensors()
        if distillation.parameters and not self._is_late():
            with bar("Distilling", self.shown) as show:
                self._distil(distillation, augment, show)

    def stop(self, anew: bool = False) -> None:
        """Leave the model in the best state, and save."""
        restore(self.model, self.best, anew)
        original = {name: x.cpu() for name, x in self.teacher.state.items()}
        self.simulation.origin = None if self.best is self.teacher.state else Origin(original, digest(self.model))
        self._save()

    def _resumed(self) -> tuple[Progress, dict[str, State]]:
        plan = self.simulation.plan
        settings: tuple[object, ...] = (
            [(each.name, each.format.bits) for each in plan.quantizers],
            [site.is_end for site in plan.sites],
            # GFPQ weights have only one form.
            *(site.weights.format for site in plan.sites if site.weights and site.weights.format.clips),
        )
        with restored(self.model, self.teacher.state):
            trained = [each.requires_grad for each in self.model.parameters()]
            identity = hashlib.sha256(
                repr((digest(self.model), trained, settings, plan.preprocess)).encode()
            ).hexdigest()
        if self.path is None or not ranks.from_first(self.path.exists()):
            return Progress(identity), {}
        progress, saved = load_checkpoint(self.path, identity)
        self._say(f"Going on from {self.path}, after {progress.steps} steps.")
        return progress, saved

    def _pace(self) -> float:
        """Seconds of a float forward for each example."""
        inputs = next(joined(self.examples.held_out, min(self.examples.largest_batch, 2)))
        self.teacher(inputs)
        start = time.monotonic()
        self.teacher(inputs)
        return max(time.monotonic() - start, 1e-6) / example_count(inputs)

    def _start_from(self, candidates: list[State | None]) -> None:
        with restored(self.model, self.teacher.state):  # which so gets the ranges
            self.calibrated_error = self.ranging.start(self.judge)
        self.best, self.best_error = self.teacher.state, self.calibrated_error
        for candidate in filter(None, candidates):
            restore(self.model, candidate)
            self._consider()
        restore(self.model, self.best)

    def _is_late(self) -> bool:
        return self.budget.is_timed() and ranks.from_first(self.budget.seconds_left() <= 0)

    def _consider(self) -> None:
        self.ranging.update()
        if (error := self.judge()) < self.best_error:
            self.best, self.best_error = snapshot(self.model), error

    def _round(self, layers: dict[Site, Layer], show: Callable[[float], None]) -> None:
        batches = list(joined(self.examples.pool[: self.budget.survey], self.batch))
        for count, (layer, moments) in enumerate(measured_layers(self.teacher, layers, batches), 1):
            if self._is_late():
                self._say(f"Time ran out after rounding {count - 1} of {len(layers)} layers with care.")
                break
            round_layer(layer, moments)
            show(count / len(layers))
        show(1.0)
        ranks.copy_from_first(self.model.parameters())

    def _distil(self, distillation: Distillation, augment: bool, show: Callable[[float], None]) -> None:
        progress, budget = self.progress, self.budget
        if not budget.is_timed():
            progress.done = progress.steps / budget.steps
        left, seconds, last_saved = 1 - progress.done, budget.seconds_left(), time.monotonic()
        batches = self.examples.training_batches(self.batch, distillation.values.device, augment)
        while progress.done < 1 and distillation.step(next(batches), progress.steps + 1, progress.done):
            progress.steps += 1
            before, progress.done = progress.done, progress.steps / budget.steps
            if budget.is_timed():
                progress.done = ranks.from_first(max(progress.done, 1 - left * budget.seconds_left() / seconds))
            show(progress.done)
            if int(progress.done * _JUDGEMENTS) > int(before * _JUDGEMENTS):
                self._consider()
            if time.monotonic() > last_saved + _CHECKPOINT_SECONDS:
                self._save()
                last_saved = time.monotonic()

    def _save(self) -> None:
        if self.path is not None and self.progress.rounded and ranks.rank() == 0:
            save_checkpoint(self.path, self.progress, {**self.saved, "best": self.best})

    def _say(self, text: str) -> None:
        if self.shown:
            remark(text)
