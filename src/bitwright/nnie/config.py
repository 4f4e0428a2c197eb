"""The mapper's .cfg: one `[key] value` a line, with the keys of an input repeated for each input."""

import math
import os
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..console import remark
from ..errors import ArgumentError, BitwrightWarning
from ..io.files import MIB, read_text
from ..io.kinds import Kind, expecting

MAX_CONFIG = 1 * MIB
TENSOR, IMAGE, YUV420SP, YUV422SP = 0, 1, 3, 5  # image_type
_LINE = re.compile(r"\[\s*(\w+)\s*\]\s*(.*)")
_COMMENT = re.compile(r"(?:^|\s)(?:#|//).*")
_FOR_THE_NETWORK = {"prototxt_file", "caffemodel_file", "net_type", "compile_mode"}
_FOR_EACH_INPUT = {"image_list", "image_type", "norm_type", "mean_file", "data_scale", "rgb_order"}
_HARMLESS = {  # they change no value in the networks that can be simulated
    *("instruction_name", "batch_num", "is_simulation", "log_level", "internal_stride", "is_check_prototxt"),
    *("max_roi_frame_cnt", "roi_coordinate_file", "recurrent_tmax"),
}


@dataclass(frozen=True)
class InputConfig:
    image_list: str
    image_type: int = TENSOR
    norm_type: int = 0
    mean_file: str = "null"
    data_scale: float = 1 / 256
    order: str = "BGR"

    @property
    def has_mean(self) -> bool:
        return self.image_type != TENSOR and self.norm_type in (1, 2, 4, 5)


@dataclass(frozen=True)
class Config:
    """Paths are as written."""

    prototxt: str
    caffemodel: str
    instruction_name: str
    inputs: tuple[InputConfig, ...]
    compile_mode: int = 0

    def text(self) -> str:
        entries: list[tuple[str, object]] = [
            ("prototxt_file", self.prototxt),
            ("caffemodel_file", self.caffemodel),
            ("instruction_name", self.instruction_name),
            ("net_type", 0),
            ("batch_num", 1),
            ("compile_mode", self.compile_mode),
            ("is_simulation", 0),
            ("log_level", 0),
            ("sparse_rate", 0),
            ("internal_stride", 16),
        ]
        for each in self.inputs:
            entries += [("image_list", each.image_list), ("image_type", each.image_type)]
            entries += [("norm_type", each.norm_type), ("mean_file", each.mean_file)]
            if each.image_type != TENSOR:
                entries += [
                    ("data_scale", f"{each.data_scale:.12f}".rstrip("0").rstrip(".")),
                    ("RGB_order", each.order),
                ]
        return "".join(f"[{key}] {value}\n" for key, value in entries)


def read_config(path: Path) -> Config:
    with expecting(path, Kind.CFG):
        return _read_config(path)


def _read_config(path: Path) -> Config:
    values: dict[str, list[str]] = defaultdict(list)
    for number, raw in enumerate(read_text(path, MAX_CONFIG).split("\n"), 1):
        if line := _COMMENT.sub("", raw).strip():
            if not (match := _LINE.fullmatch(line)):
                raise ArgumentError(f"{path}, line {number}: expected `[key] value`, not {line[:60]!r}.")
            values[match[1].lower()].append(match[2].strip("\"'"))

    def get(key: str, index: int = 0, default: str | None = None, among: tuple[str, ...] = ()) -> str:
        given = values[key]
        value = given[min(index, len(given) - 1)] if given else default
        if not value:
            raise ArgumentError(f"{path} has no value for [{key}]. Add one.")
        if among and value.upper() not in among:
            raise ArgumentError(f"{path}: [{key}] is {value[:60]!r}. It must be one of {', '.join(among)}.")
        return value

    get("net_type", default="0", among=("0",))
    inputs, images = [], 0  # only images have a scale and an order
    for index in range(max(len(values["image_list"]), 1)):
        kind = int(get("image_type", index, among=("0", "1", "3", "5")))
        inputs.append(
            InputConfig(
                get("image_list", index),
                kind,
                int(get("norm_type", index, "0", tuple("012345"))),
                get("mean_file", index, "null"),
                _scale(path, get("data_scale", images, str(1 / 256))),
                get("rgb_order", images, "BGR", ("RGB", "BGR")).upper(),
            )
        )
        images += kind != TENSOR
    mode = int(get("compile_mode", default="0", among=("0", "1", "2")))
    files = get("prototxt_file"), get("caffemodel_file")
    _check_unused(path, values, len(inputs))
    return Config(*files, get("instruction_name", 0, "inst"), tuple(inputs), mode)


def _check_unused(path: Path, values: dict[str, list[str]], inputs: int) -> None:
    for key, given in values.items():
        if key in _FOR_THE_NETWORK | _FOR_EACH_INPUT:
            if len(set(given)) > 1 and len(given) > (inputs if key in _FOR_EACH_INPUT else 1):
                raise ArgumentError(f"{path} gives [{key}] too often, with different values. Remove the wrong one.")
        elif key not in _HARMLESS and not all(re.fullmatch(r"[0.]*|null", each) for each in given):
            message = f"{path}: [{key[:60]}] is not simulated, so the chip's results may differ. Check its spelling."
            warnings.warn(message, BitwrightWarning, stacklevel=1)


def _scale(path: Path, text: str) -> float:
    try:
        if math.isfinite(scale := float(text)) and scale > 0:
            return scale
    except ValueError:
        pass
    raise ArgumentError(f"{path}: [data_scale] is {text[:60]!r}. It must be a positive number such as 0.0039062.")


def locate(written: str, *folders: Path) -> Path:
    """Find a path from a cfg or an image list, relative to one of `folders` or, as for the mapper, to the working one.

    Such files travel between machines. If the path is not there, its last parts are looked for, with a warning.
    """
    path = Path(written.replace("\\", "/"))
    for start in range(min(len(path.parts), 64)):
        for folder in folders if start else (*folders, Path()):
            if os.path.isfile(candidate := folder.joinpath(*path.parts[start:])):  # noqa: PTH113 (never raises)
                if start:
                    message = f"Files under {Path(*path.parts[:start])} are missing, so those in {folder} are used."
                    warnings.warn(message, BitwrightWarning, stacklevel=1)
                return candidate
    return folders[0] / path


def locate_from_cfg(written: str, folder: Path) -> Path:
    """As `locate`, and say if the file was found from the working folder."""
    path = locate(written, folder)
    if path == Path(written.replace("\\", "/")) != folder / path:
        remark(f"{written} is taken from the working folder, since {folder} has no such file.")
    return path
