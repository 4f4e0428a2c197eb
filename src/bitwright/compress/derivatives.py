"""Codes for the input of a smooth activation, of which backward only uses the derivative.

Each level is an input whose derivative is known, one of them exactly 0. An input is rounded at random to one of the two
levels around its own derivative, so the derivative that backward computes is unbiased.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.packing import CURVE_BINS, CURVE_REACH, Scheme

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "hardswish": F.hardswish,
}
LEAST_BITS = 2  # the least, zero, one and the most
_FAR = 200.0  # where each of these is flat in float32


@cache
def derivative_scheme(name: str, bits: int, dtype: torch.dtype, device: torch.device) -> Scheme:
    with torch.inference_mode(False), torch.device("cpu"):
        centres = ((torch.arange(CURVE_BINS, dtype=torch.float64) + 0.5) / CURVE_BINS * 2 - 1) * CURVE_REACH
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
        return torch.autograd.grad(FUNCTIONS[name](x).sum(), x)[0]


def _levels(slopes: Tensor, count: int) -> Tensor:
    """Indices into `slopes`, whose first is 0, sorted by slope: both extremes, zero, and even steps on each side."""
    least, most = float(slopes.min()), float(slopes.max())
    below = max(round((count - 1) * least / (least - most)), 1)
    goals = torch.cat([torch.linspace(least, 0, below + 1)[:-1], torch.linspace(0, most, count - below)[1:]])
    picked = torch.cat([torch.zeros(1, dtype=torch.int64), (slopes - goals[:, None]).abs().argmin(1)])
    picked = picked[slopes[picked].argsort(stable=True)]
    return picked[F.pad(slopes[picked].diff(), (1, 0), value=1.0) > 0]
