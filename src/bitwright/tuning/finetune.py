"""`finetune`: run the stages in turn, and keep whichever state does best on held-out examples."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

from .. import distributed
from ..console import showing_progress
from ..errors import ArgumentError
from ..graph.inputs import Inputs
from ..graph.trace import evaluating
from ..io.files import PathLike
from ..io.ownership import typed_path
from ..io.signals import stops_as_ctrl_c
from ..io.staging import check_writable, claimed
from ..runtime.batches import Batches
from ..runtime.prepared import require_plain, runtime_of, unwrapped
from ..torch_internals import BatchNormBase
from .cudnn import without_cudnn
from .distillation import distill
from .gptq import gptq
from .resume import Recipe, resume_claim
from .run import TuningRun
from .teacher import restore, snapshot

Stage = Callable[[TuningRun], None]
# The first starts from the calibrated float weights, and each later one from the best state so far.
STAGES: list[Stage] = [gptq, distill]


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

    It calibrates, then runs GPTQ and distillation.
    It never leaves the model worse than the calibrated one on the examples that it holds out. After Ctrl-C the model
    has the best state so far, and after an error its old one. Under `torchrun`, every rank calls it with its own share.

    Args:
        batches: As for `calibrate`. Up to 1 GiB is kept in memory, and more is streamed.
        steps: Of gradient descent. The default is 400, or on a CPU as many of those as fit in under six minutes.
            0 only calibrates.
        augment: Whether to mirror and shift each input that has four axes.
        checkpoint: A file to save progress in, and to go on from if it exists. It stays when the run is over.
            With it, SIGTERM and SIGHUP act as Ctrl-C, unless the program handles them itself.
        progress: Whether to show bars and remarks.
    """
    with showing_progress(progress):
        return run_stages(model, batches, steps, augment, checkpoint)


def run_stages(
    model: nn.Module,
    batches: Batches,
    steps: int | None,
    augment: bool,
    checkpoint: PathLike | None,
    recipe: Recipe | None = None,
) -> Finetuning:
    """Do the work of `finetune`. The recipe is only stored in the resume file."""
    runtime, model = runtime_of(model), unwrapped(model)
    require_plain(model, "finetune")
    if steps is not None and (type(steps) is not int or steps < 0):
        raise ArgumentError(f"steps must be None, or a whole number from 0 up. Got {steps!r}.")
    if steps != 0 and not any(each.requires_grad for each in model.parameters()):
        raise ArgumentError("Every parameter is frozen, so nothing can learn. Call model.requires_grad_() first.")
    path = None if checkpoint is None or steps == 0 else typed_path(checkpoint)
    if path is not None and distributed.rank() == 0:
        with claimed(resume_claim(path)):
            check_writable(path.parent)
    stops = nullcontext() if path is None else stops_as_ctrl_c()
    shown = showing_progress(distributed.rank() == 0)
    with stops, shown, torch.inference_mode(False), torch.no_grad(), evaluating(model), runtime.quantization(True):
        before, teacher, run = snapshot(model), runtime.teacher, None
        settings, plan = runtime.settings, runtime.plan
        try:
            with runtime.replaying(model), without_cudnn(model):
                run = TuningRun(model, batches, steps, augment, path, recipe)
                for stage in STAGES if steps != 0 else ():
                    _run_stage(stage, run)
            run.stop()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and run is not None:
                run.stop(new_memory=True)
            else:
                if runtime.plan is not plan:  # to suit the resume file
                    runtime.change_plan(settings, plan)
                restore(model, before, new_memory=True)
                runtime.teacher = teacher
                runtime.observers.reset(runtime.observers.min_max.abs())
            raise
    return Finetuning(run.calibrated_loss, run.best_loss, run.progress.steps, run.ranges.batches, run.held_out)


def _run_stage(stage: Stage, run: TuningRun) -> None:
    validations = run.validations
    statistics = {
        x: x.clone() for each in run.model.modules() if isinstance(each, BatchNormBase) for x in each.buffers()
    }
    try:
        stage(run)
    finally:
        changed = [x.copy_(before) for x, before in statistics.items() if not x.allclose(before, 0, 0, True)]
    if changed:
        raise ArgumentError("A stage changed BatchNorm statistics, which the teacher shares. Change only parameters.")
    if run.validations == validations:
        run.validate()
    restore(run.model, run.best)
    run.save()
