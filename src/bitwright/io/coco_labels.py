"""Read boxes from a COCO annotation file."""

import json
import math
from pathlib import Path
from typing import Any

from ..console import remark
from ..errors import ArgumentError
from .boxes import BoxLabels, Row
from .files import MIB, read_text
from .kinds import Kind, expecting
from .labels import ImageFinder
from .placement import image_size

MAX_BYTES = 1024 * MIB


def read_coco(path: Path, images: Path, classes: int | None) -> BoxLabels:
    """Classes are the categories in the order of their ids. The images are looked for near the file and in `images`."""
    with expecting(path, Kind.JSON):
        text = read_text(path, MAX_BYTES)
        try:
            return _labels(path, json.loads(text), images, classes)
        except ArgumentError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ArgumentError(
                f"{path} is no COCO annotation file: {cause}. Give one with images, categories, and annotations that "
                "have an image_id, a category_id and a bbox."
            ) from error


def _labels(path: Path, content: dict[str, Any], images: Path, classes: int | None) -> BoxLabels:
    entries, annotations = {each["id"]: each for each in content["images"]}, content["annotations"]
    names = {each["id"]: str(each.get("name", each["id"])) for each in content["categories"]}
    numbers = _numbered(path, sorted(names), {each["category_id"] for each in annotations}, classes)
    finder = _finder(path, images, [each["file_name"] for each in entries.values()])
    files = {key: file for key, each in entries.items() if (file := finder.find(each["file_name"]))}
    if not files:
        raise ArgumentError(f"The images that {path} names are neither beside it nor in {images}. Put it beside them.")
    rows: dict[Path, list[Row]] = {file: [] for file in files.values()}
    sizes = {key: _size(entries[key], file) for key, file in files.items()}
    for each in annotations:
        if (key := each["image_id"]) not in entries:
            raise ValueError(f"an annotation is for image {key!r}, which it does not list")
        if key in files:
            (left, top, width, height), (across, down) = map(float, each["bbox"]), sizes[key]
            if not math.isfinite(left + top + width + height) or min(width, height) < 0:
                raise ValueError(f"{each['bbox']} is no left, top, width and height")
            corners = left / across, top / down, (left + width) / across, (top + height) / down
            rows[files[key]].append((*corners, numbers[each["category_id"]], bool(int(each.get("iscrowd") or 0))))
    if not any(rows.values()):
        raise ArgumentError(f"{path} has no boxes for the images in {finder.folder}. Give a file that has.")
    lost = len(entries) - len(files)
    remark(
        f"Boxes for {len(files)} images in {finder.folder}" + f"; {lost} more are listed, and not there" * bool(lost)
    )
    return BoxLabels(rows, {number: names[key] for key, number in numbers.items()})


def _size(entry: dict[str, Any], file: Path) -> tuple[float, float]:
    """The size in the file comes first, since the image may have been shrunk after it was labelled."""
    width, height = float(entry.get("width") or 0), float(entry.get("height") or 0)
    return (width, height) if width > 0 and height > 0 else image_size(file)


def _numbered(path: Path, listed: list[Any], used: set[Any], classes: int | None) -> dict[Any, int]:
    if unknown := used - set(listed):
        raise ValueError(f"an annotation has the category {unknown.pop()!r}, which it does not list")
    if classes == len(listed) - 1 and listed[0] not in used:  # a background, or Roboflow's parent of all classes
        listed = listed[1:]
    if classes not in (None, len(listed)):
        raise ArgumentError(
            f"{path} lists {len(listed)} categories, but the model has {classes} classes. List each of the model's, "
            "with ids in its order."
        )
    return {key: number for number, key in enumerate(listed)}


def _finder(path: Path, images: Path, names: list[str]) -> ImageFinder:
    """Return the finder that finds most. COCO keeps annotations/instances_val2017.json beside val2017/."""
    here, split = path.absolute().parent, path.stem.rpartition("_")[2]
    near = [here / each for each in ("", split, "images", "data")]
    near += [here.parent / each for each in (split, f"images/{split}", "images", "")]
    finders = [*(ImageFinder(each, searches=False) for each in near), ImageFinder(images)]
    sample = names[:: len(names) // 2000 + 1]
    return max(finders, key=lambda each: sum(each.find(name) is not None for name in sample))
