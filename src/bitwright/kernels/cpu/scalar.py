"""GFPQ on one value, inlined into the loops. The 8-bit form has no branch and no table look-up, so it vectorizes.

Numba widens integer arithmetic to 64 bits. The `np.int32` casts let LLVM narrow it again, to twice as many lanes.
"""

from typing import Any

import numpy as np

from ..ladder import FLOOR, LEVEL, THRESHOLD, octave
from .threads import inline

MAGNITUDE, MANTISSA, INFINITY = 0x7FFFFFFF, 0x7FFFFF, 0x7F800000

_OCTAVE = octave(16)
_THRESHOLDS = _OCTAVE[THRESHOLD] & MANTISSA
# What lies past threshold k: the next level's mantissa (which carries into the exponent at the end), and k + 1.
_PAST = (np.append(_OCTAVE[LEVEL, 1:] & MANTISSA, 1 << 23) << 5 | np.arange(1, 17)).astype(np.int32)


@inline
def rung_bits(table: Any, row: int, rung: int) -> Any:
    """The entry of `table[row]` for any rung, as a float32 bit pattern."""
    steps = table.shape[1]
    return np.int32(table[row, rung % steps] + (rung // steps << 23))


@inline
def window_bits(table: Any, z: int, top: int) -> Any:
    """Bit patterns of the lowest positive and negative level, the top level, and the most that each sign flushes."""
    steps = table.shape[1]
    return (
        rung_bits(table, LEVEL, z),
        rung_bits(table, LEVEL, z + 1),
        rung_bits(table, LEVEL, z + top),
        rung_bits(table, FLOOR, z - steps),
        rung_bits(table, FLOOR, z + 1 - steps),
    )


@inline
def nearest8(bits: Any, z: Any, window: Any) -> Any:
    """The level's bit pattern and the code, for a float32 bit pattern."""
    bottom, negative_bottom, top, flushed, negative_flushed = window
    size = np.int32(bits & MAGNITUDE)
    negative = bits < 0
    clamped = min(max(size, negative_bottom if negative else bottom), top)
    mantissa = np.int32(clamped & MANTISSA)
    past = np.int32(0)
    for k in range(16):
        past = _PAST[k] if mantissa >= _THRESHOLDS[k] else past
    level = np.int32(np.int32(clamped - mantissa + (past >> 5)) | np.int32(bits - size))
    code = np.int32(((clamped >> 23) - 127) * 16 + (past & 31) - z + (0x80 if negative else 0))
    kept = (size > (negative_flushed if negative else flushed)) & (size <= INFINITY)
    level = level if kept else np.int32(0)
    return (level if size < INFINITY else bits), (code if kept else np.int32(0x80))


@inline
def widen_reach(bits: Any, below: Any, above: Any) -> Any:
    """Bit patterns of finite magnitudes are ordered as integers are, and integer maxima vectorize."""
    size = np.int32(bits & MAGNITUDE)
    size = size if size < INFINITY else np.int32(0)
    return max(below, size if bits < 0 else np.int32(0)), max(above, size if bits >= 0 else np.int32(0))
