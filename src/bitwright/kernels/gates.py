"""Where gradients stop in a fused pass: two bits for each element, four elements to a byte, in the order of memory."""

import torch
from torch import Tensor

from .layout import rows

# The activation was on its flat or leaky side, or the last rounding clipped; the sum's own operand was clipped.
STOPPED, SUMMAND_CLIPPED = 1, 2
PER_BYTE = 4


def empty_gate(x: Tensor) -> Tensor:
    return x.new_empty((x.numel() + PER_BYTE - 1) // PER_BYTE, dtype=torch.uint8)


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 2 * PER_BYTE, 2, dtype=torch.uint8, device=device)


def pack_gate(gate: Tensor, flags: Tensor) -> None:
    """`flags` is dense uint8."""
    padded = torch.nn.functional.pad(rows(flags)[0], (0, -flags.numel() % PER_BYTE))
    gate.copy_((padded.view(-1, PER_BYTE) << _shifts(gate.device)).sum(1, dtype=torch.uint8))


def unpack_gate(gate: Tensor, like: Tensor) -> Tensor:
    return (gate[:, None] >> _shifts(gate.device)).as_strided(like.shape, like.stride())
