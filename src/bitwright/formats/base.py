"""What training asks of a number format."""

from typing import Protocol

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..kernels.rounding import observe


class Format(Protocol):
    """A window, z, holds the parameters for one range. With k of them, a tensor is read as k rows."""

    @property
    def bits(self) -> int: ...

    @property
    def clips(self) -> bool:
        """Whether gradients stop at values beyond the window. The fused kernels take such a format for affine."""

    @property
    def octaves(self) -> float:
        """From the lowest level to the highest."""

    def window(self, low: Tensor, high: Tensor) -> Tensor: ...

    def row_count(self, outputs: int, groups: int) -> int:
        """How many windows a layer's weight has."""

    def weight_window(self, weight: Tensor, groups: int, biases: Tensor | None) -> Tensor:
        """For a weight with its output channels first. `biases` has their sizes, in units of the layer's input."""

    def rescaled(self, z: Tensor, sixteenths: int) -> Tensor:
        """The windows, moved up by sixteenths of an octave."""

    def anchored(self, levels: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """Weights at or near these levels whose own window gives the same ones; and which must stay for that."""

    def unit(self, z: Tensor) -> Tensor:
        """The lowest level of each window, as float32. A layer's bias counts in the product of two of these."""

    def top(self, z: Tensor) -> Tensor:
        """The largest magnitude among each window's levels, as float32."""

    def round(self, x: Tensor, z: Tensor) -> Tensor: ...

    def round_masked(self, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor | None]:
        """The levels, and where the gradient passes, unless that is everywhere."""

    def clipped(self, x: Tensor, z: Tensor) -> Tensor:
        """Which values lie beyond their window."""

    def decode(self, codes: Tensor, z: Tensor, dtype: torch.dtype = torch.float32) -> Tensor: ...

    def figures(self, z: Tensor) -> dict[str, int | float]:
        """One window, by the names of the report's fields."""


def reach_window(fmt: Format, reach: Tensor) -> Tensor:
    """The last axis of `reach` says how far a range goes below and above zero."""
    return fmt.window(-reach[..., 0], reach[..., 1])


def own_window(x: Tensor, fmt: Format, rows: int = 1) -> Tensor:
    """The window of x's finite values, or one for each of several rows."""
    if x.numel() and (rows > 1 or x.dtype == torch.float64):  # float32 could round the maximum up onto a level
        finite = x.detach().nan_to_num(0.0, 0.0, 0.0)
        return fmt.window(*(finite.reshape(rows, -1).aminmax(dim=1) if rows > 1 else finite.aminmax()))
    reach = torch.zeros(1, 2, dtype=torch.float32, device=x.device)
    observe(reach, 0, x)
    return reach_window(fmt, reach[0])


def check_type(x: Tensor) -> None:
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ArgumentError(
            f"Only float16, bfloat16, float32 and float64 can be quantized, not {x.dtype}. Use .float()."
        )


def check_rows(x: Tensor, z: Tensor, dtype: torch.dtype, numbers: int) -> None:
    """Each window is this many `numbers`."""
    if not isinstance(z, Tensor) or z.dtype != dtype or z.device != x.device or z.numel() % numbers:
        kind = str(dtype).removeprefix("torch.")
        raise ArgumentError(f"z must be a tensor of {kind} on {x.device}. Take it from window().")
    if not (rows := z.numel() // numbers) or x.numel() % rows:
        raise ArgumentError(f"{x.numel()} values do not split into {rows} equal rows. Give one z, or one a row.")
