"""Run what a mapper cfg describes, from the files alone."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from ..console import table, track
from ..errors import ArgumentError, BitwrightWarning
from ..io.files import MIB, PathLike, check_name, read_text
from ..io.images import LETTERBOX, Framing, find_images
from ..io.kinds import expecting
from ..io.staging import staged
from ..preprocess import IMAGE_CHANNELS
from .caffe import load_caffemodel, read_blob, read_prototxt
from .chip import MAX_ELEMENTS, Chip
from .config import TENSOR, YUV420SP, YUV422SP, InputConfig, locate, locate_from_cfg, read_config
from .cost import Cost, cost_of
from .fixed_point import ONE
from .wk import read_wk
from .wk.matching import Matching
from .yuv import through_yuv

MAX_LIST = 2048 * MIB  # a list of tensors holds their values
_LIST = "an image list"
_GPU_BATCH_VALUES = 1 << 21  # there, a run takes as long for a few small inputs as for one
_CHROMA_ROWS = {YUV420SP: 2, YUV422SP: 1}


class Simulator:
    """A network as the mapper would take it: a cfg, and the prototxt, caffemodel, mean and image list that it names.

    `ranges` is the `.wk` file that the mapper made of it. Without that, the ranges are measured on the cfg's images.
    """

    def __init__(self, cfg: PathLike, *, ranges: PathLike | None = None) -> None:
        self._folder, self._config = Path(cfg).parent, read_config(Path(cfg))
        self._paths: dict[str, Path] = {}
        network = read_prototxt(self._locate(self._config.prototxt))
        load_caffemodel(network, self._locate(self._config.caffemodel))
        if len(self._config.inputs) != len(network.inputs):
            raise ArgumentError(f"{cfg} needs one [image_list] for each of the inputs {', '.join(network.inputs)}.")
        if max(map(math.prod, network.inputs.values())) > MAX_ELEMENTS:
            raise ArgumentError(
                f"An input of {self._config.prototxt} has over {MAX_ELEMENTS:,} values. Check its shape."
            )
        self.chip = Chip(network, self._config.compile_mode, check=True)
        for spec, shape in zip(self._config.inputs, network.inputs.values(), strict=True):
            _check_input(Path(cfg), spec, shape)
        if ranges is not None:
            self.chip.z = Matching(self.chip.hardware, read_wk(ranges)).ranges(Path(ranges))

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self.chip.network.inputs)

    @property
    def cost(self) -> Cost:
        """What one image costs on the chip."""
        return cost_of(self.chip.hardware)

    @torch.no_grad()
    def run(self, *inputs: Tensor, quantized: bool = True) -> dict[str, Tensor]:
        """Return the outputs by name, for a batch of any size on any device. Inputs are as `from_pixels` gives them.

        The outputs of quantized runs are truncated to 20.12.
        """
        if not all(isinstance(x, Tensor) and x.is_floating_point() for x in inputs):
            raise ArgumentError("The inputs must be float tensors. Make them with load() or from_pixels().")
        shapes = [(1, *x.shape[1:]) for x in inputs]
        if shapes != list(self.input_shapes.values()):
            raise ArgumentError(f"The network takes {self.input_shapes}, with any batch size. Got {shapes}.")
        if quantized and not self.chip.z:
            self.calibrate(inputs[0].device)
        return self.chip.run([x.float() for x in inputs], quantized)

    @torch.no_grad()
    def calibrate(self, device: torch.device) -> None:
        """Measure the ranges on the cfg's list. The mapper reads ordinary images, also for a YUV input."""
        self.chip.calibrate(
            [self._preprocessed(x, index, True).to(device) for index, x in enumerate(each)] for each in self.listed()
        )

    def load(self, image: PathLike, index: int = 0, *, quantized: bool = True) -> Tensor:
        """Return an image as a batch of one, stretched to input `index` and preprocessed as the cfg says."""
        return self.from_pixels(self.pixels_of(image, index), index, quantized=quantized)

    def pixels_of(self, image: PathLike, index: int = 0, letterbox: bool = False) -> Tensor:
        return Framing(*self._image_shape(index)[1:], LETTERBOX if letterbox else None).load(Path(image))[None]

    def from_pixels(self, pixels: Tensor, index: int = 0, *, quantized: bool = True) -> Tensor:
        """Apply the cfg's step to (N, C, H, W) RGB pixels from 0 to 255. The network may apply a part of the scale.

        If `quantized`, the scale is in whole 4096ths, and the pixels of a YUV input go through that format first.
        """
        shape = self._image_shape(index)
        if not isinstance(pixels, Tensor) or pixels.shape[1:] != shape[1:]:
            raise ArgumentError(f"Pixels must be a tensor of shape {list(shape)}, with any batch size.")
        return self.as_input(pixels, index, quantized)

    def as_input(self, entry: Tensor, index: int, quantized: bool) -> Tensor:
        """Do as `from_pixels` does, for pixels or for a tensor that needs no step."""
        if quantized and (rows := _CHROMA_ROWS.get(self._config.inputs[index].image_type)):
            entry = through_yuv(entry, rows)
        return self._preprocessed(entry, index, quantized)

    def _preprocessed(self, entry: Tensor, index: int, quantized: bool) -> Tensor:
        if (spec := self._config.inputs[index]).image_type == TENSOR:
            return entry
        x = (entry.flip(1) if spec.order == "BGR" else entry).float()
        if spec.has_mean:
            x = x - read_mean(self._locate(spec.mean_file), spec, self._image_shape(index)).to(x.device)
        scale = round(spec.data_scale * ONE) / ONE if quantized else spec.data_scale
        return x * scale if spec.norm_type >= 3 else x

    def _image_shape(self, index: int) -> tuple[int, int, int, int]:
        shape = list(self.input_shapes.values())[index]
        if self._config.inputs[index].image_type == TENSOR or len(shape) != 4 or shape[1] not in IMAGE_CHANNELS:
            raise ArgumentError("The network takes tensors, not images. Export it with preprocess= to give it images.")
        return shape[0], shape[1], shape[2], shape[3]

    def calibration_inputs(self) -> Iterator[Sequence[Tensor]]:
        """Yield the entries of the cfg's image lists, each as a batch of one."""
        for entries in self.listed():
            yield [self.as_input(entry, index, True) for index, entry in enumerate(entries)]

    def listed(self) -> Iterator[Sequence[Tensor]]:
        """Yield the same, with images as pixels."""
        paths = [self._locate(spec.image_list) for spec in self._config.inputs]
        lists = list(map(_lines, paths))
        if len(set(map(len, lists))) > 1:
            raise ArgumentError(f"{', '.join(map(str, paths))} must list equally many inputs each.")
        for lines in zip(*lists, strict=True):
            yield [self._entry(index, paths[index], line) for index, line in enumerate(lines)]

    def _entry(self, index: int, path: Path, line: str) -> Tensor:
        with expecting(path, _LIST):
            if self._config.inputs[index].image_type == TENSOR:
                shape = list(self.input_shapes.values())[index]
                return _numbers(path, line.replace(",", " "), math.prod(shape), "on each line").reshape(shape)
            if not os.path.isfile(image := locate(line.strip("\"'"), self._folder, path.parent)):  # noqa: PTH113
                check_name(line)
                raise ArgumentError(
                    f"{path} lists {line[:200]!r}, which is missing. Give each line just a path, from the cfg's folder "
                    "or the working folder, and save the list as UTF-8."
                )
        return self.pixels_of(image, index)

    def _locate(self, written: str) -> Path:
        if written not in self._paths:
            self._paths[written] = locate_from_cfg(written, self._folder)
        return self._paths[written]


