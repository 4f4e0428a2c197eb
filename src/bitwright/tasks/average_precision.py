"""COCO's mAP, and the AP that a detector can be expected to have if the float model's scores are probabilities."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from torch import Tensor

from ..io.boxes import Objects
from .boxes import Detections, overlaps

_MATCH_IOU = 0.5
_SHARPNESS, _SLOPE, _KNEE = 3, 0.75, 0.025  # fitted to labels; docs/evaluation.md has the table


def coco_map(pairs: Sequence[tuple[Detections, Objects]]) -> dict[str, float]:
    """Return mAP50 and mAP50-95, over the classes that have objects."""
    from pycocotools.cocoeval import COCOeval

    classes = sorted({each for _, truth in pairs for each in truth.classes.tolist()})
    with redirect_stdout(io.StringIO()):  # it prints its progress
        wanted = _dataset([(each.corners, each.classes, each.crowd.int()) for _, each in pairs], "iscrowd", classes)
        found = _dataset([(each.corners, each.classes, each.scores) for each, _ in pairs], "score", classes)
        scorer = COCOeval(wanted, found, "bbox")
        scorer.params.areaRng, scorer.params.areaRngLbl, scorer.params.maxDets = [[0, np.inf]], ["all"], [100]
        scorer.evaluate()
        scorer.accumulate()
    precision = scorer.eval["precision"]  # by IoU first; -1 for a class that has only crowds
    parts = {"mAP50": precision[0], "mAP50-95": precision}
    return {name: float(each[each >= 0].mean()) if (each >= 0).any() else 0.0 for name, each in parts.items()}


def _dataset(images: list[tuple[Tensor, Tensor, Tensor]], key: str, classes: list[int]) -> Any:
    from pycocotools.coco import COCO

    entries: list[dict[str, Any]] = []
    for image, columns in enumerate(images):
        for (left, top, right, bottom), category, value in zip(*(each.tolist() for each in columns), strict=True):
            box = [left, top, max(right - left, 0), max(bottom - top, 0)]
            entry = {"image_id": image, "category_id": category, "bbox": box, "area": box[2] * box[3], key: value}
            entries.append({"id": len(entries) + 1, **entry})  # an id of 0 would count as no match
    built = COCO()
    built.dataset = {
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": each} for each in classes],
        "annotations": entries,
    }
    built.createIndex()
    return built


def expected_ap(found: Sequence[Detections], exact: Sequence[Detections], chances: Sequence[Tensor]) -> float:
    """Return the AP50 of `found`, where each box of `exact` is an object with its chance.

    All classes share one ranking, since a mean over classes jumps with every rare object of a few images.
    """
    hits = np.concatenate([_hits(*each) for each in zip(found, exact, chances, strict=True)])
    hits = hits[np.argsort(-np.concatenate([each.scores.numpy() for each in found]), kind="stable")]
    # Where a box is a hit, it counts itself in full.
    precision = (hits.cumsum() - hits + 1) / np.arange(1, len(hits) + 1)
    return float(hits @ precision) / max(sum(float(each.sum()) for each in chances), 1e-12)


def _hits(found: Detections, exact: Detections, chances: Tensor) -> np.ndarray:
    """Return the chance that each box is right. Best first, each takes the likeliest object that it covers."""
    covers = overlaps(found.corners.numpy(), exact.corners.numpy()) >= _MATCH_IOU
    covers &= found.classes.numpy()[:, None] == exact.classes.numpy()
    hits, left = np.zeros(len(covers)), chances.double().numpy().copy()
    for row in np.flatnonzero(covers.any(1)):
        taken = (left * covers[row]).argmax()
        if covers[row, taken]:
            hits[row], left[taken] = left[taken], 0.0
    return hits


def expected_loss(exact: Sequence[Detections], got: Sequence[Detections]) -> float:
    """Estimate how much mAP50 labels would show to be lost.

    The drop in expected AP overstates that, since it takes the float model for the best that there can be. Among faint
    boxes, and under little noise, a change is nearly as often for the better. So faint boxes count for less, and the
    loss starts quadratically.
    """
    chances = [each.scores**_SHARPNESS for each in exact]
    drop = max(expected_ap(exact, exact, chances) - expected_ap(got, exact, chances), 0.0)
    return _SLOPE * drop**2 / (drop + _KNEE)
