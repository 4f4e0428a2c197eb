"""Runs what a mapper cfg describes, from the files alone."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import ArgumentError
from ..files import MIB, PathLike, read_text
from ..images import Framing
from .caffe.read import attach_blobs, read_blob, read_caffemodel, read_prototxt
from .chip import MOST_ELEMENTS, Chip
from .config import TENSOR, InputConfig, locate, read_config
from .limits import IMAGE_CHANNELS

MOST_LIST = 2048 * MIB  # a list of tensors holds their values


class Simulator:
    """A network as the mapper would take it: a cfg, and the prototxt, caffemodel, mean and image list that it names."""

    def __init__(self, cfg: PathLike) -> None:
        self._folder, self._config = Path(cfg).parent, read_config(Path(cfg))
        network = read_prototxt(self._locate(self._config.prototxt))
        weights = self._locate(self._config.caffemodel)
        if missing := attach_blobs(network, read_caffemodel(weights)):
            raise ArgumentError(f"{weights} has no weights for {', '.join(missing[:10])}. It must match the prototxt.")
        if len(self._config.inputs) != len(network.inputs):
            raise ArgumentError(f"{cfg} needs one [image_list] for each of the inputs {', '.join(network.inputs)}.")
        if max(map(math.prod, network.inputs.values())) > MOST_ELEMENTS:
            raise ArgumentError(
                f"An input of {self._config.prototxt} has over {MOST_ELEMENTS:,} values. Check its shape."
            )
        self.chip = Chip(network, self._config.compile_mode)
        self.chip.check()

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self.chip.network.inputs)

    @torch.no_grad()
    def run(self, *inputs: Tensor, quantized: bool = True) -> dict[str, Tensor]:
        """The outputs by name, for a batch of any size on any device. Inputs are as `from_pixels` gives them.

        Quantized runs take their ranges from the cfg's image list, and their outputs are truncated to 20.12.
        """
        if not all(isinstance(x, Tensor) and x.is_floating_point() for x in inputs):
            raise ArgumentError("The inputs must be float tensors. Make them with load() or from_pixels().")
        shapes = [(1, *x.shape[1:]) for x in inputs]
        if shapes != list(self.input_shapes.values()):
            raise ArgumentError(f"The network takes {self.input_shapes}, with any batch size. Got {shapes}.")
        if quantized and not self.chip.windows:
            self.chip.calibrate([x.to(inputs[0].device) for x in each] for each in self.calibration_inputs())
        return self.chip.run([x.float() for x in inputs], quantized)

    def load(self, image: PathLike, index: int = 0) -> Tensor:
        """An image, stretched to the size of input `index` and preprocessed as the cfg says, as a batch of one."""
        return self.from_pixels(Framing(*self._image_shape(index)[1:]).load(Path(image))[None], index)

    def from_pixels(self, pixels: Tensor, index: int = 0) -> Tensor:
        """The cfg's step on (N, C, H, W) RGB pixels from 0 to 255. With unequal stds, it is not the model's own."""
        spec, shape = self._config.inputs[index], self._image_shape(index)
        if not isinstance(pixels, Tensor) or pixels.shape[1:] != shape[1:]:
            raise ArgumentError(f"Pixels must be a tensor of shape {list(shape)}, with any batch size.")
        x = (pixels.flip(1) if spec.order == "BGR" else pixels).float()
        if spec.norm_type in (1, 2, 4, 5):
            x = x - self._mean(spec, shape).to(x.device)
        return x * spec.data_scale if spec.norm_type >= 3 else x

    def _image_shape(self, index: int) -> tuple[int, int, int, int]:
        shape = list(self.input_shapes.values())[index]
        if self._config.inputs[index].image_type == TENSOR or len(shape) != 4 or shape[1] not in IMAGE_CHANNELS:
            raise ArgumentError("The network takes tensors, not images. Export it with preprocess= to give it images.")
        return shape[0], shape[1], shape[2], shape[3]

    def calibration_inputs(self) -> Iterator[Sequence[Tensor]]:
        """The entries of the cfg's image lists, each as a batch of one."""
        paths = [self._locate(spec.image_list) for spec in self._config.inputs]
        lists = [[line.strip() for line in read_text(path, MOST_LIST).split("\n") if line.strip()] for path in paths]
        if not all(lists) or len(set(map(len, lists))) > 1:
            raise ArgumentError(f"{', '.join(map(str, paths))} must list at least one input, and equally many each.")
        for lines in zip(*lists, strict=True):
            yield [self._entry(index, paths[index], line) for index, line in enumerate(lines)]

    def _entry(self, index: int, path: Path, line: str) -> Tensor:
        if self._config.inputs[index].image_type != TENSOR:
            return self.load(locate(line.strip('"'), self._folder, path.parent), index)
        shape = list(self.input_shapes.values())[index]
        return _numbers(path, line.replace(",", " "), math.prod(shape), "on each line").reshape(shape)

    def _mean(self, spec: InputConfig, shape: tuple[int, ...]) -> Tensor:
        path = self._locate(spec.mean_file)
        if spec.norm_type in (2, 5):
            return _numbers(path, read_text(path, MIB), shape[1], "for the channels, one a line").reshape(-1, 1, 1)
        if (mean := read_blob(path)).numel() != math.prod(shape):
            raise ArgumentError(f"The mean image {path} has shape {list(mean.shape)}, and the input {list(shape)}.")
        return mean.reshape(shape)

    def _locate(self, written: str) -> Path:
        return locate(written, self._folder)


def _numbers(path: Path, text: str, count: int, where: str) -> Tensor:
    try:
        values = torch.from_numpy(np.array(text.split(), dtype=np.float64)).float()
    except ValueError as error:
        raise ArgumentError(f"{path} must hold {count} numbers {where}, with a point for decimals: {error}.") from error
    if len(values) != count or not values.isfinite().all():
        raise ArgumentError(f"{path} must hold {count} finite numbers {where}. It has {len(values)}.")
    return values
