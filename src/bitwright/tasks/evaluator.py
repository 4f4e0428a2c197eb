"""Evaluators: score any quantized version of a model beside the float one, whose results they keep."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..console import track
from ..errors import ArgumentError
from ..graph.inputs import Inputs, call_on_copy, tensors_in
from ..graph.trace import evaluating
from ..io.images import ImageBatches
from ..preprocess import Preprocess, to_pixels
from ..runtime.batches import byte_count, explaining_bad_batches, moved, split_batch
from ..torch_internals import tree_map_only
from .figures import Evaluation, Metric, Picture
from .similarity import OutputError, output_error
from .task import Task
from .user_code import Evaluate, Run, score_by, shaped_like

MAX_IMAGES, _MAX_BYTES = 64, 1 << 30  # without labels, and of the float outputs that are kept for that
_PICTURES = 4
_FUNCTION_LIMIT = 0.03  # of the float model's score, whose units are unknown

Quantized = Callable[..., Any]  # takes the model's inputs, and gives its outputs in any structure


class OtherOutputs(ArgumentError):
    """What was run does not give all the float model's outputs."""


@dataclass(frozen=True)
class FloatModel:
    """The original model, and how it is called."""

    module: nn.Module
    device: torch.device
    preprocess: Preprocess
    image_input: int = 0  # which of its inputs takes the images

    @torch.no_grad()
    def call(self, model: Quantized, batch: Any) -> Any:
        """Run any version of the model on a copy of a batch, which is a tensor or a tuple of inputs."""
        inputs = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        if not isinstance(model, nn.Module):
            return model(*tree_map_only(Tensor, lambda x: x.to(self.device, copy=True), inputs))
        with evaluating(model), explaining_bad_batches():
            return call_on_copy(model, inputs, self.device)

    def outputs(self, model: Quantized, batch: Any, like: Sequence[Tensor] = ()) -> list[Tensor]:
        """Return the outputs on the CPU. Any after those of `like` are a head's feature maps, and are dropped."""
        outputs = tensors_in(self.call(model, batch))
        if len(outputs) < len(like):
            raise OtherOutputs(f"it gives {len(outputs)} of the model's {len(like)} outputs")
        if not like:
            return [y.cpu() for y in outputs]
        return [_in_shape(y.cpu(), each) for y, each in zip(outputs, like, strict=False)]

    def images(self, batch: Any) -> Tensor:
        return tensors_in(batch)[self.image_input]

    def pixels(self, batch: Any) -> Tensor:
        return to_pixels(self.preprocess, self.images(batch)[:_PICTURES].cpu())


def _in_shape(y: Tensor, like: Tensor) -> Tensor:
    """Undo a chip's own view of a tensor, such as (N, C, 1, 1) for (N, C). `like` may be of another batch size."""
    is_view = y.dim() and like.dim() and y.shape[1:] != like.shape[1:] and y.shape[1:].numel() == like.shape[1:].numel()
    return y.reshape(len(y), *like.shape[1:]) if is_view else y


class Evaluator(Protocol):
    def __call__(self, model: Quantized, pictures: bool = False) -> Evaluation:
        """Score a prepared model, or any other callable that takes the float model's inputs."""


class AgainstFloat:
    """Takes the float model's results on up to 64 images for the truth."""

    def __init__(self, original: FloatModel, task: Task[Any], batches: Iterable[Inputs], note: str = "") -> None:
        self.original, self.batches, self.exact = original, list[Inputs](), list[list[Tensor]]()
        self.count = size = 0
        for batch in batches:
            if self.count < MAX_IMAGES and size < _MAX_BYTES:
                self.batches.append(batch := moved(split_batch(batch, MAX_IMAGES - self.count)[0], "cpu"))
                self.exact.append(original.outputs(original.module, batch))
                self.count, size = self.count + len(original.images(batch)), size + byte_count((self.exact[-1],))
        if not self.count:
            raise ArgumentError("There are no images to evaluate on. Pass at least one batch.")
        self.task, self.notes = task, [note] if note else []
        self.results = self._read(self.exact)
        if cause := task.unfit_as_truth(self.results):
            self.task, self.notes = OutputError(), [f"Only the outputs' error is measured. {cause}"]
            self.results = self._read(self.exact)

    def __call__(self, model: Quantized, pictures: bool = False) -> Evaluation:
        got = [self.original.outputs(model, *each) for each in zip(self.batches, self.exact, strict=True)]
        results = self._read(got)
        metrics, loss = self.task.against_float(self.results, results)
        found = _evaluation(self.task, "float", self.count, metrics, loss, self.notes)
        pixels = [x for batch in self.batches[: _PICTURES * pictures] for x in self.original.pixels(batch)]
        shown = _pictures(self.task, pixels, self.results, results)
        return replace(found, output_error=output_error(self.exact, got), pictures=shown)

    def _read(self, outputs: list[list[Tensor]]) -> list[Any]:
        counts = (len(self.original.images(batch)) for batch in self.batches)
        return [each for ys, count in zip(outputs, counts, strict=True) for each in self.task.read(ys, count)]


