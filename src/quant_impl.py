"""The name under which nnieqat's CUDA extension was imported."""

from torch import Tensor

import bitwright


def fake_quantize(tensor: Tensor, bit_width: int = 8) -> Tensor:
    """Return a rounded copy, with the range of the tensor's own largest magnitude."""
    return bitwright.fake_quantize(tensor, bitwright.GFPQ(bit_width))