def read_mean(path: Path, spec: InputConfig, shape: tuple[int, ...]) -> Tensor:
    """Read the mean of each channel, or the mean image, of an input of this shape."""
    if spec.norm_type in (2, 5):
        with expecting(path, "a list of means"):
            return _numbers(path, read_text(path, MIB), shape[1], "for the channels, one a line").reshape(-1, 1, 1)
    if (mean := read_blob(path)).numel() != math.prod(shape):
        raise ArgumentError(f"The mean image {path} has shape {list(mean.shape)}, and the input {list(shape)}.")
    return mean.reshape(shape)


def _check_input(cfg: Path, spec: InputConfig, shape: tuple[int, ...]) -> None:
    if (rows := _CHROMA_ROWS.get(spec.image_type)) and (
        len(shape) != 4 or shape[1] != 3 or shape[2] % rows or shape[3] % 2
    ):
        raise ArgumentError(
            f"{cfg} asks for YUV, which needs three channels and even sides. The input is {list(shape)}."
        )
    if spec.image_type != TENSOR and spec.norm_type >= 3:
        if not 0.5 < (exact := spec.data_scale * ONE) < 2**31:
            raise ArgumentError(
                f"{cfg}: the chip cannot hold a [data_scale] of {spec.data_scale}. It counts in 4096ths."
            )
        if abs(round(exact) / exact - 1) > 1e-4:
            message = (
                f"{cfg}: the chip counts [data_scale] in 4096ths, so it is simulated as {round(exact)}/4096, which is "
                f"{round(exact) / exact - 1:+.2%} off. Write that number, and move the rest into the first weights."
            )
            warnings.warn(message, BitwrightWarning, stacklevel=3)


