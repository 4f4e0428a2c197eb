"""The verdict: whether an export is fine, why, and what to try next."""

import math
from dataclasses import dataclass

from .detection import Detection
from .figures import Evaluation, Verdict
from .similarity import Embedding, ImageOutput, OutputError

_ROUGH_IMAGES = 50
_ENOUGH_TO_LEARN = 500
_MAX_OUTPUT_ERROR = 0.5  # whatever the task, in case it was guessed wrongly
_MIN_FLOAT_FIGURE = 0.05  # against labels. Under it the preprocessing or the labels are most likely wrong


@dataclass(frozen=True)
class Effort:
    """What `convert` has done already, so that the advice is something else."""

    images: int
    steps: int
    can_widen: bool  # whether the target has wider layers
    wide_layers: int = 0
    is_all_wide: bool = False
    precision: str = "16 bits"  # of a wide layer


def cautious_loss(found: Evaluation) -> float:
    """Return the loss, with a margin where it is estimated. From 16 images it can be a third of the truth."""
    return found.loss * (1 + 8 / math.sqrt(found.images)) if _is_estimate(found) else found.loss


def _is_estimate(found: Evaluation) -> bool:
    """Return whether labels would show the loss itself."""
    return found.truth == "float" and found.task not in (OutputError.name, Embedding.name, ImageOutput.name)


def judge(found: Evaluation, effort: Effort, max_loss: float | None = None) -> Verdict:
    """`max_loss` is the user's own limit. More loss never gives a milder verdict."""
    limit = found.limit if max_loss is None else max_loss
    rough = f" Figures from {found.images} images are rough." if 0 < found.images < _ROUGH_IMAGES else ""
    original = found.metrics[0].original
    if found.truth == "function" and original == 0:
        return Verdict(False, "The float model itself scores 0, so the loss tells nothing.", ["Check evaluate."])
    if found.truth == "labels" and original is not None and original < _MIN_FLOAT_FIGURE:
        reason = f"The float model itself has an {found.figure} of only {original:.3f}, so the loss tells nothing."
        decoding = " --decode, and" if found.task == Detection.name else ""
        return Verdict(
            False, reason, [_INPUT, f"Check{decoding} that the labels number the classes as the model does."]
        )
    fine, reason = found.loss <= limit, _reason(found, limit)
    if fine and found.task != OutputError.name and (error := found.output_error or 0.0) > _MAX_OUTPUT_ERROR:
        fine, reason = False, f"Rounding changes the outputs greatly, by {error:.0%} of their size."
    advice = [] if fine else [_INPUT] * (found.truth == "float") + _cures(effort, max_loss is not None)
    if _is_estimate(found):
        advice += ["To measure the loss, and not estimate it, give --labels."] * (not fine or bool(rough))
    return Verdict(fine, reason + rough, advice)


_INPUT = "Check that --mean, --std, --scale, --bgr and --letterbox are as in the model's training."


def _reason(found: Evaluation, limit: float) -> str:
    bound = "within" if found.loss <= limit else "over"
    if found.task == OutputError.name:
        return (
            f"The outputs are {100 * found.loss:.3g}% from the float model's, {bound} the limit of {100 * limit:.3g}%. "
            "That is only a loose guide to the task's own figure."
        )
    unit = " dB" if found.task == ImageOutput.name else ""
    if found.loss <= 0:
        return f"No {found.figure} is {'expected to be ' * (found.truth == 'float')}lost."
    about = "an estimated " if found.truth == "float" and found.task != Embedding.name else ""
    amount = f"{found.loss:.3g}" if found.truth == "function" else f"{found.loss:.3f}"
    return f"It loses {about}{amount}{unit} of {found.figure}, {bound} the limit of {limit:.3g}{unit}."


def _cures(effort: Effort, has_limit: bool) -> list[str]:
    cures = []
    if not effort.steps:
        cures.append("Fine-tune: leave out --steps 0, or give more --steps.")
    if effort.is_all_wide:
        cures.append(
            f"Every layer that can be widened has {effort.precision} already."
            + " To accept the loss, raise --max-loss." * has_limit
        )
    elif effort.can_widen:
        count = max(2 * effort.wide_layers, 4)
        search = ", in place of --max-loss" if has_limit else ", or --max-loss X to find the fewest that lose at most X"
        cures.append(f"Give {effort.precision} to the layers that lose most: --high-precision {count}{search}.")
    if effort.steps:
        cures.append(f"Fine-tune for longer than these {effort.steps} steps: --steps {max(4 * effort.steps, 400)}.")
    if effort.images < _ENOUGH_TO_LEARN:
        cures.append(f"Put more in --images than these {effort.images}, like those that the chip will see.")
    return cures
