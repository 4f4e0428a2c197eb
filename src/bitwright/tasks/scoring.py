"""`Scoring`: all that `convert` settles about evaluation before the long work."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import ArgumentError
from ..graph.inputs import Inputs
from ..graph.ultralytics_models import switch_heads
from ..io.coco_labels import read_coco
from ..io.images import ImageBatches, evenly
from ..io.labels import read_labels
from ..io.masks import read_masks
from ..io.yolo_labels import read_yolo_dataset, read_yolo_folder
from ..plan.target import CannotRun, Target
from ..runtime.batches import moved
from .choice import TASKS, Sample, chosen_task, decoding_cure
from .classification import Classification
from .detection import Detection
from .evaluator import AgainstFloat, AgainstLabels, ByFunction, Evaluator, FloatModel, OtherOutputs
from .figures import Evaluation
from .segmentation import Segmentation
from .similarity import ImageOutput
from .task import Task
from .user_code import Decode, Evaluate, chosen_decoder

_SAMPLE_IMAGES = 4
_DATASET_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Wishes:
    """What the user has said about evaluation."""

    task: str | None = None
    decode: str | Decode | None = None
    evaluate: Evaluate | None = None
    labels: Path | None = None

    @staticmethod
    def checked(task: Any, decode: Any, evaluate: Any, labels: Path | None) -> "Wishes":
        if task is not None and task not in TASKS:
            raise ArgumentError(f"--task is {task!r:.60}. Give one of {', '.join(TASKS)}.")
        if evaluate is not None and not callable(evaluate):
            raise ArgumentError(f"evaluate must be a function, not {evaluate!r:.60}.")
        if evaluate is not None and any(each is not None for each in (task, decode, labels)):
            raise ArgumentError("evaluate takes the place of task, decode and labels. Leave those out.")
        if decode is not None and task not in (None, Detection.name):
            raise ArgumentError(f"--decode is for detectors, and --task is {task}. Leave one out.")
        if labels is not None and not labels.exists():
            raise ArgumentError(f"--labels is {labels}, which is missing. Check the path.")
        return Wishes(task, chosen_decoder(decode), evaluate, labels)


def float_copy(model: nn.Module, rebuild: Callable[[], nn.Module]) -> nn.Module:
    """Return a twin that no later step changes. A model that cannot be copied is built again."""
    try:
        twin = copy.deepcopy(model)
    except (RuntimeError, TypeError):
        (twin := rebuild()).load_state_dict(model.state_dict())
    switch_heads(twin)  # as every export does
    return twin.eval()


class Scoring:
    """Holds the float model, its task, and any labels by image, in the form that the task takes."""

    def __init__(self, original: FloatModel, images: ImageBatches, folder: Path, wishes: Wishes) -> None:
        self.original, self.images = original, images
        batch = images.load(evenly(list(images.paths), min(images.size, _SAMPLE_IMAGES)))
        structure = moved(original.call(original.module.to(original.device), batch), "cpu")
        sample = Sample(original.module, original.images(batch), structure, original.preprocess.order == "BGR")
        self.task, self.note = chosen_task(sample, wishes.task, wishes.decode, wishes.labels is not None)
        self.labels: Mapping[Path, Any] = {}
        if wishes.labels is not None:
            self.task, self.labels = _labelled(self.task, wishes.labels, folder, images, sample)
        self._by_function = None if wishes.evaluate is None else ByFunction(original, wishes.evaluate, structure)

    def check_limit(self, max_loss: float | None) -> None:
        """Refuse a limit that no loss could pass, which is meant as a percentage."""
        is_share = self._by_function is None and not isinstance(self.task, ImageOutput)
        if is_share and max_loss is not None and max_loss >= 1:
            raise ArgumentError(
                f"--max-loss is {max_loss}, but this model's {self.task.figure} counts from 0 to 1. For {max_loss}%, "
                f"give {max_loss / 100}."
            )

    def class_batches(self) -> ImageBatches | None:
        """Return a classifier's labelled images, as `report` takes them."""
        is_labelled = self.labels and isinstance(self.task, Classification)
        return replace(self.images, paths=sorted(self.labels), labels=self.labels) if is_labelled else None

    def evaluator(self, held_out: Iterable[Inputs]) -> Evaluator:
        """Run the float model once, on the labelled images or else on these batches."""
        if self._by_function is not None:
            return self._by_function
        if not self.labels:
            return AgainstFloat(self.original, self.task, held_out, self.note)
        seen = len({path.resolve() for path in self.images.paths} & {path.resolve() for path in self.labels})
        note = f"{seen} of these images are in --images too, which can flatter the result." if seen else ""
        return AgainstLabels(self.original, self.task, self.images, self.labels, note)


def _labelled(
    task: Task[Any], source: Path, folder: Path, images: ImageBatches, sample: Sample
) -> tuple[Task[Any], Mapping[Path, Any]]:
    """Read the labels that the task takes. A detector also learns its classes' names from them."""
    suffix = "" if source.is_dir() else source.suffix.lower()
    if isinstance(task, Classification) and suffix not in (".json", *_DATASET_SUFFIXES):
        return task, read_labels(source, folder).numbered(task.classes)
    if isinstance(task, Segmentation) and source.is_dir():
        return task, read_masks(source, folder, images.framing, task.classes)
    if not isinstance(task, Detection) or not (source.is_dir() or suffix in (".json", *_DATASET_SUFFIXES)):
        raise ArgumentError(
            f"--labels {source} does not suit this model, whose outputs, {sample.shapes}, are read as "
            f"{task.description}. A classifier takes a table or class folders, a detector a folder of YOLO labels, a "
            ".yaml or a COCO .json, and a segmenter a folder of masks. Give --task segmentation, or for a detector "
            f"{decoding_cure(sample)}; or leave --labels out."
        )
    if source.is_dir():
        boxes = read_yolo_folder(source, folder, task.classes)
    else:
        boxes = (
            read_coco(source, folder, task.classes) if suffix == ".json" else read_yolo_dataset(source, task.classes)
        )
    return replace(task, names={**task.names, **boxes.names}), boxes.framed(images.framing)


def evaluate_export(
    evaluator: Evaluator, target: Target, export: Any, network: nn.Module, device: torch.device
) -> Evaluation:
    """Score the exported files; or, saying why, the prepared model that they were made from."""
    try:
        run = target.load_export(export, network, device)
        return replace(evaluator(lambda *inputs: run(inputs), True), source="Exported files")
    except (CannotRun, OtherOutputs) as cause:
        found = evaluator(network, True)
        note = f"The figures are the simulation's, since the export cannot be run to the model's outputs: {cause}."
        return replace(found, source="Simulation", notes=[*found.notes, note])
