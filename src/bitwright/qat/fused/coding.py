"""An executor that runs op by op, like the reference, but has autograd keep codes in place of rounded floats."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...capture.ops import Call, per_axis, pooled_length
from ...formats import substitute
from ...kernels import pooling
from ...kernels.epilogue import epilogue_into
from ...kernels.ladder import BLOCKED, FLUSHED
from ...kernels.layout import dense
from ...kernels.rounding import decode
from ...store import Coded, keeping
from ..executors import Context, Forms, Reference
from ..plan import Quantizer
from .functions import MaxPool
from .planning import BYTE

KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def every_code(quantizers: int) -> Tensor:
    """A row for each quantizer, and again for its use after a ReLU, where one negative code is a second zero."""
    codes = torch.arange(256).to(torch.uint8).repeat(2 * quantizers, 1)
    codes[quantizers:, FLUSHED] = BLOCKED
    return codes


class Coding(Reference):
    def __init__(self, context: Context, constants: dict[str, Tensor]) -> None:
        super().__init__(context)
        self.constants, self.z = constants, self.windows.z[BYTE.bits]
        self.levels = decode(constants["every_code"], self.z.repeat(2), BYTE.bits, torch.float32)
        self.rectified = self.z.shape[0]  # where the rows for use after a ReLU begin

    def round_anew(self, x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Coded | None]:
        if quantizer.format.bits != BYTE.bits or x.dtype not in KERNEL_TYPES:
            return super().round_anew(x, quantizer)
        source, seen, row = dense(x), self.windows.seen, quantizer.row
        if self.windows.from_data:
            self.windows.measure(source, quantizer)
            self.levels[row], seen = BYTE.decode(self.constants["every_code"][row], self.z[row]), None
        out = torch.empty_like(source)
        codes = torch.empty_like(source, dtype=torch.uint8) if quantizer.kept and torch.is_grad_enabled() else None
        epilogue_into(out, codes, None, seen, source, None, None, self.z, None, 0, -1, row, 0, True, None)
        return substitute(x, out), None if codes is None else Coded(codes, self.levels, row)

    def invoke(self, call: Call, operands: Sequence[Any], forms: Forms) -> Any:
        if call.op.name == "max_pool" and (result := _max_pool(call, operands[0])) is not None:
            return result
        with keeping(forms):
            return call.run_on(operands)


def _max_pool(call: Call, x: Tensor) -> Tensor | None:
    """None for the forms that are left to torch."""
    arguments = call.arguments()
    if x.dim() != 4 or x.dtype not in KERNEL_TYPES or not 0 < x.numel() < pooling.MOST_ELEMENTS:
        return None
    kernel, padding, dilation = (per_axis(arguments[name], 2) for name in ("kernel_size", "padding", "dilation"))
    stride = per_axis(arguments["stride"] or kernel, 2)
    plain = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    size = [pooled_length(x.shape[2 + i], kernel[i], stride[i], padding[i], arguments["ceil_mode"]) for i in (0, 1)]
    if not plain or dilation != (1, 1) or kernel[0] * kernel[1] > pooling.MOST_WINDOW or min(size) < 1:
        return None
    return MaxPool.apply(x, [*kernel, *stride, *padding], size)
