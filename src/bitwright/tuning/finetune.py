"""`finetune`: runs the stages in turn, and keeps whichever state does best on held-out examples."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from ..capture.record import evaluating
from ..errors import ArgumentError
from ..files import PathLike
from ..progress import bar, remark
from ..qat.batches import Batches, Inputs, example_count, joined
from ..qat.calibration import calibrate
from ..qat.origin import Origin, State, digest, restore, restored, snapshot
from ..qat.plan import Site
from ..qat.representatives import representatives
from ..qat.simulation import required_simulation, unwrapped
from . import ranks
from .budget import choose_budget
from .checkpoint import Progress, load_checkpoint, save_checkpoint
from .distillation import Distillation
from .examples import Examples
from .layers import Layer, editable_layers
from .moments import measured_layers
from .rounding import round_layer
from .teacher import Judge, Teacher

_JUDGEMENTS = 4  # during distillation
_CHECKPOINT_SECONDS = 30.0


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
        checkpoint: A file to save progress in, and to go on from if it exists. It is deleted at the end.
        progress: Whether to show bars and remarks.
    """
    simulation, model = required_simulation(model), unwrapped(model)
    if steps is not None and (type(steps) is not int or steps < 0):
        raise ArgumentError(f"steps must be None, or a whole number from 0 up. Got {steps!r}.")
    if steps != 0 and not any(each.requires_grad for each in model.parameters()):
        raise ArgumentError("Every parameter is frozen, so nothing can learn. Call model.requires_grad_() first.")
    with torch.inference_mode(False), torch.no_grad(), evaluating(model), simulation.switched(True):
        before, origin, run = snapshot(model), simulation.origin, None
        try:
            run = _Run(model, batches, steps, None if checkpoint is None else Path(checkpoint), progress)
            return run.finish() if steps == 0 else run.improve().finish()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and run is not None:
                run.stop()
            else:
                restore(model, before)
                simulation.origin = origin
                simulation.ranges.start(simulation.ranges.bounds.abs())
            raise


