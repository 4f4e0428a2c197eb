"""Small constants that are made on the host, kept on the device. A copy in each forward would wait for it."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch
from torch import Tensor


def on_device(x: Tensor, device: torch.device) -> Tensor:
    """Return x on a device. Equal values share one copy, so a CUDA graph can read it, and nobody may write to it."""
    if device.type != "cuda" or not x.is_cpu or not x.numel() or x.requires_grad or torch.compiler.is_compiling():
        return x.to(device)
    return _copy(x.flatten().contiguous().view(torch.uint8).numpy().tobytes(), x.dtype, device).view(x.shape)


@lru_cache(maxsize=1024)
def _copy(data: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    # In another thread, which is outside inference mode, any capture, and any CUDA graph's memory pool.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: torch.frombuffer(bytearray(data), dtype=dtype).to(device)).result()