class AgainstLabels:
    """Scores all the labelled images, which are read anew each time."""

    def __init__(
        self, original: FloatModel, task: Task[Any], images: ImageBatches, labels: Mapping[Path, Any], note: str = ""
    ) -> None:
        self.original, self.task, self.images, self.labels = original, task, images, labels
        self.notes, self.like = [note] if note else [], list[Tensor]()
        self.exact, self.shown = self._score(original.module)

    def __call__(self, model: Quantized, pictures: bool = False) -> Evaluation:
        got, shown = self._score(model)
        metrics = [Metric(name, self.exact[name], value) for name, value in got.items()]
        loss = self.exact[self.task.figure] - got[self.task.figure]
        found = _evaluation(self.task, "labels", len(self.labels), metrics, loss, self.notes)
        pixels = [self.images.framing.load(path) for path in list(self.labels)[: _PICTURES * pictures]]
        return replace(found, pictures=_pictures(self.task, pixels, self.shown, shown))

    def _score(self, model: Quantized) -> tuple[dict[str, float], list[Any]]:
        """Return the metrics, and the first few results."""
        matches, first = [], list[Any]()
        for path, result in self._results(model):
            matches.append(self.task.match(result, self.labels[path]))
            first += [result][: _PICTURES - len(first)]
        return self.task.against_labels(matches), first

    def _results(self, model: Quantized) -> Iterator[tuple[Path, Any]]:
        paths = list(self.labels)
        for start in track(range(0, len(paths), self.images.size), "Scoring"):
            own = paths[start : start + self.images.size]
            outputs = self.original.outputs(model, self.images.load(own), self.like)
            self.like = self.like or [y.to("meta") for y in outputs]
            yield from zip(own, self.task.read(outputs, len(own)), strict=True)


class ByFunction:
    """Leaves the data and the figure to the user's `evaluate`."""

    def __init__(self, original: FloatModel, evaluate: Evaluate, structure: Any) -> None:
        self.original, self.evaluate, self.structure = original, evaluate, structure
        self.exact = score_by(evaluate, self._runner(original.module))

    def __call__(self, model: Quantized, pictures: bool = False) -> Evaluation:
        got, name = score_by(self.evaluate, self._runner(model)), getattr(self.evaluate, "__name__", "evaluate")
        metrics, limit = [Metric("Score", self.exact, got)], _FUNCTION_LIMIT * abs(self.exact)
        return Evaluation("custom", name, "function", 0, metrics, self.exact - got, "score", limit)

    def _runner(self, model: Quantized) -> Run:
        """Every version gives the model's own structure, on the batch's device."""

        def run(batch: Any) -> Any:
            outputs = self.original.outputs(model, batch, tensors_in(self.structure))
            return shaped_like(self.structure, [y.to(tensors_in(batch)[0].device) for y in outputs])

        return run


def _evaluation(
    task: Task[Any], truth: str, count: int, metrics: list[Metric], loss: float, notes: list[str]
) -> Evaluation:
    return Evaluation(task.name, task.description, truth, count, metrics, loss, task.figure, task.limit, notes=[*notes])


def _pictures(task: Task[Any], pixels: Sequence[Tensor], exact: Sequence[Any], got: Sequence[Any]) -> list[Picture]:
    pairs = (task.views(*each) for each in zip(pixels[:_PICTURES], exact, got, strict=False))
    return [Picture(*each) for each in pairs if each is not None]
