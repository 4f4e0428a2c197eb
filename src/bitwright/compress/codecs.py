"""The forms in which a saved tensor can be kept."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ..errors import BitwrightWarning
from ..kernels.packing import GROUP, Scheme, group_count, pack, unpack_into
from .offload import Fetch

Keep = Callable[[Tensor], Fetch]  # takes charge of a form's data, on the device or off it


@dataclass(eq=False)
class Codes:
    """Any of the kinds in `kernels.packing`."""

    count: int
    scheme: Scheme
    codes: Fetch
    bounds: Fetch | None
    zeros: "Codes | None" = None  # a mask that is off just where the tensor is zero

    def restore(self, dtype: torch.dtype) -> Tensor:
        if self.scheme.curve is not None and torch.is_grad_enabled():
            message = (
                'Second derivatives through compressed GELU, SiLU and the like are biased. Pass exact=["activation"].'
            )
            warnings.warn(message, BitwrightWarning, stacklevel=1)
        return self.part(0, self.count, dtype)

    def part(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        codes, first = self.codes(), start // GROUP
        out = codes.new_empty(stop - first * GROUP, dtype=torch.uint8 if dtype == torch.bool else dtype)
        bounds = None if self.bounds is None else self.bounds()
        unpack_into(out, first, codes, bounds, None if self.zeros is None else self.zeros.codes(), self.scheme)
        out = out[start % GROUP :] if start % GROUP else out
        return out.view(dtype) if dtype == torch.bool else out


def coded(flat: Tensor, scheme: Scheme, keep: Keep, planes: int | None = None) -> Codes:
    source = flat.view(torch.uint8) if flat.dtype == torch.bool else flat
    codes, bounds = pack(source, scheme, planes or group_count(flat.numel()) * scheme.bits)
    return Codes(flat.numel(), scheme, keep(codes), None if bounds is None else keep(bounds))


def mask_scheme(low: float, high: float, on: float, off: float, device: torch.device) -> Scheme:
    """What lies between `low` and `high` comes back as `on`, and the rest as `off`. NaN stands for no bound."""
    return Scheme(1, levels=_pair(off, on, device), passes=(low, high))


@lru_cache(maxsize=256)
def _pair(first: float, second: float, device: torch.device) -> Tensor:
    # Filled on the device: a copy from the host would wait for it.
    return torch.stack([torch.full((), each, dtype=torch.float32, device=device) for each in (first, second)])


@dataclass(eq=False)
class Unread:
    """A tensor of which backward only needs the shape."""

    count: int
    device: torch.device

    def restore(self, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.count, dtype=dtype, device=self.device)


@dataclass(eq=False)
class Whole:
    """An exact tensor, wherever `Keep` put it."""

    values: Fetch

    def restore(self, dtype: torch.dtype) -> Tensor:
        return self.values()


@dataclass(frozen=True)
class Window:
    """A pool's geometry, with an entry for each spatial axis."""

    size: tuple[int, ...]  # of the input
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def pitches(self) -> list[int]:
        return [math.prod(self.size[axis + 1 :]) for axis in range(len(self.size))]

    def corners(self, indices: Tensor) -> Tensor:
        """The index of each window's first element."""
        found = indices.new_zeros((), dtype=torch.int64)
        counts = indices.shape[-len(self.size) :]
        for count, stride, padding, pitch in zip(counts, self.stride, self.padding, self.pitches(), strict=True):
            first = -padding * pitch
            found = found[..., None] + torch.arange(
                first, first + count * stride * pitch, stride * pitch, device=indices.device
            )
        return found


@dataclass(eq=False)
class Positions:
    """A max pool's indices, counted from each window's corner."""

    offsets: Fetch
    window: Window

    @staticmethod
    def of(indices: Tensor, window: Window, keep: Keep) -> "Positions":
        span = sum(
            k * d * pitch
            for k, d, pitch in zip([k - 1 for k in window.kernel], window.dilation, window.pitches(), strict=True)
        )
        offsets = torch.empty_like(
            indices, dtype=torch.uint8 if span < 1 << 8 else torch.int16 if span < 1 << 15 else torch.int32
        )
        return Positions(keep(torch.sub(indices, window.corners(indices), out=offsets)), window)

    def restore(self, dtype: torch.dtype) -> Tensor:
        offsets = self.offsets()
        return torch.add(offsets, self.window.corners(offsets), out=torch.empty_like(offsets, dtype=dtype))
