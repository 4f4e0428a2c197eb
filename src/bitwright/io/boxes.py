"""Labelled boxes, and how they follow an image into the network's input."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .images import Framing
from .placement import image_size, placement

Row = tuple[float, float, float, float, int, bool]  # corners as shares of the image, class, and whether it is a crowd


class Objects(NamedTuple):
    """What one image holds, in the pixels of the model's input."""

    corners: Tensor  # (N, 4): left, top, right and bottom
    classes: Tensor
    crowd: Tensor


@dataclass(frozen=True)
class BoxLabels:
    by_image: dict[Path, list[Row]]
    names: dict[int, str] = field(default_factory=dict)  # of the classes

    def framed(self, framing: Framing) -> dict[Path, Objects]:
        """Boxes are cut to what a crop leaves of them, and dropped if that is nothing."""
        return {path: _framed(rows, framing, image_size(path)) for path, rows in self.by_image.items()}


def clipped(corners: Tensor, height: int, width: int) -> Tensor:
    return corners.clamp(min=0).minimum(torch.tensor([width, height] * 2))


def _framed(rows: list[Row], framing: Framing, size: tuple[int, int]) -> Objects:
    left, top, width, height = placement(framing, size)
    scale, shift = torch.tensor([width, height] * 2).float(), torch.tensor([left, top] * 2).float()
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    corners = clipped(table[:, :4].clamp(0, 1) * scale + shift, framing.height, framing.width)
    seen = (corners[:, 2:] > corners[:, :2]).all(1)
    return Objects(corners[seen], table[seen, 4].long(), table[seen, 5].bool())
