"""Reads class labels from a table, or from folders that are named after the classes."""

import csv
import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import ArgumentError, BitwrightWarning
from ..files import MIB, read_text
from ..images import SUFFIXES, find_images
from ..progress import remark

MOST_BYTES = 256 * MIB
_SEPARATORS = ",;\t| "
_LABEL_HEADS = re.compile(r"(class|label|target|category|y|标签|类别)([ _-]?(id|index|idx|name))?s?", re.IGNORECASE)
_WHOLE = re.compile(r"\+?(\d{1,9})([.,]0)?")  # more zeros could be a thousands separator


@dataclass(frozen=True)
class Labels:
    source: Path
    by_image: dict[Path, str]

    def numbered(self, classes: int) -> dict[Path, int]:
        """Numbers stand for themselves. Names are numbered in sorted order, as torchvision's ImageFolder does."""
        counts = Counter(self.by_image.values())
        names = sorted(counts)
        numbers = {name: int(found[1]) for name in names if (found := _WHOLE.fullmatch(name))}
        if len(numbers) < len(names):
            odd = min((name for name in names if name not in numbers), key=counts.__getitem__)
            if len(names) != classes or 2 * len(numbers) > len(names):
                raise ArgumentError(
                    f"{self.source} has {len(names)} different labels, {odd!r} among them, but the model has {classes} "
                    "classes. Give numbers from 0, or a name for every class."
                )
            numbers = {name: index for index, name in enumerate(names)}
            remark(
                "Classes: "
                + ", ".join(f"{n} {name}" for name, n in list(numbers.items())[:12])
                + ", ..." * (classes > 12)
            )
        elif self.source.is_dir() and list(numbers.values()) != sorted(numbers.values()):
            message = "Each folder's number is taken as its class. ImageFolder would sort 10 before 2; if the model "
            warnings.warn(message + "was trained so, give --labels a CSV file.", BitwrightWarning, stacklevel=1)
        if (most := max(numbers.values())) >= classes:
            raise ArgumentError(
                f"{self.source} has the label {most}, but the model has {classes} classes. Number them from 0."
            )
        return {path: numbers[name] for path, name in self.by_image.items()}


def read_labels(source: Path, images: Path) -> Labels:
    return Labels(source, _from_folders(source) if source.is_dir() else _from_table(source, images))


def _from_folders(folder: Path) -> dict[Path, str]:
    paths = find_images(folder)
    if loose := [path for path in paths if path.parent == folder]:
        raise ArgumentError(f"{loose[0]} is in no class folder. Move it into one, or give --labels a CSV file.")
    return {path: _composed(path.relative_to(folder).parts[0]) for path in paths}


def _from_table(path: Path, images: Path) -> dict[Path, str]:
    rows = _rows(path)
    # The images may lie in a folder with the table's name, be those of --images, or lie where its paths lead from it.
    finders = [_Finder(folder) for folder in (path.with_suffix(""), images) if folder.is_dir()]
    finders.insert(0, _Finder(path.parent, searches=False))
    first, file_column = _first_record(path, rows, finders)
    label_column = _label_column(path, rows[:first], rows[first:], file_column)
    names = [(line, _cell(row, file_column)) for line, row in rows[first:]]
    finder = max(finders, key=lambda each: sum(each.find(name) is not None for _, name in names[:200]))
    labels: dict[Path, str] = {}
    for (line, name), (_, row) in zip(names, rows[first:], strict=True):
        image, label = finder.find(name), _composed(_cell(row, label_column))
        if image is None:
            raise ArgumentError(
                f"{path}, line {line}: {name!r} is no single image in {finder.folder}. Correct the row."
            )
        if not label or labels.setdefault(image, label) != label:
            raise ArgumentError(f"{path}, line {line}: {name!r} must have exactly one label. Correct the row.")
    remark(f"Labels for {len(labels)} images in {finder.folder}")
    for _, name in names:
        folder, image = PurePosixPath(_composed(name).replace("\\", "/")).parent.name, finder.find(name)
        if image and folder not in ("", "..") and folder.casefold() != _composed(image.parent.name).casefold():
            remark(f"Check that they are the right ones: {name!r} was taken for {image}, by its last name alone.")
            break
    return labels


