"""Find out whether Triton works on a GPU."""

import torch
import triton.language as tl

from .common import atomic_abs_max, gather, narrow
from .launch import INTERPRETED, Kernel


@Kernel
def _probe(out, peak, table, count: tl.int64):
    """Use what asks the most of a GPU: bfloat16, inline PTX and relaxed atomics."""
    index = tl.arange(0, 128)
    values = gather(table, index) + tl.load(out + index).to(tl.float32)
    tl.store(out + index, narrow(values, tl.bfloat16), index < count)
    atomic_abs_max(peak, tl.max(values))


def probe(device: int) -> None:
    """Raise a `BuildError` unless a kernel compiles and loads.

    It is not launched and has no tensors, so this is safe while a CUDA graph is captured, and waits for nothing.
    """
    if not INTERPRETED:
        with torch.cuda.device(device):
            _probe.build(device, (torch.bfloat16, torch.float32, torch.float32, 128), {})
