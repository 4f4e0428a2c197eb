"""nnieqat's interface, on bitwright's kernels. Scripts that were written for nnieqat run unchanged, on a CPU too."""

from ._hooks import load_checkpoint
from .quantize import (
    freeze_bn,
    merge_freeze_bn,
    quant_dequant_weight,
    register_quantization_hook,
    test,
    unquant_weight,
)

__all__ = [
    "freeze_bn",
    "load_checkpoint",
    "merge_freeze_bn",
    "quant_dequant_weight",
    "register_quantization_hook",
    "test",
    "unquant_weight",
]