Rows = list[tuple[int, list[str]]]  # each with its line number


def _rows(path: Path) -> Rows:
    """The separator is the one that splits most lines alike. A space counts only where no other does."""
    lines = read_text(path, MOST_BYTES).split("\n")

    def split(separator: str, some: list[str]) -> Rows:
        reader = csv.reader(some, delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        return [(line, row) for line, row in rows if any(row) and not _is_comment(row)]

    def evenness(separator: str) -> float:
        widths = Counter(len(row) for _, row in split(separator, lines[:2000]) if len(row) > 1)
        return max(widths.values(), default=0) * (0.4 if separator == " " else 1) + (separator != ",") * 0.1

    try:
        return split(max(_SEPARATORS, key=evenness), lines)
    except csv.Error as error:
        raise ArgumentError(f"Cannot read {path} as a table: {error}. Check its quotes.") from error


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and not any(map(_has_image_suffix, row))


def _has_image_suffix(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in SUFFIXES


def _composed(text: str) -> str:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", text)


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _first_record(path: Path, rows: Rows, finders: "list[_Finder]") -> tuple[int, int]:
    """The first row that names an image, and the column in which it does. Titles and a header come before it."""
    for test in (_has_image_suffix, lambda cell: any(each.find(cell) for each in finders)):
        for index, (_, row) in enumerate(rows[:100]):
            if len(row) > 1 and (columns := [column for column, cell in enumerate(row) if test(cell)]):
                return index, columns[0]
    raise ArgumentError(f"{path} names no images. Each row needs a file name and a label, as in: cat.jpg,3")


def _label_column(path: Path, above: Rows, records: Rows, file_column: int) -> int:
    filled = {column for _, row in records[:200] for column, cell in enumerate(row) if cell} - {file_column}
    if not filled:
        raise ArgumentError(f"{path} has file names but no labels. Add them, as in: cat.jpg,3")
    if len(filled) == 1:
        return filled.pop()
    headed = [
        column for column in sorted(filled) if any(_LABEL_HEADS.fullmatch(_cell(row, column)) for _, row in above)
    ]
    numeric = [column for column in headed if _WHOLE.fullmatch(_cell(records[0][1], column))]
    if len(numeric or headed) == 1:
        return (numeric or headed)[0]
    raise ArgumentError(
        f"{path} has {len(filled)} columns beside the file names. Keep just one, or head the right one 'label'."
    )


class _Finder:
    """Finds an image by the end of its path, with or without its suffix, so tables from other machines work."""

    def __init__(self, folder: Path, searches: bool = True) -> None:
        """Without `searches`, a path must lead from the folder to the image as it is written."""
        self.folder, self.searches = folder, searches
        self.by_name: dict[str, list[Path]] | None = None

    def find(self, written: str) -> Path | None:
        if not self.searches:
            path = self.folder / written.replace("\\", "/")
            return path if _has_image_suffix(written) and os.path.isfile(path) else None  # noqa: PTH113 (it takes any text)
        if self.by_name is None:
            self.by_name = defaultdict(list)
            with suppress(ArgumentError):  # a folder with no images
                for path in find_images(self.folder):
                    self.by_name[_composed(path.name).casefold()].append(path)
                    self.by_name[_composed(path.stem).casefold()].append(path)
        *folders, name = _composed(written).replace("\\", "/").casefold().split("/")
        found = self.by_name.get(name, [])
        for depth, part in enumerate(reversed(folders)):
            inside = [
                path for path in found if [each.casefold() for each in path.parts[-depth - 2 : -depth - 1]] == [part]
            ]
            if len(found) < 2 or not inside:
                break
            found = inside
        return found[0] if len(found) == 1 else None
