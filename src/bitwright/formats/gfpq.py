"""NNIE's logarithmic number format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..kernels import rounding
from ..kernels.ladder import LADDERS
from .base import check_rows, check_type, own_window


@dataclass(frozen=True)
class GFPQ:
    """Levels ±2^(n/16) at 8 bits and ±2^(n/128) at 16, in a window that ends at the largest magnitude.

    A window is one integer, z: the n of its lowest level. The methods take z as an int32 tensor on the data's device,
    and carry no gradient. With k entries in z, the data is read as k rows, each with its own window.

    >>> fmt, x = GFPQ(), torch.tensor([-3.0, 0.001, 0.5, 4.0])
    >>> z = fmt.window(x.min(), x.max())
    >>> int(z), fmt.encode(x, z).tolist()
    (-95, [248, 128, 79, 127])
    >>> fmt.decode(fmt.encode(x, z), z)
    tensor([-2.9537,  0.0000,  0.5000,  4.0000])
    """

    bits: int = 8

    def __post_init__(self) -> None:
        if self.bits not in LADDERS:
            raise ArgumentError(f"GFPQ has no {self.bits!r}-bit form. Use bits=8 or bits=16.")

    def __str__(self) -> str:
        return f"GFPQ-{self.bits}"

    def window(self, low: Tensor, high: Tensor) -> Tensor:
        """z for each pair of bounds."""
        return rounding.window(torch.maximum(low.abs(), high.abs()).nan_to_num(0.0), self.bits)

    def unit(self, z: Tensor) -> Tensor:
        """The lowest level of each window, as float32. A layer's bias counts in the product of two of these."""
        return self.decode(torch.zeros_like(z, dtype=torch.uint8), z, torch.float32)

    def round(self, x: Tensor, z: Tensor) -> Tensor:
        """Each value's nearest level. NaN and infinity pass through."""
        _check(x, z)
        return rounding.round_to_ladder(x, z, self.bits)

    def encode(self, x: Tensor, z: Tensor) -> Tensor:
        """Each value's code: uint8 with the sign at 0x80, or int16 with it at 0x800. The sign bit alone is zero."""
        _check(x, z)
        return rounding.encode(x, z, self.bits)

    def decode(self, codes: Tensor, z: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each code's level."""
        check_rows(codes, z, torch.int32, 1)
        if codes.is_floating_point():
            raise ArgumentError(f"Codes are integers, not {codes.dtype}. Pass what encode() returned.")
        return rounding.decode(codes, z, self.bits, dtype)

    # The rest serves training, and `Format` explains it.

    @property
    def clips(self) -> bool:
        return False  # the mapper ends each window at the largest magnitude

    @property
    def octaves(self) -> float:
        return LADDERS[self.bits].top / LADDERS[self.bits].steps

    def round_masked(self, x: Tensor, z: Tensor) -> tuple[Tensor, None]:
        return self.round(x, z), None

    def clipped(self, x: Tensor, z: Tensor) -> Tensor:
        """By more than a level, since the top one is below the largest magnitude."""
        return x.isfinite() & (x.float().abs() > self.top(z + 1))

    def row_count(self, outputs: int, groups: int) -> int:
        return 1

    def weight_window(self, weight: Tensor, groups: int, biases: Tensor | None) -> Tensor:
        return own_window(weight, self)

    def rescaled(self, z: Tensor, sixteenths: int) -> Tensor:
        return z + sixteenths * LADDERS[self.bits].steps // 16

    def anchored(self, levels: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """A largest weight that sits on its level can be stored just under it, and the mapper's window would drop."""
        lower = levels.abs() < levels.abs().amax()
        return levels.where(lower, levels * 2 ** (1 / 64)), torch.zeros_like(lower)

    def top(self, z: Tensor) -> Tensor:
        return self.unit(z) * 2**self.octaves

    def figures(self, z: Tensor) -> dict[str, int | float]:
        return {"z": int(z)}


def _check(x: Tensor, z: Tensor) -> None:
    check_type(x)
    check_rows(x, z, torch.int32, 1)
