"""Compare the dumps that the mapper writes at log_level 3 with the simulation, a layer at a time.

Each layer is replayed from the mapper's own input, so a fault shows in the layer that has it and not in all after it.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..console import table
from ..errors import ArgumentError
from ..formats import GFPQ
from ..io.files import MIB, read_text
from ..io.kinds import expecting
from ..kernels.weights import MAX_BIAS
from .caffe import attach_blobs, blobs_needed, load_caffemodel, read_prototxt
from .chip import Chip
from .config import locate_from_cfg, read_config
from .fixed_point import from_fixed_point, truncated
from .hardware import Buffer
from .layers import WEIGHTED, Layer
from .parameters import bias_steps, weight_z
from .simulator import cosine

MAX_DUMP = 1024 * MIB
_DUMP = "a mapper's dump"
_SUBFOLDERS = ("", "mapper_quant", "mapper_param")
_NAME = re.compile(
    r"(?P<layer>.+?)_(?:(?P<role>input|output)(?P<index>\d+)_(?P<shape>\d+_\d+_\d+)_quant\.(?:non)?linear\.hex"
    r"|(?P<number>weight|bias)\.hex|blob(?P<blob>\d)_\w+\.float)"
)
_BOX = re.compile(r'label="(?P<name>[^"\\]+)\\n(?P<body>[^"]*)"')

MIN_EQUAL_CODES = 0.999  # the mapper's float dumps have six digits
MIN_COSINE = 0.999
MAX_RELATIVE_ERROR = 0.02  # of the largest output: half a GFPQ step
_UNIT = 1 / 4096


def file_stem(layer: str) -> str:
    return layer.replace("/", "_")


class Dumps:
    """The files in a folder, or in its `mapper_quant` and `mapper_param`. Layers are named as in the prototxt."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            with expecting(folder, "a folder of dumps"):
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
        with expecting(trees[0], "the mapper's graph"):
            self.boxes = {file_stem(box["name"]): box["body"] for box in _BOX.finditer(read_text(trees[0], 64 * MIB))}
            if not self.boxes:
                raise ArgumentError(f"{trees[0]} describes no layers. Copy it again from the mapper's folder.")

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
        with expecting(path, _DUMP):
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
            with expecting(path, _DUMP):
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


@dataclass
class DumpFinding:
    """None stands where the dump lacks what a figure needs."""

    layer: str
    equal_weight_codes: float | None = None  # a share
    bias_error: float | None = None  # in its integer steps
    input_cosine: float | None = None  # the lowest, against the dumped output of the layer before
    cosine: float | None = None
    largest_error: float | None = None
    faults: list[str] = field(default_factory=list)


@dataclass
class DumpComparison:
    """Each layer's finding. It prints as a table and a verdict."""

    findings: list[DumpFinding]  # in the network's order
    weights_from: Path

    @property
    def first_fault(self) -> DumpFinding | None:
        return next((each for each in self.findings if each.faults), None)

    def __str__(self) -> str:
        rows, styles = [], (".2%", ".0f", ".6f", ".6f", ".3g")
        for each in self.findings:
            figures = (each.equal_weight_codes, each.bias_error, each.input_cosine, each.cosine, each.largest_error)
            cells = ["" if x is None else format(x, style) for x, style in zip(figures, styles, strict=True)]
            rows.append([each.layer, *cells, "DIFFERS" if each.faults else "agrees"])
        numeric = ["Equal weight codes", "Bias error", "Input cosine", "Output cosine", "Largest error"]
        text = table(f"Float weights from {self.weights_from}", ["Layer", *numeric, "Verdict"], rows, numeric)
        return f"{text}\n\n{self.verdict()}"

    def verdict(self) -> str:
        if (wrong := self.first_fault) is None:
            return f"All {len(self.findings)} layers that the dumps cover agree."
        return f"The first layer that goes wrong is {wrong.layer}: {', and '.join(wrong.faults)}."


def load_chip(cfg: Path, dumps: Callable[[], Dumps]) -> tuple[Chip, Path | None]:
    """Return a cfg's network and its caffemodel's path. Without that file, it has the weights that the dumps hold."""
    config = read_config(cfg)
    network = read_prototxt(locate_from_cfg(config.prototxt, cfg.parent))
    if os.path.isfile(source := locate_from_cfg(config.caffemodel, cfg.parent)):  # noqa: PTH113 (never raises)
        load_caffemodel(network, source)
        return Chip(network, config.compile_mode, check=True), source
    try:
        found = dumps()
    except ArgumentError as error:
        raise ArgumentError(f"{source} is missing, and no dumps stand in for it. Check the cfg's paths.") from error
    attach_blobs(network, {layer.name: found.float_blobs(layer.name) for layer in network.layers})
    chip = Chip(network, config.compile_mode)
    chip.hardware.shapes()  # which refuses blobs that do not fit
    return chip, None


