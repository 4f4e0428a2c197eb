"""What scripts build their own layers from: a tensor's compression, and functional forms of the layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bitwright.compress.codecs import FLOATS, Codes
from bitwright.compress.offload import on_device
from bitwright.kernels.packing import Scheme
from bitwright.saved_tensors import Packed

from ._compression import noise_seed, run_function
from .conf import config
from .qscheme import QScheme


class Quantized(NamedTuple):
    """The result of `quantize_activation`, for `dequantize_activation` alone to read."""

    kept: Packed | Tensor
    dtype: torch.dtype
    device: torch.device


def quantize_activation(input: Tensor, scheme: QScheme | None) -> Quantized:
    """Compress a tensor for a custom function's backward. All its samples get the scheme's bits, rounded up."""
    x = input.detach()
    if not (config.compress_activation and x.numel() and x.dtype in FLOATS):
        return Quantized(x.cpu() if config.swap else x, x.dtype, x.device)
    bits = math.ceil(config.bits_of(0) if scheme is None else scheme.bits)
    codes = Codes(x.contiguous(), Scheme(bits, noise_seed()), _on_host if config.swap else on_device)
    return Quantized(codes, x.dtype, x.device)


def dequantize_activation(quantized: Quantized, q_input_shape: Sequence[int]) -> Tensor:
    kept, dtype, device = quantized
    return kept.to(device) if isinstance(kept, Tensor) else kept.restore(dtype).view(q_input_shape)


def _on_host(data: Tensor) -> Callable[[], Tensor]:
    return partial(data.cpu().to, data.device)


class _Function:
    """Has the `apply` of ActNN's autograd function: the arguments of torch's own, and then a scheme."""

    def __init__(self, function: Callable[..., Tensor], count: int) -> None:
        self._function, self._count = function, count

    def apply(self, *args: Any) -> Tensor:
        (scheme,) = args[self._count :] or (None,)
        return run_function(scheme, self._function, *args[: self._count])


conv1d, conv2d, conv3d = (_Function(each, 7) for each in (F.conv1d, F.conv2d, F.conv3d))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    _Function(each, 8) for each in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
)
linear, batch_norm = _Function(F.linear, 3), _Function(F.batch_norm, 8)
adaptive_avg_pool2d = _Function(F.adaptive_avg_pool2d, 2)
