"""Dense tensors as flat arrays, and how threads share them."""

from typing import Any

import numpy as np
from torch import Tensor

from ..gates import PER_BYTE
from ..layout import rows
from .threads import inline

TILE = 2048  # elements that stay in cache
NO_FLOATS, NO_BYTES = np.empty(0, np.float32), np.empty(0, np.uint8)  # Numba compiles anew for a None


def flat(x: Tensor | None, absent: Any = None) -> Any:
    return absent if x is None else rows(x).numpy()[0]


@inline
def border(count: int, part: int, parts: int) -> int:
    """Where a part begins. No two share a byte of a gate."""
    return count if part == parts else count * part // parts // PER_BYTE * PER_BYTE