def compare_dumps(cfg: Path, folder: Path) -> DumpComparison:
    read_config(cfg)  # so that a wrong first argument is named first
    dumps = Dumps(folder)
    chip, source = load_chip(cfg, lambda: dumps)
    findings = []
    dumped: dict[Buffer, Tensor | None] = {}  # the mapper's outputs
    for unit in chip.hardware.units:
        outputs = [dumps.output(unit.layer.name, index) for index in range(len(unit.outputs))]
        before = [dumped.get(each) for each in unit.inputs]
        finding = _Replay(chip, dumps, unit.layer).check(before, unit.merged, outputs)
        dumped.update(zip(unit.outputs, outputs, strict=True))
        if finding != DumpFinding(unit.layer.name):
            findings.append(finding)
    if not findings:
        raise ArgumentError(
            f"No dump in {folder} can be checked against a layer of {cfg}. Give the cfg that the mapper ran."
        )
    return DumpComparison(findings, source or folder)


class _Replay:
    def __init__(self, chip: Chip, dumps: Dumps, layer: Layer) -> None:
        self.chip, self.dumps, self.layer, self.finding = chip, dumps, layer, DumpFinding(layer.name)
        self.format = chip.formats.get(layer.name)
        self.z = torch.tensor(dumps.input_z(layer.name), dtype=torch.int32)

    def check(self, before: list[Tensor | None], merged: list[Layer], outputs: list[Tensor | None]) -> DumpFinding:
        # No dump of a 16-bit layer is known, so neither is the layout of its codes.
        known = self.format is None or (self.format.bits == 8 and len(self.z) == len(before))
        has_blobs = all(len(each.blobs) == blobs_needed(each) or each.blobs for each in (self.layer, *merged))
        if self.layer.type in WEIGHTED and self.layer.blobs and self.format == GFPQ(8):
            self._check_weights(GFPQ(8), known)
        inputs = [self._input(index, x) for index, x in enumerate(before)] if known else [None]
        if has_blobs and all(x is not None for x in inputs) and any(y is not None for y in outputs):
            self.chip.z[self.layer.name] = self.z
            results = self.chip.step(self.layer, [x for x in inputs if x is not None], quantized=True)
            for activation in merged:
                results[:1] = self.chip.step(activation, results[:1], quantized=True)
            pairs = [(y, dump) for y, dump in zip(results, outputs, strict=True) if dump is not None]
            self._check_output(*(torch.cat([y.flatten() for y in side]) for side in zip(*pairs, strict=True)))
        return self.finding

    def _check_weights(self, fmt: GFPQ, has_z: bool) -> None:
        weight, *bias = self.layer.blobs
        if (codes := self.dumps.words(self.layer.name, "weight")) is not None:
            ours = fmt.encode(weight, weight_z(self.layer, fmt)).flatten()
            share = self.finding.equal_weight_codes = (
                float((ours == codes).double().mean()) if len(ours) == len(codes) else 0.0
            )
            if share < MIN_EQUAL_CODES:
                self.finding.faults.append("its weights differ")
        words = self.dumps.words(self.layer.name, "bias")
        if bias and words is not None and has_z:
            ours = (bias[0].flatten() / bias_steps(self.layer, fmt, self.z[0])).round().clamp(-MAX_BIAS, MAX_BIAS)
            errors = (ours - words).abs() if len(ours) == len(words) else torch.tensor(torch.inf)
            self.finding.bias_error = float(errors.max())
            if (errors > 1 + 1e-5 * ours.abs()).any():
                self.finding.faults.append("its bias differs")

    def _input(self, index: int, before: Tensor | None) -> Tensor | None:
        """Decode the dumped codes, or else use the previous layer's output, in which truncation moves some codes."""
        codes = self.dumps.words(self.layer.name, f"input{index}")
        shape = self.dumps.input_shape(self.layer.name) if before is None else tuple(before.shape)
        if codes is None or self.format is None or shape is None or (before is None and self.layer.type == "Concat"):
            return before
        z = self.z[index]
        x = self.format.decode(self.dumps.shaped(self.layer.name, codes, shape).to(torch.uint8), z)
        if before is not None:
            similarity = cosine(x, self.format.round(before, z))
            lowest = self.finding.input_cosine
            self.finding.input_cosine = similarity if lowest is None else min(similarity, lowest)
            if similarity < MIN_COSINE:
                self.finding.faults.append(f"its input {index} is not the output before it")
        return x

    def _check_output(self, ours: Tensor, theirs: Tensor) -> None:
        if ours.shape != theirs.shape:
            self.finding.faults.append(f"its output has {len(theirs)} values, not {len(ours)}")
            return
        ours = truncated(ours)
        self.finding.cosine, error = cosine(ours, theirs), float((ours - theirs).abs().max())
        self.finding.largest_error = error
        allowed = MAX_RELATIVE_ERROR * float(theirs.abs().max())
        if error > 2 * _UNIT and (self.finding.cosine < MIN_COSINE or error > allowed):
            self.finding.faults.append("its output differs")
