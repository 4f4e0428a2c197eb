"""Read class labels from a table, or from folders that are named after the classes."""

import csv
import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from ..console import remark
from ..errors import ArgumentError, BitwrightWarning
from .files import MIB, check_name, read_text_and_encoding
from .images import SUFFIXES, find_images
from .kinds import expecting

MAX_BYTES = 256 * MIB
_CHINESE = "gb2312"  # as Excel saves on a Chinese Windows; most Western text would be valid in all of GBK
_SEPARATORS = "\t;,| "  # where several fit, the first wins: a comma may be a decimal mark, and a space part of a name
_SAMPLE_LINES, _SAMPLE_WIDTH = 20, 1 << 16
_ROW_FORM = "Give each row a file name with its suffix, a comma and a label, as in: cat.jpg,3"
_IMAGE_SUFFIX = re.compile(rf"({'|'.join(map(re.escape, SUFFIXES))})\b", re.IGNORECASE)
_QUOTED_OR_PADDING = re.compile(r"\"[^\"\n]*\"|[\"']| (?= )")
_LABEL_HEADS = re.compile(r"(class|label|target|category|y|标签|类别)([ _-]?(id|index|idx|name))?s?", re.IGNORECASE)
_NUMBER = re.compile(r"\+?\d{1,9}([.,]0+|(\.\d+)?e[+-]\d\d?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Labels:
    """Holds each image's label as it is written."""

    source: Path
    by_image: dict[Path, str]

    def numbered(self, classes: int) -> dict[Path, int]:
        """Return each image's class index. Names are numbered in sorted order, as torchvision's ImageFolder does."""
        counts = Counter(self.by_image.values())
        names = sorted(counts)
        numbers = _whole_numbers(names)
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
        if (highest := max(numbers.values())) >= classes:
            raise ArgumentError(
                f"{self.source} has the label {highest}, but the model has {classes} classes. Number them from 0."
            )
        return {path: numbers[name] for path, name in self.by_image.items()}


def _whole_numbers(names: list[str]) -> dict[str, int]:
    """Return the value of each label that is one, as spreadsheets and numpy.savetxt write them."""
    values = {name: float(name.replace(",", ".")) for name in names if _NUMBER.fullmatch(name)}
    thousands = {name for name in names if name.endswith((".000", ",000"))}
    doubtful = thousands if len(thousands) < len(names) or len(names) == 1 else set()  # else the mark is a decimal one
    return {name: int(value) for name, value in values.items() if value.is_integer() and name not in doubtful}


def read_labels(source: Path, images: Path) -> Labels:
    """Read a table, or a folder of class folders. A table's file names are also looked for in `images`."""
    if source.is_dir():
        return Labels(source, _from_folders(source))
    with expecting(source, "a table of labels"):
        return Labels(source, _from_table(source, images))


def _from_folders(folder: Path) -> dict[Path, str]:
    paths = find_images(folder)
    if loose := [path for path in paths if path.parent == folder]:
        raise ArgumentError(f"{loose[0]} is in no class folder. Move it into one, or give --labels a CSV file.")
    return {path: _composed(path.relative_to(folder).parts[0]) for path in paths}


def _from_table(path: Path, images: Path) -> dict[Path, str]:
    text, encoding = read_text_and_encoding(path, MAX_BYTES, _CHINESE)
    rows = _split(path, text)
    first, file_column = _first_record(path, rows)
    label_column = _label_column(path, rows[:first], rows[first:], file_column)
    records = [(line, _cell(row, file_column), _composed(_cell(row, label_column))) for line, row in rows[first:]]
    finders = [ImageFinder(path.parent, searches=False)]
    finders += [ImageFinder(folder) for folder in (path.with_suffix(""), images) if folder.is_dir()]
    finders.append(ImageFinder(Path(), searches=False))
    finder = max(finders, key=lambda each: sum(each.find(name) is not None for _, name, _ in records[:200]))
    labels: dict[Path, str] = {}
    doubt = None
    for line, name, label in records:
        if (image := finder.find(name)) is None:
            check_name(name)
            cure = "Save the table as UTF-8" if encoding == _CHINESE and not name.isascii() else "Correct the row"
            raise ArgumentError(f"{path}, line {line}: {name!r} is no single image in {finder.folder}. {cure}.")
        if not label or labels.setdefault(image, label) != label:
            raise ArgumentError(f"{path}, line {line}: {name!r} must have exactly one label. Correct the row.")
        folder = PurePosixPath(_composed(name).replace("\\", "/")).parent.name
        if not doubt and folder.casefold() not in ("", "..", _composed(image.parent.name).casefold()):
            doubt = f"Check that they are the right ones: {name!r} was taken for {image}, by its last name alone."
    if encoding == _CHINESE and (odd := next((each for each in labels.values() if not each.isascii()), None)):
        message = f"{path} is not in UTF-8, so it was read as Chinese. If {odd!r} is no label of yours, the classes "
        warnings.warn(message + "may be numbered wrongly. Save it as UTF-8.", BitwrightWarning, stacklevel=1)
    remark(f"Labels for {len(labels)} images in {finder.folder}")
    if doubt:
        remark(doubt)
    return labels


Rows = list[tuple[int, list[str]]]  # each with its line number


def _split(path: Path, text: str) -> Rows:
    """Split a table into cells, and drop blank rows and comments."""
    lines = text.split("\n")
    reader = csv.reader(lines, delimiter=_separator(path, lines), skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ArgumentError(f"Cannot read {path} as a table: {error}. Check its quotes.") from error
    return [(line, row) for line, row in rows if any(row) and not _is_comment(row)]


def _separator(path: Path, lines: list[str]) -> str:
    """Find the separator from the first lines that name an image."""
    records = islice(filter(_IMAGE_SUFFIX.search, lines), _SAMPLE_LINES)
    sample = "\n".join(line[:_SAMPLE_WIDTH].strip(" ") for line in records)
    if not sample:
        raise ArgumentError(f"{path} names no images. {_ROW_FORM}")
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        # The sniffer counts every space, and takes whatever stands beside a quote or an apostrophe for the separator.
        return sniffer.sniff(_QUOTED_OR_PADDING.sub("", sample), _SEPARATORS).delimiter
    except csv.Error as error:
        raise ArgumentError(f"{path} has no separator that splits all its rows alike. {_ROW_FORM}") from error


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and not any(map(_has_image_suffix, row))


def _has_image_suffix(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in SUFFIXES


def _composed(text: str) -> str:
    """Join accents to their letters, since macOS stores them apart."""
    return unicodedata.normalize("NFC", text)


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _first_record(path: Path, rows: Rows) -> tuple[int, int]:
    """Return the row and column of the first file name. The rows above it are the header."""
    for index, (_, row) in enumerate(rows):
        for column, cell in enumerate(row):
            if _has_image_suffix(cell):
                return index, column
    raise ArgumentError(
        f"{path} has no cell with just an image's file name. Put quotes around cells that hold a separator. {_ROW_FORM}"
    )


def _label_column(path: Path, header: Rows, records: Rows, file_column: int) -> int:
    """Return the only column beside the file names, or else the only one that is headed as labels."""
    filled = {column for _, row in records for column, cell in enumerate(row) if cell} - {file_column}
    headed = [column for column in filled if any(_LABEL_HEADS.fullmatch(_cell(row, column)) for _, row in header)]
    heads = [cell for _, row in header[-1:] for column, cell in enumerate(row) if column != file_column]
    if not filled or (not headed and len(heads) > len(filled) and any(map(_LABEL_HEADS.fullmatch, heads))):
        raise ArgumentError(f"{path} has file names but no labels. Add them, as in: cat.jpg,3")
    if len(filled) == 1:
        return filled.pop()
    if len(headed) == 1:
        width = max(len(row) for _, row in header)
        if line := next((line for line, row in records if any(row[width:])), None):
            raise ArgumentError(f"{path}, line {line} has more cells than the header. Put quotes around its label.")
        return headed[0]
    if headed:
        raise ArgumentError(f"{path} has {len(headed)} columns that are headed as labels. Keep just one.")
    raise ArgumentError(
        f"{path} has {len(filled)} columns beside the file names. Keep just one, or head the right one 'label'."
    )


class ImageFinder:
    """Finds an image by the end of its path, so that tables from other machines work.

    Without `searches`, the path must lead from the folder to the image as it is written.
    """

    def __init__(self, folder: Path, searches: bool = True) -> None:
        self.folder, self.searches = folder, searches
        self._groups: dict[tuple[str, ...], dict[str, list[Path]]] = {}

    def find(self, written: str) -> Path | None:
        """Return the image, or None unless exactly one fits."""
        found = self._search(written) if self.searches else []
        if len(found) == 1:
            return found[0]
        path = self.folder / written.replace("\\", "/")
        return path if _has_image_suffix(written) and os.path.isfile(path) else None  # noqa: PTH113 (it takes any text)

    def _search(self, written: str) -> list[Path]:
        name, *folders = reversed(_composed(written).replace("\\", "/").casefold().split("/"))
        found, end = self._grouped((), self._images).get(name, []), [name]
        for part in folders:
            if len(found) < 2 or not (inside := self._grouped(tuple(end), found).get(part)):
                break
            found, end = inside, [*end, part]
        return found

    @cached_property
    def _images(self) -> list[Path]:
        with suppress(ArgumentError):  # a folder with no images
            return find_images(self.folder)
        return []

    def _grouped(self, end: tuple[str, ...], paths: list[Path]) -> dict[str, list[Path]]:
        """Group the paths that have this end by the name before it, once."""
        if end not in self._groups:
            self._groups[end] = defaultdict(list)
            for path in paths:
                if len(path.parts) > len(end):
                    self._groups[end][_composed(path.parts[-len(end) - 1]).casefold()].append(path)
        return self._groups[end]
