"""The base class of number formats."""

import math
from abc import ABC, abstractmethod
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..kernels.epilogue import observe

Granularity = Literal["tensor", "group", "channel"]


class Format(ABC):
    """A number format. A subclass is a frozen dataclass with `bits`, `qparams`, `scale`, `limits` and `round`.

    A weight has one set of qparams, unless a field `per` says "channel" or "group".

    Qparams are one tensor of the format's own choosing, whose leading axes are those of the ranges that made it.
    Given k sets of them, a method reads its tensor as k equal rows. No method carries a gradient.
    """

    bits: int
    per: Granularity = "tensor"

    def __init_subclass__(cls, **options: Any) -> None:
        # A subclass may change the arithmetic, which a fused kernel would ignore. So kernels are never inherited.
        super().__init_subclass__(**options)
        for name in ("kernel", "weight_kernel"):
            if name not in vars(cls):
                setattr(cls, name, None)

    @abstractmethod
    def qparams(self, low: Tensor, high: Tensor) -> Tensor:
        """Return the qparams for each range. A range of zero must give usable ones too."""

    @abstractmethod
    def scale(self, qparams: Tensor) -> Tensor:
        """Return the smallest positive level, as float32. A bias counts in the input's scale times the weight's."""

    @abstractmethod
    def limits(self, qparams: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest level, as float32."""

    @abstractmethod
    def round(self, x: Tensor, qparams: Tensor, /) -> Tensor:
        """Return each value's nearest level, in x's type and layout. NaN and infinity pass through."""

    @property
    def kernel(self) -> Literal["affine", "gfpq"] | None:
        """The fused kernel that rounds activations just as `round` does, from the same qparams. None runs unfused."""
        return None

    @property
    def weight_kernel(self) -> Literal["int8", "gfpq"] | None:
        """The kernel that both finds the qparams of all weights and rounds them. None goes layer by layer."""
        return None

    # The rest follows from the four abstract methods. A format overrides it only where its chip differs.

    @property
    def octaves(self) -> float:
        """How far the largest level is above the smallest."""
        qparams = self.qparams(torch.zeros((), device="cpu"), torch.ones((), device="cpu"))
        return math.log2(float(max_level(self, qparams) / self.scale(qparams)))

    def clipped(self, x: Tensor, qparams: Tensor) -> Tensor:
        """Return which values lie beyond the levels."""
        low, high, scale = (each.reshape(-1, 1) for each in (*self.limits(qparams), self.scale(qparams)))
        rows = x.detach().reshape(len(scale), x.numel() // len(scale))
        return (rows.isfinite() & ((rows < low - scale / 2) | (rows > high + scale / 2))).reshape(x.shape)

    def round_with_mask(self, x: Tensor, qparams: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the levels, and where the gradient passes; None if that is everywhere."""
        return self.round(x.detach(), qparams), ~self.clipped(x, qparams)

    def weight_qparams(self, weight: Tensor, groups: int, biases: Tensor | None = None) -> Tensor:
        """Return the qparams of a weight with its output channels first. `biases` is |bias| / the input's scale."""
        return qparams_of(self, weight, scale_count(self, weight.shape[0], groups))

    def rescaled(self, qparams: Tensor, octaves: float) -> Tensor:
        """Return the qparams for a range that is 2^octaves times as wide."""
        low, high = self.limits(qparams)
        return self.qparams(low * 2**octaves, high * 2**octaves)

    def anchored(self, levels: Tensor, qparams: Tensor) -> tuple[Tensor, Tensor]:
        """Return float weights that round to `levels` under their own qparams, and which of them must not train."""
        return levels, torch.zeros_like(levels, dtype=torch.bool)

    def report_fields(self, qparams: Tensor) -> dict[str, int | float]:
        """Return one set of qparams under the names of the report's fields."""
        return {"scale": float(self.scale(qparams))}


def max_level(fmt: Format, qparams: Tensor) -> Tensor:
    low, high = fmt.limits(qparams)
    return high.maximum(-low)


def scale_count(fmt: Format, outputs: int, groups: int) -> int:
    """Return how many sets of qparams a layer's weight has."""
    return outputs if fmt.per == "channel" else groups if fmt.per == "group" else 1


def qparams_from_amax(fmt: Format, amax: Tensor) -> Tensor:
    """Return the qparams for (..., 2) pairs of -min and max, as observers measure them."""
    return fmt.qparams(-amax[..., 0], amax[..., 1])


def qparams_of(fmt: Format, x: Tensor, rows: int = 1) -> Tensor:
    """Return the qparams that cover x's finite values, or those of each of its rows."""
    if x.numel() and (rows > 1 or x.dtype == torch.float64):  # float32 could round the maximum up onto a level
        finite = x.detach().nan_to_num(0.0, 0.0, 0.0)
        return fmt.qparams(*(finite.reshape(rows, -1).aminmax(dim=1) if rows > 1 else finite.aminmax()))
    amax = torch.zeros(1, 2, dtype=torch.float32, device=x.device)
    observe(amax, 0, x)
    return qparams_from_amax(fmt, amax[0])


def check_type(x: Tensor) -> None:
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ArgumentError(
            f"Only float16, bfloat16, float32 and float64 can be quantized, not {x.dtype}. Use .float()."
        )


def check_rows(x: Tensor, z: Tensor, dtype: torch.dtype, numbers: int) -> None:
    """Check that z holds sets of that many `numbers`, and that x splits into a row for each."""
    if not isinstance(z, Tensor) or z.dtype != dtype or z.device != x.device or z.numel() % numbers:
        kind = str(dtype).removeprefix("torch.")
        raise ArgumentError(f"z must be a tensor of {kind} on {x.device}. Take it from window().")
    if not (rows := z.numel() // numbers) or x.numel() % rows:
        raise ArgumentError(f"{x.numel()} values do not split into {rows} equal rows. Give one z, or one a row.")
