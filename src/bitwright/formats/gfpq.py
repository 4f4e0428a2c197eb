"""NNIE's logarithmic number format."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..kernels.gfpq import GFPQ_SPECS, MIN_CHANNEL_SHARE, gfpq_channel_z, gfpq_decode, gfpq_encode, gfpq_round, gfpq_z
from .base import Format, Granularity, check_rows, check_type, max_level


@dataclass(frozen=True)
class GFPQ(Format):
    """Levels ±2^(n/16) at 8 bits and ±2^(n/128) at 16, up to the largest magnitude.

    The qparams are one integer, z: the n of the smallest level. The methods take z as an int32 tensor on the data's
    device, and carry no gradient. With k entries in z, the data is read as k rows. `per="group"` gives a
    convolution's weight a z for each group, and `per="channel"` one for each output channel.

    >>> fmt, x = GFPQ(), torch.tensor([-3.0, 0.001, 0.5, 4.0])
    >>> z = fmt.window(x.min(), x.max())
    >>> int(z), fmt.encode(x, z).tolist()
    (-95, [248, 128, 79, 127])
    >>> fmt.decode(fmt.encode(x, z), z)
    tensor([-2.9537,  0.0000,  0.5000,  4.0000])
    """

    bits: int = 8
    per: Granularity = field(default="tensor", kw_only=True)

    def __post_init__(self) -> None:
        if self.bits not in GFPQ_SPECS:
            raise ArgumentError(f"GFPQ has no {self.bits!r}-bit form. Use bits=8 or bits=16.")
        if self.per not in ("tensor", "group", "channel"):
            raise ArgumentError(f'per must be "tensor", "group" or "channel", not {self.per!r}.')

    def __repr__(self) -> str:  # resume files hash it, so the default stays unsaid
        return f"{type(self).__name__}(bits={self.bits}" + (")" if self.per == "tensor" else f", per={self.per!r})")

    def __str__(self) -> str:
        return f"GFPQ-{self.bits}" + ("" if self.per == "tensor" else f" per {self.per}")

    def window(self, low: Tensor, high: Tensor) -> Tensor:
        """Return z for each pair of bounds."""
        return gfpq_z(torch.maximum(low.abs(), high.abs()).nan_to_num(0.0), self.bits)

    def unit(self, z: Tensor) -> Tensor:
        """Return the smallest level for each z, as float32. A layer's bias counts in the product of two of these."""
        return self.decode(torch.zeros_like(z, dtype=torch.uint8), z, torch.float32)

    def round(self, x: Tensor, z: Tensor) -> Tensor:
        """Return each value's nearest level. NaN and infinity pass through."""
        _check(x, z)
        return gfpq_round(x, z, self.bits)

    def encode(self, x: Tensor, z: Tensor) -> Tensor:
        """Return the codes: uint8 with the sign at 0x80, or int16 with it at 0x800. The sign bit alone is zero."""
        _check(x, z)
        return gfpq_encode(x, z, self.bits)

    def decode(self, codes: Tensor, z: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return each code's level."""
        check_rows(codes, z, torch.int32, 1)
        if codes.is_floating_point():
            raise ArgumentError(f"Codes are integers, not {codes.dtype}. Pass what encode() returned.")
        return gfpq_decode(codes, z, self.bits, dtype)

    # The rest implements `Format`, which documents it.

    @property
    def kernel(self) -> Literal["gfpq"] | None:
        return "gfpq" if self.bits == 8 else None

    @property
    def weight_kernel(self) -> Literal["gfpq"] | None:
        return self.kernel

    @property
    def octaves(self) -> float:
        return GFPQ_SPECS[self.bits].top / GFPQ_SPECS[self.bits].steps

    def qparams(self, low: Tensor, high: Tensor) -> Tensor:
        return self.window(low, high)

    def scale(self, qparams: Tensor) -> Tensor:
        return self.unit(qparams)

    def limits(self, qparams: Tensor) -> tuple[Tensor, Tensor]:
        top = self.scale(qparams) * 2**self.octaves
        return -top, top

    def clipped(self, x: Tensor, qparams: Tensor) -> Tensor:
        # By more than a level, since the top one lies below the largest magnitude.
        rows = x.reshape(qparams.numel(), x.numel() // qparams.numel())
        return (rows.isfinite() & (rows.float().abs() > max_level(self, qparams + 1).reshape(-1, 1))).reshape(x.shape)

    def round_with_mask(self, x: Tensor, qparams: Tensor) -> tuple[Tensor, None]:
        return self.round(x, qparams), None  # on the chip the range is the largest magnitude, so nothing clips

    def weight_qparams(self, weight: Tensor, groups: int, biases: Tensor | None = None) -> Tensor:
        if self.per != "channel":
            return super().weight_qparams(weight, groups, biases)
        peaks = weight.detach().abs().nan_to_num(0.0, 0.0).reshape(groups, len(weight) // groups, -1).amax(2)
        return gfpq_channel_z(peaks, peaks.amax(1, keepdim=True), MIN_CHANNEL_SHARE, self.bits).flatten()

    def rescaled(self, qparams: Tensor, octaves: float) -> Tensor:
        return qparams + round(octaves * GFPQ_SPECS[self.bits].steps)

    def anchored(self, levels: Tensor, qparams: Tensor) -> tuple[Tensor, Tensor]:
        # A largest weight that sits on its level can be stored just under it, and z would then drop by one.
        sizes = levels.abs().reshape(qparams.numel(), -1)
        smaller = (sizes < sizes.amax(1, keepdim=True)).reshape(levels.shape)
        return levels.where(smaller, levels * 2 ** (0.25 / GFPQ_SPECS[self.bits].steps)), torch.zeros_like(smaller)

    def report_fields(self, qparams: Tensor) -> dict[str, int | float]:
        return {"z": int(qparams)}


def _check(x: Tensor, z: Tensor) -> None:
    check_type(x)
    check_rows(x, z, torch.int32, 1)
