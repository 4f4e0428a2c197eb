"""The private APIs of CUDA, cuDNN and Triton. Most are short cuts, with a public route that gives the same values."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .lookup import find, needed

current_device: Callable[[], int] = find("torch._C:_cuda_getDevice") or torch.cuda.current_device
current_stream: Callable[[int], int] = find("torch._C:_cuda_getCurrentRawStream") or (
    lambda device: torch.cuda.current_stream(device).cuda_stream
)


def triton_launcher(compiled: Any, arguments: tuple[Any, ...]) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
    """Return a compiled Triton kernel's launcher, and its arguments between the stream and the kernel's own.

    Return None if this Triton calls it in another way. A launch of no programs shows that, and does nothing.
    """
    try:
        run, options = compiled.run, tuple[Any, ...]()
        if _wraps_only_scratch(run):
            run, options = run.launch, (run.launch_cooperative_grid, run.launch_pdl, None, None)
        handles = compiled.function, *options, compiled.packed_metadata, None, None, None
        run(0, 1, 1, current_stream(current_device()), *handles, *arguments)
    except Exception:
        return None
    return run, handles


def _wraps_only_scratch(run: Any) -> bool:
    """Return whether this is Triton 3.6's Python launcher, with no scratch memory to allocate before its C one."""
    is_known = type(run).__name__ == "CudaLauncher" and sys.modules["triton"].__version__.startswith("3.6.")
    return is_known and not (run.global_scratch_size or run.profile_scratch_size)


def cudnn_shortcut(x: Tensor, weight: Tensor, *geometry: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return the cuDNN call that `torch.convolution` would end in, if any. Getting there costs twice the call."""
    try:
        if x.dim() != 4 or torch._C._select_conv_backend(x, weight, None, *geometry).name != "Cudnn":
            return None
    except (AttributeError, TypeError):
        return None
    if (settings := cudnn_settings()) is None:
        return None
    stride, padding, dilation, _, _, groups = geometry
    options = (padding, stride, dilation, groups, *settings[1:])

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        try:
            return torch.cudnn_convolution(x, weight, *options)
        except (AttributeError, TypeError):
            return torch.convolution(x, weight, None, *geometry)

    return convolve


def cudnn_settings() -> tuple[bool, bool, bool, bool] | None:
    """Return cuDNN's flags: enabled, benchmark, deterministic, and TF32, which half types do not use.

    Return None if they cannot be read quickly. There is then no short cut that depends on them.
    """
    try:
        deterministic = torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()
        return torch._C._get_cudnn_enabled(), torch._C._get_cudnn_benchmark(), deterministic, False
    except AttributeError:
        return None


def use_expandable_segments() -> None:
    """Turn on CUDA's expandable segments for the rest of the process."""
    feature = "defragment=True, unlike PYTORCH_ALLOC_CONF=expandable_segments:True,"
    needed("torch._C:_accelerator_setAllocatorSettings", feature)("expandable_segments:True")
