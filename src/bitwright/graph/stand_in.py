"""A ReLU in the place of a dearer activation."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class StandInReLU(nn.Module):
    """Whole-model pickles name this class. While fine-tuning runs, the teacher computes `original` instead."""

    def __init__(self, original: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.original = original
        self.register_buffer("relu_stands_in", torch.ones(1))  # shows a checkpoint's reader where it belongs

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x)
