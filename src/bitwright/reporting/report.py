"""`Report`: the figures, with the ways to print, save and load them."""

import json
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from ..errors import ArgumentError
from ..io.files import MIB, PathLike, read_text, staged
from .figures import Figures
from .page import as_html
from .terminal import as_text

FORMAT, VERSION = "bitwright report", 2
MAX_BYTES = 256 * MIB


@dataclass(frozen=True)
class Report(Figures):
    """`print` it for tables. The fields from `examples` on are empty unless it was made with batches."""

    def __str__(self) -> str:
        return as_text(self)

    def save(self, path: PathLike) -> None:
        """Write one self-contained page if the name ends in .html, or the data if it ends in .json."""
        path = Path(path)
        write = {".html": as_html, ".htm": as_html, ".json": _as_json}.get(path.suffix.lower())
        if write is None or path.is_dir():
            raise ArgumentError(f"A report cannot be saved as {path}. Give a file name that ends in .html or .json.")
        with staged(path.parent) as folder:
            (folder / path.name).write_text(write(self), "utf-8", "replace")

    @staticmethod
    def load(path: PathLike) -> "Report":
        """Read a report that this or an earlier release saved as JSON."""
        text = read_text(Path(path), MAX_BYTES)
        try:
            data = json.loads(text)
            if not isinstance(data, dict) or data.get("format") != FORMAT:
                raise ValueError("it has no format mark")
            if data["version"] <= VERSION:
                return _built(Report, data)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ArgumentError(f"{path} is not a report: {cause}. Give a .json file from Report.save().") from error
        raise ArgumentError(f"{path} is a report of version {data['version']}. Upgrade bitwright to open it.")


def _as_json(report: Figures) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, **asdict(report)}, ensure_ascii=False, allow_nan=False)


def _built(kind: Any, data: Any) -> Any:
    if is_dataclass(kind) and isinstance(kind, type):
        # A field that is added later has a default, for the files from before it.
        needed = [each for each in fields(kind) if each.name in data or each.default is each.default_factory is MISSING]
        return kind(**{each.name: _built(each.type, data[each.name]) for each in needed})
    parts = get_args(kind)
    if isinstance(kind, UnionType):
        return None if data is None else _built(parts[0], data)
    if get_origin(kind) is list and isinstance(data, list):
        return [_built(parts[0], each) for each in data]
    if get_origin(kind) is tuple and isinstance(data, list):
        return tuple(_built(part, each) for part, each in zip(parts, data, strict=True))
    if type(data) is kind or (kind is float and type(data) is int):
        return kind(data)
    raise ValueError(f"{str(data)[:40]!r} stands where a {kind.__name__} belongs")
