"""Detection: mAP against labels or the float model's boxes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..io.boxes import Objects, clipped
from .average_precision import coco_map, expected_loss
from .boxes import Detections
from .figures import Box, Metric, View
from .task import Task
from .views import view_of

CONFIDENT, _MAX_DRAWN = 0.3, 20


@dataclass(frozen=True)
class Detection(Task[Detections]):
    description: str
    decode: Callable[[list[Tensor], int], list[Detections]]
    size: tuple[int, int]  # of the input: height and width
    classes: int | None  # None if the decoder does not tell
    names: Mapping[int, str]

    name, figure, limit = "detection", "mAP50", 0.03

    def read(self, outputs: list[Tensor], count: int) -> list[Detections]:
        return self.decode(outputs, count)

    def unfit_as_truth(self, exact: Sequence[Detections]) -> str:
        if any((each.scores > 1).any() for each in exact):
            return "The float model's scores pass 1, so they are no probabilities. Check the decoding."
        if not any(len(self._confident(each).scores) for each in exact):
            return f"The float model finds nothing with a score of {CONFIDENT} or more. Check the preprocessing."
        return ""

    def against_float(self, exact: Sequence[Detections], got: Sequence[Detections]) -> tuple[list[Metric], float]:
        truths = [
            Objects(each.corners, each.classes, torch.zeros_like(each.classes, dtype=torch.bool))
            for each in map(self._confident, exact)
        ]
        figures = coco_map(list(zip(got, truths, strict=True)))
        return [Metric(name, None, value) for name, value in figures.items()], expected_loss(exact, got)

    def against_labels(self, matches: Sequence[tuple[Detections, Objects]]) -> dict[str, float]:
        return coco_map(matches)

    def views(self, pixels: Tensor, exact: Detections, got: Detections) -> tuple[View, View]:
        plain = view_of(pixels)
        return self._drawn(plain, exact), self._drawn(plain, got)

    def _confident(self, found: Detections) -> Detections:
        return found.at((found.scores >= CONFIDENT) & (found.corners[:, 2:] > found.corners[:, :2]).all(1))

    def _drawn(self, view: View, found: Detections) -> View:
        found = self._confident(found._replace(corners=clipped(found.corners, *self.size))).best(_MAX_DRAWN)
        scale, columns = view.width / self.size[1], (x.tolist() for x in found)
        boxes = [
            Box([round(scale * each, 1) for each in corners], n, self.names.get(n, f"#{n}")[:40], round(score, 2))
            for corners, score, n in zip(*columns, strict=True)
        ]
        return replace(view, boxes=boxes)
