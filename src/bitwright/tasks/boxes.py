"""One image's detections, and non-maximum suppression."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MIN_SCORE, NMS_IOU = 0.001, 0.45
MAX_DETECTIONS, _MAX_CANDIDATES = 300, 3000


class Detections(NamedTuple):
    corners: Tensor  # (N, 4): left, top, right and bottom, in the pixels of the model's input
    scores: Tensor
    classes: Tensor

    def at(self, index: Tensor) -> "Detections":
        return Detections(*(each[index] for each in self))

    def best(self, count: int) -> "Detections":
        """Return at most so many, best first, without those that are faint or not finite."""
        kept = self.at((self.scores > MIN_SCORE) & self.scores.isfinite() & self.corners.isfinite().all(1))
        return kept.at(kept.scores.argsort(descending=True, stable=True)[:count])


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the IoU of each box of `a` with each of `b`."""
    a, b = a.astype(np.float64).T[:, :, None], b.astype(np.float64).T[:, None]
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod(0)
    return shared / ((a[2:] - a[:2]).prod(0) + (b[2:] - b[:2]).prod(0) - shared).clip(1e-12)


def suppressed(found: Detections) -> Detections:
    """Run greedy NMS within each class."""
    found = found.best(_MAX_CANDIDATES)
    corners, classes = found.corners.numpy(), found.classes.numpy()
    alive, kept = np.ones(len(corners), bool), list[int]()
    while len(kept) < MAX_DETECTIONS and alive.any():
        kept.append(first := int(alive.argmax()))
        rivals = np.flatnonzero(alive & (classes == classes[first]))
        alive[rivals] = overlaps(corners[first : first + 1], corners[rivals])[0] <= NMS_IOU
        alive[first] = False
    return found.at(torch.tensor(kept, dtype=torch.int64))
