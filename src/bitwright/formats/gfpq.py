"""NNIE's logarithmic number format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..kernels import rounding
from ..kernels.ladder import LADDERS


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
        return rounding.window(torch.maximum(low.abs(), high.abs()), self.bits)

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
        _check_window(codes, z)
        if codes.is_floating_point():
            raise ArgumentError(f"Codes are integers, not {codes.dtype}. Pass what encode() returned.")
        return rounding.decode(codes, z, self.bits, dtype)


def check_type(x: Tensor) -> None:
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ArgumentError(
            f"Only float16, bfloat16, float32 and float64 can be quantized, not {x.dtype}. Use .float()."
        )


def _check(x: Tensor, z: Tensor) -> None:
    check_type(x)
    _check_window(x, z)


def _check_window(x: Tensor, z: Tensor) -> None:
    if not isinstance(z, Tensor) or z.dtype != torch.int32 or z.device != x.device:
        raise ArgumentError(f"z must be an int32 tensor on {x.device}. Take it from window().")
    if not z.numel() or x.numel() % z.numel():
        raise ArgumentError(f"{x.numel()} values do not split into {z.numel()} equal rows. Give one z, or one a row.")