def cosine(a: Tensor, b: Tensor) -> float:
    a, b = a.flatten().double(), b.flatten().double()
    return 1.0 if torch.equal(a, b) else float(a @ b / (a.norm() * b.norm()).clamp(min=1e-300))


def compare_with_float(
    simulator: Simulator,
    samples: Sequence[Sequence[Tensor] | Path],
    device: torch.device,
    in_float: bool = False,
    keep: bool = False,
    letterbox: bool = False,
) -> tuple[str, dict[str, Tensor]]:
    """Run list entries or image files. Return a table with a row for each output, and with `keep` the outputs."""
    figures: dict[str, list[tuple[float, ...]]] = {}
    kept: dict[str, list[Tensor]] = {}
    values = sum(map(math.prod, simulator.input_shapes.values()))
    size = max(_GPU_BATCH_VALUES // values, 1) if device.type == "cuda" else 1
    for start in track(range(0, len(samples), size), "Simulating"):
        loaded = (
            [simulator.pixels_of(sample, letterbox=letterbox)] if isinstance(sample, Path) else sample
            for sample in samples[start : start + size]
        )
        entries = [torch.cat(each) for each in zip(*loaded, strict=True)]
        exact = results = _run_entries(simulator, entries, device, False)
        if not in_float:
            results = _run_entries(simulator, entries, device, True)
        for name, y in results.items():
            for a, b in zip(y.chunk(len(entries[0])), exact[name].chunk(len(entries[0])), strict=True):
                error = float((a - b).abs().max())
                figures.setdefault(name, []).append((float(a.min()), float(a.max()), cosine(a, b), error))
            if keep:
                kept.setdefault(name, []).append(y.cpu())
    header = ["Output", "Shape", "Values", "Mean cosine to float", "Lowest", "Largest error"][: 3 if in_float else None]
    rows = []
    for name, each in figures.items():
        lows, highs, cosines, errors = zip(*each, strict=True)
        row = [name, " x ".join(map(str, results[name].shape[1:])), f"{min(lows):.4g} to {max(highs):.4g}"]
        row += [f"{sum(cosines) / len(cosines):.5f}", f"{min(cosines):.5f}", f"{max(errors):.4g}"]
        rows.append(row[: len(header)])
    title = f"{'In float' if in_float else 'Under the mapper arithmetic'}, on {len(samples)} inputs"
    return table(title, header, rows, numeric=header[2:]), {name: torch.cat(each) for name, each in kept.items()}


def _run_entries(
    simulator: Simulator, entries: Sequence[Tensor], device: torch.device, quantized: bool
) -> dict[str, Tensor]:
    inputs = (simulator.as_input(x, index, quantized).to(device) for index, x in enumerate(entries))
    return simulator.run(*inputs, quantized=quantized)


def simulate_files(
    cfg: Path,
    images: Path | None,
    out: Path | None,
    in_float: bool,
    device: torch.device,
    ranges: Path | None,
    letterbox: bool = False,
) -> str:
    """Run a cfg on an image, a folder or its own list. Save the outputs in `out`, and return a table of them."""
    simulator = Simulator(cfg, ranges=ranges)
    paths = [] if images is None else [images] if images.is_file() else find_images(images)
    if paths and len(simulator.input_shapes) > 1:
        raise ArgumentError("--images fills one input, and this network has several. List them in the cfg instead.")
    if out is not None and out.is_dir():
        raise ArgumentError(f"--out {out} is a folder. Give a file name, such as outputs.safetensors.")
    samples: Sequence[Sequence[Tensor] | Path] = paths or list(simulator.listed())
    text, outputs = compare_with_float(simulator, samples, device, in_float, out is not None, letterbox)
    if out is not None:
        with staged(out.parent) as folder:
            save_file(outputs, folder / out.name, {"images": "\n".join(map(str, paths))})
    return f"{text}\n\nOn the chip: {simulator.cost.summary()}"


def _lines(path: Path) -> list[str]:
    with expecting(path, _LIST):
        if not (lines := [line.strip() for line in read_text(path, MAX_LIST).split("\n") if line.strip()]):
            raise ArgumentError(f"{path} must list at least one input.")
    return lines


def _numbers(path: Path, text: str, count: int, where: str) -> Tensor:
    try:
        values = torch.from_numpy(np.array(text.split(), dtype=np.float64)).float()
    except ValueError as error:
        raise ArgumentError(f"{path} must hold {count} numbers {where}, with a point for decimals: {error}.") from error
    if len(values) != count or not values.isfinite().all():
        raise ArgumentError(f"{path} must hold {count} finite numbers {where}. It has {len(values)}.")
    return values
