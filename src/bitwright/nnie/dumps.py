"""Read what the mapper writes at log_level 3, for the last calibration image."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import ArgumentError
from ..io.files import MIB, read_text
from .chip import from_fixed_point

MAX_DUMP = 1024 * MIB
_SUBFOLDERS = ("", "mapper_quant", "mapper_param")
_NAME = re.compile(
    r"(?P<layer>.+?)_(?:(?P<role>input|output)(?P<index>\d+)_(?P<shape>\d+_\d+_\d+)_quant\.(?:non)?linear\.hex"
    r"|(?P<number>weight|bias)\.hex|blob(?P<blob>\d)_\w+\.float)"
)
_BOX = re.compile(r'label="(?P<name>[^"\\]+)\\n(?P<body>[^"]*)"')


def file_stem(layer: str) -> str:
    return layer.replace("/", "_")


class Dumps:
    """The files in a folder, or in its `mapper_quant` and `mapper_param`. Layers are named as in the prototxt."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise ArgumentError(f"{folder} is not a folder. Give the one that the mapper ran in.")
        self.files: dict[tuple[str, str], Path] = {}
        self.output_shapes: dict[tuple[str, int], tuple[int, ...]] = {}
        for path in (path for sub in _SUBFOLDERS for path in sorted((folder / sub).glob("*_*"))):
            if match := _NAME.fullmatch(path.name):
                part = match["number"] or (f"blob{match['blob']}" if match["blob"] else match["role"] + match["index"])
                self.files[match["layer"], part] = path
                if match["role"] == "output":
                    self.output_shapes[match["layer"], int(match["index"])] = (1, *map(int, match["shape"].split("_")))
        if not self.files:
            raise ArgumentError(f"{folder} holds no mapper dumps. Run the mapper with [log_level] 3.")
        trees = [each / "cnn_net_tree.dot" for each in (folder, folder.parent) if (each / "cnn_net_tree.dot").is_file()]
        if not trees:
            raise ArgumentError(
                f"{folder} has no cnn_net_tree.dot, which holds the ranges. Copy it from the mapper's folder."
            )
        self.boxes = {file_stem(box["name"]): box["body"] for box in _BOX.finditer(read_text(trees[0], 64 * MIB))}

    def input_z(self, layer: str) -> list[int]:
        """Return the z of each input of an 8-bit layer. The graph stores 8 z."""
        found = re.search(r"data_delta: \(?(-?\d{1,6}(?:, -?\d{1,6})*)", self.boxes.get(file_stem(layer), ""))
        return [int(each) // 8 for each in found[1].split(", ")] if found else []

    def input_shape(self, layer: str) -> tuple[int, ...] | None:
        found = re.search(r"input size: (\d{1,9})\*(\d{1,9})\*(\d{1,9})", self.boxes.get(file_stem(layer), ""))
        return None if found is None else (1, *map(int, found.groups()))

    def words(self, layer: str, part: str) -> Tensor | None:
        """Return a .hex file's values as int32: "weight" or "input0" codes, the "bias", or "output0" in 20.12."""
        path = self.files.get((file_stem(layer), part))
        if path is None:
            return None
        try:
            return torch.from_numpy(np.array([int(word, 16) for word in _tokens(path)], np.uint32).view(np.int32))
        except (ValueError, OverflowError) as error:
            raise ArgumentError(f"{path} must hold one 32-bit hex number a line: {str(error)[:100]}.") from error

    def output(self, layer: str, index: int) -> Tensor | None:
        words = self.words(layer, f"output{index}")
        shape = self.output_shapes.get((file_stem(layer), index))
        return None if words is None or shape is None else from_fixed_point(self.shaped(layer, words, shape))

    def shaped(self, layer: str, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        if values.numel() != torch.Size(shape).numel():
            raise ArgumentError(
                f"A dump of {layer} has {values.numel()} values for shape {list(shape[1:])}. Copy it again."
            )
        return values.reshape(shape)

    def float_blobs(self, layer: str) -> list[Tensor]:
        """Return the mapper's own copy of a layer's float weights, to six digits."""
        blobs: list[Tensor] = []
        while (path := self.files.get((file_stem(layer), f"blob{len(blobs)}"))) is not None:
            try:
                blobs.append(torch.tensor([float(token) for token in _tokens(path)], dtype=torch.float32))
                if not blobs[-1].isfinite().all():
                    raise ValueError("one is not finite")
            except ValueError as error:
                raise ArgumentError(f"{path} must hold one number a line: {str(error)[:100]}.") from error
        return blobs


def _tokens(path: Path) -> list[str]:
    if not (tokens := read_text(path, MAX_DUMP).split()):
        raise ArgumentError(f"{path} is empty. Copy it again, or remove it.")
    return tokens
