"""An executor that runs op by op, like the reference, but has autograd keep codes in place of rounded floats."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...capture.ops import Call, per_axis, pooled_length
from ...formats import Format, substitute
from ...kernels import pooling
from ...kernels.epilogue import epilogue_into
from ...kernels.gates import empty_gate
from ...kernels.ladder import BLOCKED, FLUSHED
from ...kernels.layout import dense, memory_order
from ...store import Coded, keeping
from ..executors import Context, Forms, Reference
from ..plan import Quantizer
from .functions import Gated, MaxPool

KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def every_code(quantizers: int, fmt: Format) -> Tensor:
    """A row for each quantizer. Where a ReLU's mask is in the codes, rows for that use follow, with a second zero."""
    codes = torch.arange(256).to(torch.uint8).repeat(quantizers if fmt.clips else 2 * quantizers, 1)
    codes[quantizers:, FLUSHED] = BLOCKED
    return codes


class Coding(Reference):
    def __init__(self, context: Context, fmt: Format, constants: dict[str, Tensor]) -> None:
        """A format that clips has no code to spare, so its masks go into gates."""
        super().__init__(context)
        self.format, self.clips, self.constants, self.z = fmt, fmt.clips, constants, self.windows.z[fmt.bits]
        self.levels = fmt.decode(constants["every_code"], self.z if fmt.clips else self.z.repeat(2))
        self.rectified = 0 if fmt.clips else self.z.shape[0]  # where the rows for use after a ReLU begin

    def round_anew(self, x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Coded | None]:
        if quantizer.format.bits != self.format.bits or x.dtype not in KERNEL_TYPES:
            return super().round_anew(x, quantizer)
        source, seen, row, grad = dense(x), self.windows.seen, quantizer.row, torch.is_grad_enabled()
        if self.windows.from_data:
            self.windows.measure(source, quantizer)
            self.levels[row], seen = self.format.decode(self.constants["every_code"][row], self.z[row]), None
        out = torch.empty_like(source)
        codes = torch.empty_like(source, dtype=torch.uint8) if quantizer.kept and grad else None
        gate = empty_gate(source) if self.clips and grad and x.requires_grad else None
        epilogue_into(out, codes, gate, seen, source, None, None, self.z, None, 0, -1, row, 0, True, None, None)
        result = substitute(x, out) if gate is None else Gated.apply(x, out, gate, memory_order(source))
        return result, None if codes is None else Coded(codes, self.levels, row)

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
