"""Settle a model's task, from the user's flags or from what the float model gives on a few images."""

import ast
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ArgumentError
from ..graph.inputs import tensors_in
from ..graph.signature import signature_of
from ..preprocess import IMAGE_CHANNELS
from .classification import Classification, gives_classes
from .detection import Detection
from .segmentation import Segmentation
from .similarity import Embedding, ImageOutput, OutputError
from .task import Task
from .user_code import Decode, check_boxes, decoded_by
from .yolo import FAMILIES, Layout, layouts_of

TASKS = tuple(each.name for each in (Classification, Detection, Segmentation, Embedding, ImageOutput, OutputError))
_MAX_MASK_CLASSES = 256


@dataclass(frozen=True)
class Sample:
    """The float model on a few images."""

    model: nn.Module
    images: Tensor  # preprocessed, on the CPU
    structure: Any  # what it returned, on the CPU
    is_bgr: bool

    @property
    def outputs(self) -> list[Tensor]:
        return tensors_in(self.structure)

    @property
    def size(self) -> tuple[int, int]:
        return self.images.shape[2], self.images.shape[3]

    @property
    def shapes(self) -> str:
        return str([list(y.shape) for y in self.outputs[:12]])


def chosen_task(
    sample: Sample, name: str | None, decode: str | Decode | None, has_labels: bool
) -> tuple[Task[Any], str]:
    """Return the task, and a note if the model is not recognized."""
    if callable(decode):
        return _own_detection(sample, decode), ""
    layouts = layouts_of(sample.outputs, sample.size, sample.model) if name in (None, Detection.name) else []
    fitting = [each for each in layouts if (each.is_sure if decode is None else each.family == decode)]
    if len(fitting) == 1 or (fitting and decode):
        return _yolo_detection(sample, fitting[0]), ""
    cure = decoding_cure(sample)
    if decode is not None or name == Detection.name:
        kind = f"no {FAMILIES[decode]} layout" if decode else "no one layout for certain"
        raise ArgumentError(f"The model's outputs, {sample.shapes}, fit {kind} at this size. Give {cure}.")
    if name is not None:
        if (task := _BUILDERS[name](sample)) is None:
            raise ArgumentError(
                f"--task {name} does not fit the model's outputs, {sample.shapes}. Leave it out, or give another."
            )
        return task, ""
    if (task := _BUILDERS[_guess(sample, has_labels)](sample)) and not isinstance(task, OutputError):
        return task, ""
    note = (
        f"The task was not recognized, so only the outputs' error is measured. Give --task, or for a detector {cure}."
    )
    return OutputError(), note


def decoding_cure(sample: Sample) -> str:
    """Return the flag that could read the outputs as boxes."""
    families = " or ".join(dict.fromkeys(each.family for each in layouts_of(sample.outputs, sample.size, sample.model)))
    return f"--decode {families + ', or ' if families else ''}FILE.py:function"


def _guess(sample: Sample, has_labels: bool) -> str:
    """Go by the first output, since others are often aids for training."""
    if not (outputs := sample.outputs) or outputs[0].shape[:1] != sample.images.shape[:1]:
        return OutputError.name
    y = outputs[0]
    if gives_classes(outputs, len(y)):
        has_unit_length = ((y.flatten(1).norm(dim=1) - 1).abs() < 1e-3).all() and (y < 0).any()
        return Embedding.name if has_unit_length and not has_labels else Classification.name
    if (maps := _as_maps(sample)) is None:
        return OutputError.name
    is_full_size = maps.shape[2:] == sample.size
    if not y.is_floating_point():
        return Segmentation.name if is_full_size else OutputError.name
    if maps.shape[1] in IMAGE_CHANNELS and maps.shape[2] >= sample.size[0] and _resembles(maps, sample.images):
        return ImageOutput.name
    if not is_full_size or maps.shape[1] > _MAX_MASK_CLASSES:
        return OutputError.name
    # A depth map or a painted image has the shape of these masks too.
    is_plain = maps.shape[1] not in IMAGE_CHANNELS or (maps.shape[1] == 1 and _is_decisive(maps))
    return Segmentation.name if is_plain or has_labels else OutputError.name


def _resembles(maps: Tensor, images: Tensor) -> bool:
    a, b = (F.adaptive_avg_pool2d(x.float().mean(1), (32, 32)).flatten(1) for x in (maps, images))
    return float(F.cosine_similarity(a - a.mean(1, True), b - b.mean(1, True)).mean()) > 0.8


def _is_decisive(maps: Tensor) -> bool:
    """Return whether these are probabilities, mostly near 0 or 1."""
    return bool(((maps >= 0) & (maps <= 1)).all()) and float((maps - 0.5).abs().mean()) > 0.45


def _as_maps(sample: Sample) -> Tensor | None:
    """Return the first output as (N, C, H, W), if it has the image's proportions."""
    y = next(iter(sample.outputs), torch.zeros(0))
    if y.dim() not in (3, 4) or len(y) != len(sample.images):
        return None
    (height, width), (down, across) = sample.size, y.shape[-2:]
    is_alike = abs(down * width - across * height) <= max(height, width) and min(down, across) > 1
    return (y if y.dim() == 4 else y[:, None]) if is_alike else None


def _classification(sample: Sample) -> Classification | None:
    return Classification(sample.outputs[0]) if gives_classes(sample.outputs[:1], len(sample.images)) else None


def _embedding(sample: Sample) -> Embedding | None:
    fits = any(y.is_floating_point() and y.numel() % len(sample.images) == 0 for y in sample.outputs[:1])
    return Embedding() if fits else None


def _segmentation(sample: Sample) -> Segmentation | None:
    maps = _as_maps(sample)
    fits = maps is not None and (maps.is_floating_point() or maps.shape[1] == 1)
    return Segmentation(sample.outputs[0], sample.size) if fits else None


def _image(sample: Sample) -> ImageOutput | None:
    maps = _as_maps(sample)
    return ImageOutput(sample.is_bgr) if maps is not None and maps.shape[1] in IMAGE_CHANNELS else None


_BUILDERS: dict[str, Callable[[Sample], Task[Any] | None]] = {
    Classification.name: _classification,
    Embedding.name: _embedding,
    Segmentation.name: _segmentation,
    ImageOutput.name: _image,
    OutputError.name: lambda sample: OutputError(),
}


def _yolo_detection(sample: Sample, layout: Layout) -> Detection:
    described = f"{FAMILIES[layout.family]}'s layout, {layout.variant}"
    return Detection(described, lambda ys, _: layout.decode(ys), sample.size, layout.classes, _names(sample.model))


def _own_detection(sample: Sample, function: Decode) -> Detection:
    decode = partial(decoded_by, function, sample.structure)
    check_boxes(decode(sample.outputs, len(sample.images)))
    described = f"boxes, by {getattr(function, '__name__', 'your function')}"
    return Detection(described, decode, sample.size, None, _names(sample.model))


def _names(model: nn.Module) -> dict[int, str]:
    """Return the classes' names, which Ultralytics keeps on a model and in its ONNX files."""
    names, signature = getattr(model, "names", None), signature_of(model)
    if signature is not None and len(text := signature.metadata.get("names", "")) in range(1, 1 << 20):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):  # they only label pictures
            names = ast.literal_eval(text)
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    return {key: name for key, name in pairs if isinstance(key, int) and isinstance(name, str)}
