"""Read boxes in YOLO's format: a .txt for each image, with `class cx cy w h` or a polygon for each object."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..console import remark
from ..errors import ArgumentError
from .boxes import BoxLabels, Row
from .files import MIB, read_text
from .images import find_images
from .kinds import expecting

MAX_BYTES, _MAX_LIST_BYTES = 16 * MIB, 256 * MIB
_SLACK = 0.1  # tools let boxes stick out of the image a little
_FORM = "Write a class number, and then cx cy w h or a polygon's points, as shares of the image: 3 0.5 0.5 0.2 0.1"


def read_yolo_folder(folder: Path, images: Path, classes: int | None) -> BoxLabels:
    """Read a folder of images with their labels, a dataset's root, or a folder of just the labels."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (a link's own name may be what says "images")
    if paths := _images_in(folder / "images") or _images_in(folder):
        files = {path: _label_of(path) for path in paths}
    elif (twin := _swapped(folder, "labels", "images")) and (paths := _images_in(twin)):
        files = {path: folder / path.relative_to(twin).with_suffix(".txt") for path in paths}
    else:
        files = {path: folder / path.relative_to(images).with_suffix(".txt") for path in find_images(images)}
    lists = (each / "classes.txt" for each in (folder, folder / "labels", folder.parent))
    listed = next((each for each in lists if each.is_file()), None)
    names = read_text(listed, MAX_BYTES).strip().split("\n") if listed else []
    return BoxLabels(_read_all(folder, files, classes), {index: each.strip() for index, each in enumerate(names)})


def read_yolo_dataset(path: Path, classes: int | None) -> BoxLabels:
    """Read the `val` split of a dataset's YAML file."""
    import yaml

    try:
        content = yaml.safe_load(read_text(path, MIB))
    except (yaml.YAMLError, RecursionError) as error:
        raise ArgumentError(f"Cannot read {path} as YAML: {' '.join(str(error).split())[:200]}. Correct it.") from error
    split = content.get("val") if isinstance(content, dict) else None
    entries: list[Any] = split if isinstance(split, list) else [split]
    if not entries or not all(isinstance(each, str) for each in entries):
        raise ArgumentError(f"{path} names no images under `val`. Add a line such as `val: images/val`.")
    root = Path(content["path"].replace("\\", "/")).expanduser() if isinstance(content.get("path"), str) else Path()
    paths = [image for entry in entries for image in _split_images(path, root, entry.replace("\\", "/"))]
    names = content.get("names")
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    known = {key: str(name) for key, name in pairs if isinstance(key, int) and isinstance(name, str | int)}
    return BoxLabels(_read_all(path, {image: _label_of(image) for image in paths}, classes), known)


def _split_images(dataset: Path, root: Path, entry: str) -> list[Path]:
    # Roboflow writes ../valid/images for a folder beside the file.
    places = [dataset.parent / root / entry, root / entry, dataset.parent / entry.removeprefix("../")]
    if (place := next(filter(os.path.exists, places), None)) is None:
        raise ArgumentError(f"{dataset} names {places[0]}, which is missing. Correct `path`, or give that folder.")
    if place.is_dir():
        return find_images(place)
    lines = filter(None, map(str.strip, read_text(place, _MAX_LIST_BYTES).split("\n")))
    return [place.parent / line.replace("\\", "/") for line in lines]


def _images_in(folder: Path) -> list[Path]:
    with suppress(ArgumentError):
        return find_images(folder)
    return []


def _swapped(path: Path, old: str, new: str) -> Path | None:
    """Return the path with another name for its last folder of this one."""
    places = [index for index, part in enumerate(path.parts) if part == old]
    return Path(*path.parts[: places[-1]], new, *path.parts[places[-1] + 1 :]) if places else None


def _label_of(image: Path) -> Path:
    beside = image.with_suffix(".txt")
    return beside if beside.is_file() else _swapped(beside, "images", "labels") or beside


def _read_all(source: Path, files: dict[Path, Path], classes: int | None) -> dict[Path, list[Row]]:
    found = {image: _rows(file, classes) for image, file in files.items() if file.is_file()}
    if not any(found.values()):
        example = next((f", such as {each}" for each in sorted(source.glob("*.json"))), "")
        raise ArgumentError(
            f"{source} gives no boxes. Put each image's .txt beside it, or in labels/ beside images/; or give "
            f"--labels a dataset's .yaml or a COCO .json{example}."
        )
    bare = len(files) - len(found)
    remark(f"Boxes for {len(files)} images in {source}" + f"; {bare} have no .txt, and so no objects" * bool(bare))
    return {image: found.get(image, []) for image in files}


def _rows(path: Path, classes: int | None) -> list[Row]:
    with expecting(path, "YOLO labels"):
        lines = enumerate((each.partition("#")[0].split() for each in read_text(path, MAX_BYTES).split("\n")), 1)
        # Ultralytics drops repeated rows too.
        return list(dict.fromkeys(_row(f"{path}, line {number}", cells, classes) for number, cells in lines if cells))


def _row(place: str, cells: list[str], classes: int | None) -> Row:
    try:
        category, *numbers = map(float, cells)
    except ValueError as error:
        raise ArgumentError(f"{place} holds more than numbers with a point for decimals. {_FORM}") from error
    if not category.is_integer() or category < 0 or len(numbers) < 4 or len(numbers) % 2:
        raise ArgumentError(f"{place} is {' '.join(cells)[:60]!r}. {_FORM}")
    if category >= (classes or math.inf):
        raise ArgumentError(f"{place} has class {category:.0f}, but the model has {classes}. Number them from 0.")
    if not all(-_SLACK <= each <= 1 + _SLACK for each in numbers):
        raise ArgumentError(f"{place} has numbers outside 0 to 1. {_FORM}")
    if len(numbers) == 4:
        x, y, width, height = numbers
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2, int(category), False
    return min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2]), int(category), False
