"""The report as JSON."""

import json
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from ..errors import ArgumentError
from ..files import MIB, read_text
from .figures import Report

FORMAT, VERSION = "bitwright report", 2
MOST_BYTES = 256 * MIB


def as_json(report: Report) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, **asdict(report)}, ensure_ascii=False, allow_nan=False)


def from_json(path: Path) -> Report:
    text = read_text(path, MOST_BYTES)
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
