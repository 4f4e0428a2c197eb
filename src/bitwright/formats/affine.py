"""Affine integers, as FBGEMM defines them."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..kernels import affine
from ..kernels.affine import QMAX, QMIN, SCALE
from .base import Format, Granularity, check_rows, check_type, scale_count


@dataclass(frozen=True)
class Affine(Format):
    """Levels (code - zero point) * scale, for unsigned codes of 2 to 8 bits, or of 16.

    Symmetric codes are signed, with zero point 0, and leave the most negative one out: -127 to 127 at 8 bits.
    `full_range` keeps it, at the same scale, as an engine's saturation does. `per` says whether a weight has one scale,
    one for each convolution group, or one for each output channel.

    `window` gives the qparams, z, that the other methods take. With k sets in z, the data is read as k rows. No
    method carries a gradient.

    >>> fmt, x = Affine(), torch.tensor([-1.0, 0.0, 0.5, 3.0])
    >>> z = fmt.window(x.min(), x.max())
    >>> round(float(fmt.unit(z)) * 255, 5), int(fmt.zero_point(z)), fmt.encode(x, z).tolist()
    (4.0, 64, [0, 64, 96, 255])
    """

    bits: int = 8
    _: KW_ONLY
    symmetric: bool = False
    per: Granularity = "tensor"
    full_range: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in (*range(2, 9), 16):
            raise ArgumentError(f"Affine has no {self.bits!r}-bit form. Use bits from 2 to 8, or 16.")
        if self.per not in ("tensor", "group", "channel"):
            raise ArgumentError(f'per must be "tensor", "group" or "channel", not {self.per!r}.')
        if not isinstance(self.symmetric, bool):
            raise ArgumentError(f"symmetric must be True or False, not {self.symmetric!r}.")
        if self.full_range and not self.symmetric:
            raise ArgumentError("full_range is for signed codes. Pass symmetric=True with it.")

    def __repr__(self) -> str:  # resume files hold a hash of it, so a later field's default stays unsaid
        shown = (
            f"bits={self.bits}, symmetric={self.symmetric}, per={self.per!r}" + ", full_range=True" * self.full_range
        )
        return f"{type(self).__qualname__}({shown})"

    def __str__(self) -> str:
        return f"{'int' if self.symmetric else 'uint'}{self.bits}" + (
            "" if self.per == "tensor" else f" per {self.per}"
        )

    @property
    def _max_code(self) -> int:
        return 2 ** (self.bits - self.symmetric) - 1

    @property
    def _code_type(self) -> torch.dtype:
        return ((torch.uint8, torch.int8), (torch.uint16, torch.int16))[self.bits > 8][self.symmetric]

    def window(self, low: Tensor, high: Tensor) -> Tensor:
        """Return the qparams for each pair of bounds, which are first stretched to include 0."""
        if low.shape != high.shape or low.dtype != high.dtype or not low.is_floating_point():
            low, high = torch.broadcast_tensors(low.double(), high.double())
        z = affine.affine_qparams(low.detach(), high.detach(), self.bits, self.symmetric)
        if self.full_range:
            z[..., QMIN].sub_(1)
        return z

    def unit(self, z: Tensor) -> Tensor:
        """Return the scales."""
        return z[..., SCALE]

    def zero_point(self, z: Tensor) -> Tensor:
        """Return the codes for zero, as int32."""
        return (z[..., QMIN] * (0 if self.symmetric else -1)).int()

    def round(self, x: Tensor, z: Tensor) -> Tensor:
        """Return each value's nearest level, found with the scale's reciprocal. NaN and infinity pass through."""
        _check(x, z)
        return affine.affine_round(x, z)

    def encode(self, x: Tensor, z: Tensor) -> Tensor:
        """Return each value's code: uint8 or uint16, or if symmetric int8 or int16."""
        _check(x, z)
        if self.bits > 8:  # the kernels write bytes
            _, inverse, qmin, qmax = z.view(-1, 4).split(1, 1)
            steps = (x.detach().reshape(len(qmin), -1) * inverse).round().nan_to_num(0.0).clamp(qmin, qmax)
            return (steps if self.symmetric else steps - qmin).to(self._code_type).reshape(x.shape)
        codes = affine.affine_encode(x, z)
        return (codes - (self._max_code + self.full_range)).view(torch.int8) if self.symmetric else codes

    def decode(self, codes: Tensor, z: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return each code's level."""
        check_rows(codes, z, torch.float32, 4)
        if codes.dtype != self._code_type:
            raise ArgumentError(f"{self} has no codes of {codes.dtype}. Pass what encode() returned.")
        if self.bits > 8:
            steps = codes.float().reshape(z.numel() // 4, -1) - self.zero_point(z).reshape(-1, 1)
            return (steps * self.unit(z).reshape(-1, 1)).to(dtype).reshape(codes.shape)
        from_lowest = codes.view(torch.uint8) + (self._max_code + self.full_range) if self.symmetric else codes
        return affine.affine_decode(from_lowest, z, dtype)

    # The rest implements `Format`, which documents it.

    @property
    def kernel(self) -> Literal["affine"] | None:
        return "affine" if self.bits <= 8 else None

    @property
    def weight_kernel(self) -> Literal["int8"] | None:
        return "int8" if self.symmetric and self.bits <= 8 and not self.full_range else None

    @property
    def octaves(self) -> float:
        return math.log2(self._max_code)

    def qparams(self, low: Tensor, high: Tensor) -> Tensor:
        return self.window(low, high)

    def scale(self, qparams: Tensor) -> Tensor:
        return self.unit(qparams)

    def limits(self, qparams: Tensor) -> tuple[Tensor, Tensor]:
        return qparams[..., QMIN] * qparams[..., SCALE], qparams[..., QMAX] * qparams[..., SCALE]

    def clipped(self, x: Tensor, qparams: Tensor) -> Tensor:
        _check(x, qparams)
        return ~affine.affine_round_with_mask(x, qparams)[1]

    def round_with_mask(self, x: Tensor, qparams: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.kernel is None and type(self) is not Affine:  # a subclass, which may have its own `round`
            return super().round_with_mask(x, qparams)
        _check(x, qparams)
        return affine.affine_round_with_mask(x, qparams)

    def weight_qparams(self, weight: Tensor, groups: int, biases: Tensor | None = None) -> Tensor:
        if not self.symmetric:
            return super().weight_qparams(weight, groups)
        rows = scale_count(self, weight.shape[0], groups)
        amax = weight.detach().abs().nan_to_num(0.0, 0.0).reshape(rows, -1).amax(1)
        amax = affine.weight_amax(amax, None if biases is None else biases.reshape(rows, -1).amax(1), self.bits)
        return self.qparams(-amax, amax)

    def rescaled(self, qparams: Tensor, octaves: float) -> Tensor:
        scale = qparams[..., SCALE] * 2**octaves
        return self.qparams(
            (qparams[..., QMIN] + 1 if self.full_range else qparams[..., QMIN]) * scale, qparams[..., QMAX] * scale
        )

    def anchored(self, levels: Tensor, qparams: Tensor) -> tuple[Tensor, Tensor]:
        if not self.symmetric or type(self) is not Affine:
            return super().anchored(levels, qparams)
        # The scale comes from the largest weight, so that one goes to the top level, and no weight there may move.
        rows, scale = levels.reshape(qparams.numel() // 4, -1).clone(), qparams.view(-1, 4)[:, SCALE, None]
        top, places = scale * self._max_code, rows.abs().argmax(1, keepdim=True)
        largest = rows.gather(1, places)
        rows.scatter_(1, places, top.copysign(largest).where(scale > 1.001 * affine.MIN_SYMMETRIC_SCALE, largest))
        return rows.view(levels.shape), (rows.abs() > top - scale / 2).view(levels.shape)

    def report_fields(self, qparams: Tensor) -> dict[str, int | float]:
        return {"scale": float(self.scale(qparams)), "zero_point": int(self.zero_point(qparams))}


def _check(x: Tensor, z: Tensor) -> None:
    check_type(x)
    check_rows(x, z, torch.float32, 4)
