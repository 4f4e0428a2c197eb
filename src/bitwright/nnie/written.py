"""Tell the files of an earlier NNIE export, and of `simulate`, from a user's."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from google.protobuf import text_format

from ..io.files import MIB, read_bytes
from ..io.images import open_image
from ..io.ownership import Claim, append_record, file_claim, files_in, is_ours, recorded_files, tensor_notes
from . import caffe, manifest
from .calibration import COUNTS

MANIFEST, HEADER, HOST = "manifest.json", "io.h", "host.onnx"
# The first release wrote this too, so it can only be widened. The docs ask users to change the log level.
_CFG = (
    r"\[prototxt_file] \./{0}\.prototxt\n\[caffemodel_file] \./{0}\.caffemodel\n\[instruction_name] \./{0}\n"
    r"\[net_type] 0\n\[batch_num] 1\n\[compile_mode] [012]\n\[is_simulation] 0\n\[log_level] \d\n\[sparse_rate] 0\n"
    r"\[internal_stride] 16\n(\[image_list] \./({0}(?:\.\d+)?)\.calibration\.txt\n"
    r"(\[image_type] 0\n\[norm_type] 0\n\[mean_file] null\n|\[image_type] [13]\n\[norm_type] 5\n"
    r"\[mean_file] \./\2\.mean\.txt\n\[data_scale] [\d.]+\n\[RGB_order] (RGB|BGR)\n))+"
)


def export_names(name: str, preprocessed: bool, calibrated: bool) -> list[str]:
    """Return the files that an export may have, if its model has one input."""
    suffixes = ["cfg", "prototxt", "stock.prototxt", "caffemodel", MANIFEST, HEADER, HOST]
    suffixes += ["mean.txt"] * preprocessed + ["calibration.txt"] * calibrated
    suffixes += [f"calibration/{index:02}.png" for index in range(COUNTS[-1]) if preprocessed and calibrated]
    return [f"{name}.{each}" for each in suffixes]


def record_export(folder: Path, name: str) -> None:
    """List the files in the stock prototxt, which takes comments, and which the mapper does not read.

    A mean file, a list or an image does not show by itself who wrote it.
    """
    append_record(folder, f"{name}.stock.prototxt", files_in(folder))


def exported_files(folder: Path, name: str) -> set[str]:
    """Return the files of the export of this name that are still as they were written."""
    pattern = _CFG.format(re.escape(str(name)))
    has_cfg = is_ours(folder, f"{name}.cfg", lambda path: re.fullmatch(pattern, _text(path, MIB)))
    found = recorded_files(folder, f"{name}.stock.prototxt") or set(_unrecorded_files(folder, name, has_cfg))
    return found | ({f"{name}.cfg"} if has_cfg else set())


def outputs_claim(path: Path) -> Claim:
    """Return the claim of `simulate --out`. No file that a cfg can name is of this kind."""
    return file_claim(
        path, lambda each: tensor_notes(each).keys() == {"images"}, "an output of simulate", "another --out"
    )


def _unrecorded_files(folder: Path, name: str, has_cfg: bool) -> Iterator[str]:
    """Know an export without a record, as the first release wrote it, by the exact form of each file."""
    shapes: list[list[int]] = []

    def is_prototxt(path: Path) -> bool:
        try:
            net = text_format.Parse(text := _text(path, caffe.MAX_TEXT), caffe.message("Net"))
        except text_format.ParseError:
            return False
        if is_same := net.name == name and bool(net.input_shape) and text_format.MessageToString(net) == text:
            shapes[:] = [list(each.dim) for each in net.input_shape]
        return is_same

    yield from (each for each in (f"{name}.prototxt", f"{name}.stock.prototxt") if is_ours(folder, each, is_prototxt))
    if is_ours(folder, f"{name}.caffemodel", partial(_is_caffemodel, name)):
        yield f"{name}.caffemodel"
    for suffix, start in ((MANIFEST, manifest.JSON_START), (HEADER, manifest.HEADER_START)):
        if is_ours(folder, f"{name}.{suffix}", partial(_starts_with, start)):
            yield f"{name}.{suffix}"
    cfg = _text(folder / f"{name}.cfg", MIB) if has_cfg else ""
    inputs = re.findall(r"\[image_list] \./(.*)\.calibration\.txt\n\[image_type] (\d)", cfg)
    for (stem, image_type), shape in zip(inputs, shapes, strict=False):
        listing = f"{stem}.calibration.txt"
        if image_type != "0":
            if is_ours(folder, f"{stem}.mean.txt", partial(_holds_numbers, np.float64, 1)):
                yield f"{stem}.mean.txt"
            yield from _listed_images(folder, stem, shape)
        elif is_ours(folder, listing, partial(_holds_numbers, np.float32, int(np.prod(shape)))):
            yield listing


def _listed_images(folder: Path, stem: str, shape: list[int]) -> Iterator[str]:
    listing, images = f"{stem}.calibration.txt", list[str]()

    def is_list(path: Path) -> bool:
        lines = _text(path, MIB).splitlines()
        images.extend(f"{stem}.calibration/{index:02}.png" for index in range(len(lines)))
        return 0 < len(lines) <= COUNTS[-1] and lines == [f"./{each}" for each in images]

    def is_image(path: Path) -> bool:
        with open_image(path, ["PNG"]) as image:
            return [1, len(image.getbands()), image.height, image.width] == shape and not image.info

    if is_ours(folder, listing, is_list) and (found := [each for each in images if is_ours(folder, each, is_image)]):
        yield from (listing, *found)


def _starts_with(pattern: str, path: Path) -> bool:
    return bool(re.match(pattern, _text(path, MIB)))


def _is_caffemodel(name: str, path: Path) -> bool:
    """Caffe's own files also hold each layer's connections and settings."""
    weights = caffe.message("Weights").FromString(data := read_bytes(path, caffe.MAX_WEIGHTS))
    weights.DiscardUnknownFields()
    fields = {tuple(field.name for field, _ in layer.ListFields()) for layer in weights.layer}
    return weights.name == name.encode() and fields <= {("name", "type", "blobs")} and weights.ByteSize() == len(data)


def _holds_numbers(dtype: type, each_line: int, path: Path) -> bool:
    with path.open(encoding="ascii") as lines:
        rows = (line.removesuffix("\n").split(" ") for line in lines)
        return all(len(row) == each_line and all(f"{dtype(each):.9g}" == each for each in row) for row in rows)


def _text(path: Path, max_bytes: int) -> str:
    return read_bytes(path, max_bytes).decode().replace("\r\n", "\n")
