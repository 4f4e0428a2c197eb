"""Semantic segmentation: mIoU against mask images or the float model's masks."""

import colorsys
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..io.masks import IGNORED, Mask
from .classification import are_probabilities
from .figures import Metric, View
from .task import Task
from .views import hue_of, view_of

_MIN_SHARE = 1e-3  # of all pixels; a few stray ones would else count as much as a whole class


class Segmentation(Task[Tensor]):
    """A result is (C, H, W) scores, or (H, W) classes if the model takes the argmax itself."""

    name, figure, limit = "segmentation", "mIoU", 0.03

    def __init__(self, y: Tensor, size: tuple[int, int]) -> None:
        self.size, self.has_scores = size, y.is_floating_point()
        self.is_binary = self.has_scores and (y.dim() == 3 or y.shape[1] == 1)
        self.are_logits = not (bool(((y >= 0) & (y <= 1)).all()) if self.is_binary else are_probabilities(y))
        self.classes = 2 if self.is_binary else y.shape[1] if self.has_scores else 255
        self.description = f"scores of {self.classes} classes for each pixel" if self.has_scores else "a class map"

    def read(self, outputs: list[Tensor], count: int) -> list[Tensor]:
        y = outputs[0] if outputs[0].dim() == 4 else outputs[0][:, None]
        if not self.has_scores:
            return list(y[:, 0].long().clamp(0, self.classes - 1))
        y = y.float().nan_to_num()
        return list(torch.cat([torch.zeros_like(y) if self.are_logits else 1 - y, y], 1) if self.is_binary else y)

    def unfit_as_truth(self, exact: Sequence[Tensor]) -> str:
        first = int(self._mask(exact[0])[0, 0])
        if all(bool((self._mask(each) == first).all()) for each in exact):
            return "The float model gives every pixel the same class. Check the images and the preprocessing."
        return ""

    def against_float(self, exact: Sequence[Tensor], got: Sequence[Tensor]) -> tuple[list[Metric], float]:
        hard, own, soft = torch.zeros(3, 3, self.classes, dtype=torch.float64)
        for wanted, found in zip(exact, got, strict=True):
            a, b = self._mask(wanted), self._mask(found)
            hard += self._areas(b, a)
            own += self._expected_areas(a, wanted)
            soft += self._expected_areas(b, wanted)
        common = hard[2] >= _MIN_SHARE * hard[2].sum()
        common = common if common.sum() > 1 else hard[2] > 0  # a small foreground is all that there is to find
        loss = _mean_iou(own[:, common]) - _mean_iou(soft[:, common])
        return [Metric(self.figure, None, _mean_iou(hard[:, common]))], max(loss, 0.0)

    def match(self, result: Tensor, label: Mask) -> Tensor:
        truth = label.load()
        return self._areas(self._mask(result, self.size)[truth != IGNORED], truth[truth != IGNORED])

    def against_labels(self, matches: Sequence[Tensor]) -> dict[str, float]:
        areas = torch.stack(list(matches)).sum(0)
        return {self.figure: _mean_iou(areas[:, areas[2] > 0])}

    def views(self, pixels: Tensor, exact: Tensor, got: Tensor) -> tuple[View, View]:
        hues = [colorsys.hsv_to_rgb(hue_of(n) / 360, 0.9, 255.0 * (n > 0)) for n in range(self.classes)]
        a, b = (torch.tensor(hues)[self._mask(each, self.size)].permute(2, 0, 1) for each in (exact, got))
        return view_of((pixels + a) / 2), view_of((pixels + b) / 2)

    def _mask(self, result: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        if not self.has_scores:
            return (
                F.interpolate(result[None, None].float(), size, mode="nearest-exact")[0, 0].long() if size else result
            )
        return (F.interpolate(result[None], size, mode="bilinear")[0] if size else result).max(0).indices

    def _areas(self, found: Tensor, truth: Tensor) -> Tensor:
        """Return, by class, the pixels that are right, found, and true."""
        parts = found[found == truth], found.flatten(), truth.flatten()
        return torch.stack([each.bincount(minlength=self.classes) for each in parts]).double()

    def _expected_areas(self, found: Tensor, exact: Tensor) -> Tensor:
        """Do the same where each pixel's class is drawn from the float model's probabilities."""
        if not self.has_scores:
            return self._areas(found, exact)
        chances, found = (exact.softmax(0) if self.are_logits else exact).flatten(1), found.flatten()
        right = found.bincount(chances.gather(0, found[None])[0].double(), self.classes)
        return torch.stack([right, found.bincount(minlength=self.classes).double(), chances.sum(1).double()])


def _mean_iou(areas: Tensor) -> float:
    right, found, true = areas
    return float((right / (found + true - right)).mean().nan_to_num())
