"""Choose the memory layout of a model that is ours to change: channels-last, which is faster, wherever it works."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_VECTOR = 16  # floats in an AVX-512 register; AVX2 has 8


def choose_layout(model: nn.Module, *inputs: Tensor) -> None:
    network: Any = model
    try:
        with torch.no_grad(), _Convolutions() as seen:
            network.to(memory_format=torch.channels_last)(*inputs)
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError):  # as with x.view(len(x), -1)
        works = False
    else:
        works = not seen.unsafe
    if not works:
        network.to(memory_format=torch.contiguous_format)


class _Convolutions(TorchFunctionMode):
    """Looks for a strided 1x1 convolution on a CPU with fewer input channels than a vector holds.

    In channels-last, oneDNN overruns a buffer in its weight's gradient. That is then wrong, or the process dies, so
    it cannot be tried out. A transposed convolution runs the same code, with its output channels as those inputs.
    """

    unsafe = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (torch.conv1d, torch.conv2d, torch.conv_transpose1d, torch.conv_transpose2d):
            given = dict(zip(("input", "weight", "bias", "stride"), args, strict=False), **kwargs or {})
            weight, strides = given["weight"], torch.as_tensor(given.get("stride", 1))
            is_narrow = weight.shape[1] < _VECTOR and weight.shape[2:].numel() == 1
            self.unsafe |= weight.is_cpu and is_narrow and bool(strides.max() > 1)
        y = func(*args, **kwargs or {})
        if func in (torch.conv2d, torch.conv_transpose2d) and y.dim() == 4:  # as cuDNN's is, which may be off for now
            return y.contiguous(memory_format=torch.channels_last) if y.is_cuda else y
        return y
