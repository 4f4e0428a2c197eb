"""How an image becomes a model's input, stated once for training, for export and for loading images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .errors import ArgumentError

IMAGE_CHANNELS = (1, 3)


@dataclass(frozen=True, init=False)
class Preprocess:
    """input = (pixel * scale - mean) / std, for pixels from 0 to 255.

    `mean` and `std` are numbers, or one number a channel in the model's own channel `order`.

    >>> Preprocess(mean=0.5, std=0.5)(torch.tensor([0, 255]).reshape(1, 1, 1, 2))
    tensor([[[[-1.,  1.]]]])
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    scale: float
    order: Literal["RGB", "BGR"]

    def __init__(
        self,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        *,
        scale: float = 1 / 255,
        order: Literal["RGB", "BGR"] = "RGB",
    ) -> None:
        means, stds = (tuple(torch.as_tensor(each, dtype=torch.float64).flatten().tolist()) for each in (mean, std))
        vars(self).update(mean=means, std=stds, scale=float(scale), order=order)
        if len(means) not in IMAGE_CHANNELS or len(stds) not in IMAGE_CHANNELS:
            raise ArgumentError(f"mean and std take 1 or 3 numbers, not {len(means)} and {len(stds)}.")
        if not all(map(math.isfinite, (*means, *stds, scale))) or min(*stds, scale) <= 0:
            raise ArgumentError(f"mean must be finite, and std and scale above 0. Got {self}.")
        if max(means) > 256 * scale:
            raise ArgumentError(
                f"The mean of {self} is above every scaled pixel. For a mean in 0 to 255, set scale=1 (--scale 1)."
            )
        if order not in ("RGB", "BGR"):
            raise ArgumentError(f'order must be "RGB" or "BGR", not {order!r}.')

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the model's input for (N, C, H, W) RGB or grey pixels."""
        if not isinstance(pixels, Tensor) or pixels.dim() != 4 or pixels.shape[1] not in IMAGE_CHANNELS:
            given = list(pixels.shape) if isinstance(pixels, Tensor) else type(pixels).__name__
            raise ArgumentError(f"Pixels must be a tensor of shape (N, 1 or 3, H, W), from 0 to 255. Got {given}.")
        mean, std = self._vectors(pixels)
        return ((pixels.flip(1) if self.order == "BGR" else pixels).float() * self.scale - mean) / std

    def _vectors(self, like: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.tensor(each, device=like.device).reshape(-1, 1, 1) for each in (self.mean, self.std))


def to_pixels(preprocess: Preprocess, inputs: Tensor) -> Tensor:
    """Undo the preprocessing. The result is neither rounded nor clipped."""
    mean, std = preprocess._vectors(inputs)
    pixels = (inputs.float() * std + mean) / preprocess.scale
    return pixels.flip(1) if preprocess.order == "BGR" else pixels


PreprocessArgument = Preprocess | Sequence[Preprocess | None] | None


def as_steps(preprocess: PreprocessArgument) -> list[Preprocess | None]:
    """Return a `preprocess=` argument as a list by input, up to the last input that has one."""
    steps = list(preprocess) if isinstance(preprocess, Sequence) else [preprocess]
    while steps and steps[-1] is None:
        steps.pop()
    return steps


def steps_by_input(preprocess: PreprocessArgument, shapes: Sequence[tuple[int, ...]]) -> list[Preprocess | None]:
    """Check a `preprocess=` argument against the inputs' shapes, and return an entry for each."""
    steps = as_steps(preprocess)
    if len(steps) > len(shapes) or not all(step is None or isinstance(step, Preprocess) for step in steps):
        raise ArgumentError(
            f"preprocess must be a bitwright.nnie.Preprocess, or one for each input. Got {preprocess!r}."
        )
    for step, shape in zip(steps, shapes, strict=False):
        channels = shape[1] if len(shape) == 4 else 0
        if step is not None and (channels not in IMAGE_CHANNELS or max(len(step.mean), len(step.std)) > channels):
            raise ArgumentError(
                f"{step} does not fit an input of shape {list(shape)}. Images are (N, 1 or 3, H, W), with one mean "
                "and std a channel at most. Leave preprocess out for other inputs."
            )
    return steps + [None] * (len(shapes) - len(steps))
