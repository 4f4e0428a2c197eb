"""The calibration data that goes to the mapper, which picks its own ranges from it."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.graph import Graph
from ..capture.record import tensors_in
from ..errors import ArgumentError
from ..files import PathLike
from ..images import Framing, evenly, find_images, save_image
from ..qat.batches import Batches, Inputs, cut, model_inputs, moved, owned
from ..qat.representatives import COUNTS, MOST_CANDIDATES, representatives
from ..qat.simulation import simulation_of
from .config import IMAGE, InputConfig
from .preprocess import Preprocess, chip_step, to_pixels

Calibration = PathLike | Batches


def calibration_samples(
    model: nn.Module, calibration: Calibration, graph: Graph, arity: int, steps: Sequence[Preprocess | None]
) -> tuple[list[Inputs], dict[str, int]]:
    """Up to 50 calls of the model, each on one image; and the ranges that will differ from the model's with those."""
    simulation = simulation_of(model)
    has_ranges = simulation is not None and simulation.ranges.known()
    if isinstance(calibration, str | os.PathLike):
        calibration = evenly(find_images(Path(calibration)), MOST_CANDIDATES if has_ranges else COUNTS[-1])
    batches = (
        [calibration] if isinstance(calibration, Tensor) else (_loaded(each, graph, steps) for each in calibration)
    )
    examples = (_checked(each, graph) for batch in model_inputs(batches, arity) for each in cut(batch, 1))
    samples, gaps = representatives(model, examples) if has_ranges else (list(islice(examples, COUNTS[-1])), {})
    if not samples:
        raise ArgumentError("calibration is empty. Give 20 to 50 images, or None to list them yourself.")
    return samples, gaps


def _checked(example: Inputs, graph: Graph) -> Inputs:
    wanted, found = [value.shape[1:] for value in graph.inputs], [tuple(x.shape[1:]) for x in tensors_in(example)]
    if found != wanted:
        raise ArgumentError(f"A calibration input has shape {found}, and the example {wanted}. Make them equal.")
    return owned(moved(example, "cpu"))


def _loaded(item: Any, graph: Graph, steps: Sequence[Preprocess | None]) -> Any:
    if not isinstance(item, str | os.PathLike):
        return item
    if len(steps) != 1 or steps[0] is None:
        raise ArgumentError("Image files as calibration need a model with one input, and preprocess=. Or give tensors.")
    _, channels, height, width = graph.inputs[0].shape
    return steps[0](Framing(channels, height, width).load(Path(item))[None])


def write_input(folder: Path, stem: str, channels: int, step: Preprocess | None, samples: list[Tensor]) -> InputConfig:
    """One input's mean file, calibration list and images. Without samples, the list is left to the user."""
    listing = f"{stem}.calibration.txt"
    if step is None:
        lines = (" ".join(f"{number:.9g}" for number in x.flatten().tolist()) for x in samples)
        config = InputConfig(f"./{listing}")
    else:
        # The mapper would stretch other sizes in its own way. Lossless files of the right size leave it no choice.
        lines = (_write_image(folder, f"{stem}.calibration/{index:02}.png", step, x) for index, x in enumerate(samples))
        mean = [each / step.scale for each in step.mean] * (channels // len(step.mean))
        (folder / f"{stem}.mean.txt").write_text("".join(f"{each:.9g}\n" for each in mean), newline="\n")
        config = InputConfig(f"./{listing}", IMAGE, 5, f"./{stem}.mean.txt", chip_step(step)[0], step.order)
    if samples:
        with (folder / listing).open("w", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)
    return config


def _write_image(folder: Path, name: str, step: Preprocess, x: Tensor) -> str:
    pixels = to_pixels(step, x)[0].round()
    if not -16 <= pixels.min() <= pixels.max() <= 255 + 16:  # bicubic resizing overshoots a little
        raise ArgumentError(
            f"Under {step}, a calibration tensor has pixels from {pixels.min():.0f} to {pixels.max():.0f}, "
            "not 0 to 255. Give real images, preprocessed in that same way."
        )
    (folder / name).parent.mkdir(exist_ok=True)
    save_image(pixels.clamp(0, 255).to(torch.uint8), folder / name)
    return f"./{name}"