class _Run:
    def __init__(self, model: nn.Module, batches: Batches, steps: int | None, path: Path | None, shown: bool) -> None:
        start, self.simulation = time.monotonic(), required_simulation(model)
        self.model, self.path, self.shown = model, path, shown and ranks.rank() == 0
        ranks.copy_from_first([*model.parameters(), *model.buffers()])
        own, origin = snapshot(model), self.simulation.origin
        earlier = origin.state if origin is not None and origin.still_describes(model) else None
        self.teacher = Teacher(
            model, own if earlier is None else {name: earlier[name].to(x) for name, x in own.items()}
        )
        self.progress, self.saved = Progress(self._identity()), dict[str, State]()
        if path is not None and steps != 0 and ranks.from_first(path.exists()):
            self.progress, self.saved = load_checkpoint(path, self.progress.identity)
            self._say(f"Going on from {path}, after {self.progress.steps} steps.")

        self.examples = Examples(batches, self.simulation.plan.arity, ranks.rank())
        self.budget = choose_budget(steps, self.simulation.ranges.bounds.device, self._pace(), start)
        if self.budget.seconds < float("inf"):
            self._say(
                f"On a CPU, fine-tuning stops after about {self.budget.seconds / 60:.1f} minutes. Set steps for more."
            )
        self.batch = min(self.budget.batch, self.examples.largest_batch)
        self.held_out = list(joined(self.examples.held_out[: self.budget.held_out], self.batch))
        self.judge = Judge(self.teacher, self.held_out)
        self.calibration = ranks.from_first(self._calibration())
        with restored(model, self.teacher.state):  # which so gets the ranges
            self._calibrate()
            self.calibrated_error = self.judge()
        self.best, self.best_error = self.teacher.state, self.calibrated_error
        for candidate in (own if earlier is not None else None, self.saved.get("best")):
            if candidate is not None:
                restore(model, candidate)
                self._consider()
        restore(model, self.best)
        self.distillation: Distillation | None = None

    def improve(self) -> "_Run":
        layers = editable_layers(self.model, self.simulation.plan)
        if not self.progress.rounded:
            restore(self.model, self.teacher.state)
            with bar("Rounding", self.shown) as show:
                self._round(layers, show)
            self._consider()
            restore(self.model, self.best)
            self.progress.rounded = True
            self._save()
        self._distil(Distillation(self.teacher, layers, self.held_out[0]))
        return self

    def finish(self) -> Finetuning:
        self._keep_best()
        if self.path is not None and self.progress.rounded and ranks.rank() == 0:
            self.path.unlink(missing_ok=True)
        return Finetuning(self.calibrated_error, self.best_error, self.progress.steps, self.calibration, self.held_out)

    def stop(self) -> None:
        self._keep_best()
        self._save()

    def _keep_best(self) -> None:
        restore(self.model, self.best)
        original = {name: x.cpu() for name, x in self.teacher.state.items()}
        self.simulation.origin = None if self.best is self.teacher.state else Origin(original, digest(self.model))

    def _identity(self) -> str:
        plan = self.simulation.plan
        formats = [(each.name, each.format.bits) for each in plan.quantizers]
        with restored(self.model, self.teacher.state):
            return hashlib.sha256(repr((digest(self.model), formats, plan.preprocess)).encode()).hexdigest()

    def _pace(self) -> float:
        """Seconds of a float forward for each example."""
        inputs = next(joined(self.examples.pool, min(self.examples.largest_batch, 2)))
        self.teacher(inputs)
        start = time.monotonic()
        self.teacher(inputs)
        return max(time.monotonic() - start, 1e-6) / example_count(inputs)

    def _calibration(self) -> list[Inputs]:
        """The chip's ranges will come from these examples alone, so the model's do too."""
        count = self.budget.survey
        if self.simulation.ranges.known():
            count *= 4  # the user's ranges may come from anywhere in the data
        else:
            calibrate(self.model, joined(self.examples.pool[:count], self.batch))
        return list(joined(representatives(self.model, self.examples.pool[:count], self.batch)[0], self.batch))

    def _calibrate(self) -> None:
        calibrate(self.model, self.calibration)
        ranks.copy_from_first([self.simulation.ranges.bounds])

    def _consider(self) -> None:
        self._calibrate()
        if (error := self.judge()) < self.best_error:
            self.best, self.best_error = snapshot(self.model), error

    def _round(self, layers: dict[Site, Layer], show: Callable[[float], None]) -> None:
        batches = list(joined(self.examples.pool[: self.budget.survey], self.batch))
        for count, (layer, moments) in enumerate(measured_layers(self.teacher, layers, batches), 1):
            if ranks.from_first(self.budget.seconds_left() < 0):
                self._say(f"Time ran out after rounding {count - 1} of {len(layers)} layers with care.")
                break
            round_layer(layer, moments)
            show(count / len(layers))
        show(1.0)
        ranks.copy_from_first(self.model.parameters())

    def _distil(self, distillation: Distillation) -> None:
        progress, self.distillation = self.progress, distillation
        for name, x in self.saved.get("distillation", {}).items():
            distillation.tensors()[name].copy_(x)
        first, seconds = progress.done, self.budget.seconds_left()
        if not distillation.parameters or ranks.from_first(seconds <= 0):
            return
        distillation.write()
        last_saved = time.monotonic()
        batches = self.examples.training_batches(self.batch, distillation.values.device)
        with bar("Distilling", self.shown) as show:
            while progress.done < 1:
                distillation.step(next(batches), progress.steps + 1, progress.done)
                progress.steps += 1
                by_clock = 1 - (1 - first) * self.budget.seconds_left() / seconds if seconds < float("inf") else 0.0
                before, progress.done = (
                    progress.done,
                    ranks.from_first(max(progress.steps / self.budget.steps, by_clock)),
                )
                show(progress.done)
                if int(progress.done * _JUDGEMENTS) > int(before * _JUDGEMENTS):
                    self._consider()
                if time.monotonic() > last_saved + _CHECKPOINT_SECONDS:
                    self._save()
                    last_saved = time.monotonic()

    def _save(self) -> None:
        if self.path is not None and self.progress.rounded and ranks.rank() == 0:
            training = self.saved.get("distillation", {}) if self.distillation is None else self.distillation.tensors()
            save_checkpoint(self.path, self.progress, {"best": self.best, "distillation": training})

    def _say(self, text: str) -> None:
        if self.shown:
            remark(text)
