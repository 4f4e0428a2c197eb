"""Affine integers, as FBGEMM defines them."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..kernels import affine
from ..kernels.affine import HIGHEST, LOWEST, SCALE
from .base import check_rows, check_type

Granularity = Literal["tensor", "group", "channel"]


@dataclass(frozen=True)
class Affine:
    """Levels (code - zero point) * scale, for unsigned codes of 2 to 8 bits.

    Symmetric codes are signed, with zero point 0, and leave the most negative one out: -127 to 127 at 8 bits. `per`
    says whether a weight has one scale, one for each convolution group, or one for each output channel.

    The methods take z from `window`, and carry no gradient. With k windows in z, the data is read as k rows.

    >>> fmt, x = Affine(), torch.tensor([-1.0, 0.0, 0.5, 3.0])
    >>> z = fmt.window(x.min(), x.max())
    >>> round(float(fmt.unit(z)) * 255, 5), int(fmt.zero_point(z)), fmt.encode(x, z).tolist()
    (4.0, 64, [0, 64, 96, 255])
    """

    bits: int = 8
    _: KW_ONLY
    symmetric: bool = False
    per: Granularity = "tensor"

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 8:
            raise ArgumentError(f"Affine has no {self.bits!r}-bit form. Use bits from 2 to 8.")
        if self.per not in ("tensor", "group", "channel"):
            raise ArgumentError(f'per must be "tensor", "group" or "channel", not {self.per!r}.')
        if not isinstance(self.symmetric, bool):
            raise ArgumentError(f"symmetric must be True or False, not {self.symmetric!r}.")

    def __str__(self) -> str:
        return f"{'int' if self.symmetric else 'uint'}{self.bits}" + (
            "" if self.per == "tensor" else f" per {self.per}"
        )

    @property
    def clips(self) -> bool:
        return True

    @property
    def octaves(self) -> float:
        return math.log2(self._highest_code)

    @property
    def _highest_code(self) -> int:
        return 2 ** (self.bits - self.symmetric) - 1

    def window(self, low: Tensor, high: Tensor) -> Tensor:
        """z for each pair of bounds, which are first stretched to include 0."""
        if low.shape != high.shape or low.dtype != high.dtype or not low.is_floating_point():
            low, high = torch.broadcast_tensors(low.double(), high.double())
        return affine.grid_between(low.detach(), high.detach(), self.bits, self.symmetric)

    def unit(self, z: Tensor) -> Tensor:
        """Each window's scale."""
        return z[..., SCALE]

    def zero_point(self, z: Tensor) -> Tensor:
        """Each window's code for zero, as int32."""
        return (z[..., LOWEST] * (0 if self.symmetric else -1)).int()

    def round(self, x: Tensor, z: Tensor) -> Tensor:
        """Each value's nearest level, found with the scale's reciprocal. NaN and infinity pass through."""
        _check(x, z)
        return affine.round_to_grid(x, z)

    def encode(self, x: Tensor, z: Tensor) -> Tensor:
        """Each value's code: uint8, or int8 if symmetric."""
        _check(x, z)
        codes = affine.encode_on_grid(x, z)
        return (codes - self._highest_code).view(torch.int8) if self.symmetric else codes

    def decode(self, codes: Tensor, z: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each code's level."""
        check_rows(codes, z, torch.float32, 4)
        if codes.dtype != (torch.int8 if self.symmetric else torch.uint8):
            raise ArgumentError(f"{self} has no codes of {codes.dtype}. Pass what encode() returned.")
        return affine.decode_from_grid(
            codes.view(torch.uint8) + self._highest_code if self.symmetric else codes, z, dtype
        )

    # The rest serves training, and `Format` explains it.

    def round_masked(self, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        _check(x, z)
        return affine.round_and_mask(x, z)

    def clipped(self, x: Tensor, z: Tensor) -> Tensor:
        return ~self.round_masked(x, z)[1]

    def row_count(self, outputs: int, groups: int) -> int:
        return outputs if self.per == "channel" else groups if self.per == "group" else 1

    def weight_window(self, weight: Tensor, groups: int, biases: Tensor | None) -> Tensor:
        if not self.symmetric:
            raise ArgumentError("Integer engines take symmetric weights. Use Affine(symmetric=True) for them.")
        rows = self.row_count(weight.shape[0], groups)
        peaks = weight.detach().abs().nan_to_num(0.0, 0.0).reshape(rows, -1).amax(1)
        return affine.weight_grid(peaks, None if biases is None else biases.reshape(rows, -1).amax(1), self.bits)

    def rescaled(self, z: Tensor, sixteenths: int) -> Tensor:
        scale = z[..., SCALE] * 2 ** (sixteenths / 16)
        return self.window(z[..., LOWEST] * scale, z[..., HIGHEST] * scale)

    def anchored(self, levels: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """A scale comes from the largest weight, so that one goes to the top level, and no weight there may move."""
        rows, scale = levels.reshape(z.numel() // 4, -1).clone(), z.view(-1, 4)[:, SCALE, None]
        top, places = scale * self._highest_code, rows.abs().argmax(1, keepdim=True)
        largest = rows.gather(1, places)
        rows.scatter_(1, places, top.copysign(largest).where(scale > 1.001 * affine.LEAST_SYMMETRIC_SCALE, largest))
        return rows.view(levels.shape), (rows.abs() > top - scale / 2).view(levels.shape)

    def top(self, z: Tensor) -> Tensor:
        return z[..., SCALE] * z[..., HIGHEST].maximum(-z[..., LOWEST])

    def figures(self, z: Tensor) -> dict[str, int | float]:
        return {"scale": float(self.unit(z)), "zero_point": int(self.zero_point(z))}


def _check(x: Tensor, z: Tensor) -> None:
    check_type(x)
    check_rows(x, z, torch.float32, 4)
