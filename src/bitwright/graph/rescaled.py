"""An activation on channels that equalization has scaled and shifted. Whole-model pickles name `Rescaled`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
}
GATED = ("silu", "hardswish")  # x times a gate, and f(x) = x + f(-x). A chip rounds their input too
FLAT_BELOW = {"silu": -8.0, "hardswish": -3.0}  # where f is within 0.003 of zero, so that its input may be clipped


def rescaled(x: Tensor, function: str, scale: Tensor, shift: Tensor | None) -> Tensor:
    """Return scale * (f(y) - shift), with one scale and shift a channel. To a trace this is one call.

    x is scale * y, or scale * (y - shift) if f is gated.
    """
    if has_torch_function((x,)) and not torch.compiler.is_exporting():
        return handle_torch_function(rescaled, (x,), x, function, scale, shift)
    scale = scale.to(x.dtype).reshape(-1, 1, 1)
    if shift is None:
        return FUNCTIONS[function](x / scale) * scale
    shift = shift.to(x.dtype).reshape(-1, 1, 1)
    return (FUNCTIONS[function](x / scale + shift if function in GATED else x / scale) - shift) * scale


class Rescaled(nn.Module):
    """Takes the place of an activation's module. Its buffers' names show a checkpoint's reader where."""

    equalized_scale: Tensor
    equalized_shift: Tensor | None

    def __init__(self, function: str, scale: Tensor, shift: Tensor | None) -> None:
        super().__init__()
        self.function = function
        self.register_buffer("equalized_scale", scale)
        self.register_buffer("equalized_shift", shift)

    def extra_repr(self) -> str:
        return self.function + ", centred" * (self.equalized_shift is not None)

    def forward(self, x: Tensor) -> Tensor:
        return rescaled(x, self.function, self.equalized_scale, self.equalized_shift)
