"""The forms in which a saved tensor can be kept. Each is a `Packed`, whose `restore` gives the tensor back."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import BitwrightWarning
from ..kernels.bundles import UNSCALED, Scales, layout_for
from ..kernels.packing import CURVE_BINS, CURVE_LIMIT, GROUP, Scheme
from ..saved_tensors import Saved
from .offload import Fetch, Keep

# What is encoded, and at how many bits. Eager and compiled compression share these.
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
MIN_ELEMENTS = 4096  # statistics, losses and the like stay as they are
SOFTMAX_BITS = 8
MIN_SCORE_BITS, MIN_VALUE_BITS = 8, 6  # of attention's query and key, whose noise passes through exp, and of its value
MIN_CHAIN_BITS = 4  # with fewer, what is computed from the codes is too biased
MAX_CHAIN_STEPS = 64
ACTIVATION_BITS = 5  # of an activation's input, which stands for its derivative and its result
GATE_BITS = 8  # of the input of a lone sigmoid or tanh, which is often far wider than their slope
SEGMENT_BITS = 8  # of a checkpointed segment's input
MAX_IMAGE_CHANNELS = 4
MIN_ROWS = 1024  # with fewer, the channels' scales would take a noticeable share of the memory

SMOOTH_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "hardswish": F.hardswish,
}
MIN_DERIVATIVE_BITS = 2  # four levels: the minimum, zero, one and the maximum
_FAR = 200.0  # where each of these is flat in float32


class Codes:
    """A dense tensor, packed in the order of its memory. `planes` is the sum of the groups' widths, if those vary."""

    zeros: "Codes | None" = None  # a mask that is off exactly where the tensor is zero
    bits: float = 0  # the width that fixed bits give it
    coded: Any = None  # with adaptive bits, the allocator's entry
    probe: Callable[["Codes"], Scheme] | None = None  # with adaptive bits, gives the scheme to restore it with

    def __init__(
        self, x: Tensor, scheme: Scheme, keep: Keep, scales: Scales = UNSCALED, planes: int | None = None
    ) -> None:
        self.layout, self.scheme, self.scales = layout_for(x, scheme, scales, planes), scheme, scales
        self.data = keep(self.layout.pack(x, scheme, scales))

    def restore(self, dtype: torch.dtype) -> Tensor:
        if self.scheme.curve is not None and torch.is_grad_enabled():
            message = (
                'Second derivatives through compressed GELU, SiLU and the like are biased. Pass exact=["activation"].'
            )
            warnings.warn(message, BitwrightWarning, stacklevel=1)
        return self.part(0, self.layout.count, dtype)

    def part(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Restore the elements from `start` to `stop` of the tensor's memory."""
        data, (first, skipped) = self.data(), divmod(start, GROUP)
        out = data.new_empty(stop - first * GROUP, dtype=dtype)
        scheme = self.scheme if self.probe is None else self.probe(self)
        mask = None if self.zeros is None else self.zeros.data()
        self.layout.unpack_into(out, first, data, mask, scheme, self.scales)
        return out[skipped:] if skipped else out


@lru_cache(maxsize=256)
def mask_scheme(low: float, high: float, on: float, off: float, device: torch.device) -> Scheme:
    """Return a 1-bit scheme that restores values between `low` and `high` as `on`, and the rest as `off`.

    A bound of NaN means that there is none.
    """
    # Filled on the device: a copy from the host would synchronize.
    levels = torch.stack([torch.full((), each, dtype=torch.float32, device=device) for each in (off, on)])
    return Scheme(1, levels=levels, passes=(low, high))


@cache
def boolean_scheme(device: torch.device) -> Scheme:
    return mask_scheme(0.0, math.nan, 1.0, 0.0, device)


@cache
def derivative_scheme(name: str, bits: int, dtype: torch.dtype, device: torch.device) -> Scheme:
    """Return a scheme for the input of a smooth activation, whose backward uses only the derivative.

    Each level is an input with a known derivative, one of them exactly 0. An input is rounded at random to one of the
    two levels around its own derivative, so the derivative that backward computes is unbiased.
    """
    with torch.inference_mode(False), torch.device("cpu"):
        centres = ((torch.arange(CURVE_BINS, dtype=torch.float64) + 0.5) / CURVE_BINS * 2 - 1) * CURVE_LIMIT
        inputs = torch.cat([torch.tensor([-_FAR, _FAR]), centres]).to(dtype).double()
        wanted, slopes = _slopes(name, centres), _slopes(name, inputs)
        picked = _levels(slopes, 2**bits)
        levels = slopes[picked]
        below = (torch.searchsorted(levels, wanted, right=True) - 1).clamp(0, len(levels) - 2)
        curve = below + ((wanted - levels[below]) / (levels[below + 1] - levels[below])).clamp(0, 1)
        padded = F.pad(inputs[picked], (0, 2**bits - len(picked)), value=float(inputs[picked[-1]]))
        padded, curve = (each.float().to(device, non_blocking=True) for each in (padded, curve))
        return Scheme(bits, levels=padded, curve=curve)


def _slopes(name: str, x: Tensor) -> Tensor:
    # The caller's saved-tensor hooks must not see this graph.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(SMOOTH_ACTIVATIONS[name](x).sum(), x)[0]


def _levels(slopes: Tensor, count: int) -> Tensor:
    """Pick levels: both extremes, zero, and even steps on each side. Return their indices, sorted by slope.

    `slopes[0]` must be 0.
    """
    low, high = float(slopes.min()), float(slopes.max())
    below = max(round((count - 1) * low / (low - high)), 1)
    goals = torch.cat([torch.linspace(low, 0, below + 1)[:-1], torch.linspace(0, high, count - below)[1:]])
    picked = torch.cat([torch.zeros(1, dtype=torch.int64), (slopes - goals[:, None]).abs().argmin(1)])
    picked = picked[slopes[picked].argsort(stable=True)]
    return picked[F.pad(slopes[picked].diff(), (1, 0), value=1.0) > 0]


@dataclass(eq=False)
class ShapeOnly:
    """A tensor of which backward needs only the shape."""

    count: int
    device: torch.device

    def restore(self, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.count, dtype=dtype, device=self.device)


@dataclass(eq=False)
class Exact:
    """An uncompressed tensor, wherever `Keep` put it."""

    values: Fetch

    def restore(self, dtype: torch.dtype) -> Tensor:
        return self.values()


@dataclass(frozen=True)
class PoolWindow:
    """A pool's geometry, with an entry for each spatial axis."""

    size: tuple[int, ...]  # of the input
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def pitches(self) -> list[int]:
        return [math.prod(self.size[axis + 1 :]) for axis in range(len(self.size))]

    def corners(self, indices: Tensor) -> Tensor:
        """Return the index of each window's first element."""
        found = indices.new_zeros((), dtype=torch.int64)
        counts = indices.shape[-len(self.size) :]
        for count, stride, padding, pitch in zip(counts, self.stride, self.padding, self.pitches(), strict=True):
            first = -padding * pitch
            found = found[..., None] + torch.arange(
                first, first + count * stride * pitch, stride * pitch, device=indices.device
            )
        return found

    def offsets(self, indices: Tensor) -> Tensor:
        """Return how far each index lies from its window's corner, in the smallest type that holds that."""
        span = sum((k - 1) * d * pitch for k, d, pitch in zip(self.kernel, self.dilation, self.pitches(), strict=True))
        dtype = torch.uint8 if span < 1 << 8 else torch.int16 if span < 1 << 15 else torch.int32
        return torch.sub(indices, self.corners(indices), out=torch.empty_like(indices, dtype=dtype))


@dataclass(eq=False)
class PoolIndices:
    """A max pool's indices, kept as small offsets from each window's first element."""

    offsets: Fetch
    window: PoolWindow

    def restore(self, dtype: torch.dtype) -> Tensor:
        offsets = self.offsets()
        return torch.add(offsets, self.window.corners(offsets), out=torch.empty_like(offsets, dtype=dtype))


@dataclass(eq=False)
class RecomputedConvolution:
    """The output of a convolution without a bias, computed again in backward."""

    source: Saved
    weight: Saved
    geometry: list[Any]
    strides: tuple[int, ...]

    def restore(self, dtype: torch.dtype) -> Tensor:
        x = self.source.restore()
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            y = torch.convolution(x, self.weight.restore(), None, *self.geometry)
            return y if y.stride() == self.strides else y.new_empty_strided(y.shape, self.strides).copy_(y)
