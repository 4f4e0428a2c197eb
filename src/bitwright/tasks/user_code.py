"""The user's own `decode` and `evaluate` functions."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError, BitwrightError
from ..io.factories import named_in
from ..torch_internals import tree_map_only
from .boxes import MAX_DETECTIONS, Detections
from .yolo import FAMILIES

Run = Callable[[Any], Any]  # from a preprocessed batch to the model's outputs
Evaluate = Callable[[Run], float]
Decode = Callable[[Any], Any]
_FORM = "Return boxes (N, 4) as left, top, right and bottom in the input's pixels, scores (N,) and classes (N,)."


def chosen_decoder(decode: Any) -> str | Decode | None:
    """Return the name of a built-in layout, or a function."""
    if decode is None or callable(decode):
        return decode
    text = os.fspath(decode) if isinstance(decode, str | os.PathLike) else ""
    if text.lower() in FAMILIES:
        return text.lower()
    module, _, name = text.rpartition(":")
    if not (module and name) or not callable(found := named_in(module, name)):
        raise ArgumentError(f"--decode is {decode!r:.80}. Give {', '.join(FAMILIES)}, or FILE.py:function.")
    return found


def shaped_like(structure: Any, outputs: list[Tensor]) -> Any:
    """Put tensors into the tuples and dicts in which the model returns them."""
    remaining = iter(outputs)
    return tree_map_only(Tensor, lambda _: next(remaining), structure)


def decoded_by(function: Decode, structure: Any, outputs: list[Tensor], count: int) -> list[Detections]:
    """Call the function for each image, on copies, since decoders often write into their input."""
    if count > 1 and any(y.shape[:1] != (count,) for y in outputs):
        raise ArgumentError("The model's outputs have no row for each image, so --decode needs --batch 1. Give that.")
    found = []
    for index in range(count):
        with _blamed("The function of --decode"):
            result = function(shaped_like(structure, [(y[index, None] if count > 1 else y).clone() for y in outputs]))
        found.append(_as_detections(result))
    return found


def _as_detections(result: Any) -> Detections:
    try:
        corners, scores, classes = (torch.as_tensor(each).detach().cpu().float() for each in result)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"The function of --decode returns a {type(result).__name__}. {_FORM}") from error
    if not (corners.numel() or scores.numel() or classes.numel()):
        corners, scores, classes = torch.zeros(0, 4), torch.zeros(0), torch.zeros(0)
    if scores.dim() != 1 or (corners.shape, classes.shape) != ((len(scores), 4), scores.shape) or classes.frac().any():
        shapes = ", ".join(str(list(each.shape)) for each in (corners, scores, classes))
        raise ArgumentError(f"The function of --decode returns shapes {shapes}, or classes with fractions. {_FORM}")
    return Detections(corners, scores, classes.long()).best(MAX_DETECTIONS)


def check_boxes(found: list[Detections]) -> None:
    """Refuse the two usual mistakes, which would only give a low score."""
    corners = torch.cat([each.corners for each in found])
    if len(corners) and corners.abs().max() < 2:
        raise ArgumentError(f"The boxes of --decode are shares of the image. Multiply them by its size. {_FORM}")
    if (corners[:, 2:] < corners[:, :2]).any(1).float().mean() > 0.2:
        raise ArgumentError(f"The boxes of --decode end before they begin, as if they held widths. {_FORM}")


def score_by(evaluate: Evaluate, run: Run) -> float:
    with _blamed("evaluate"):
        result = evaluate(run)
    with suppress(TypeError, ValueError, RuntimeError):
        if math.isfinite(result):
            return float(result)
    raise ArgumentError(f"evaluate returns {result!r:.60}. Return one finite number, where higher is better.")


@contextmanager
def _blamed(who: str) -> Iterator[None]:
    try:
        yield
    except (BitwrightError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ArgumentError(f"{who} raises {type(error).__name__}: {error}") from error
